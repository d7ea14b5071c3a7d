"""The engines that are compared, each set up as its makers advise for the latency of one caller."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime as ort

import onnxruntime_ep_coreml as coreml
from benchmarks.zoo.inputs import Array, Feed

Run = Callable[[Feed], Sequence[Array]]
Engine = Callable[[Path, Feed, int], Run]  # from a model, its usual inputs and a number of threads

OURS, ONNX_RUNTIME, OPENVINO = "This provider", "ONNX Runtime", "OpenVINO"
PEERS = (ONNX_RUNTIME, OPENVINO)


def open_session(model: Path | bytes, threads: int, provider: object) -> ort.InferenceSession:
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.log_severity_level = 3
    settings.add_session_config_entry("session.set_denormal_as_zero", "1")
    # An idle session's threads would otherwise take cores from the one that is being timed.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(model, settings, [provider], enable_fallback=0)


def open_ours(model: Path | bytes, threads: int, **options: Any) -> ort.InferenceSession:
    options.setdefault("Backend", "CPU")
    session = open_session(model, threads, coreml.provider(**options))
    if not coreml.report(session).partitions:
        raise RuntimeError("The provider took no node.")
    return session


def ours(model: Path, _: Feed, threads: int, **options: Any) -> Run:
    return partial(open_ours(model, threads, **options).run, None)


def onnx_runtime(model: Path, _: Feed, threads: int, provider: object = "CPUExecutionProvider") -> Run:
    return partial(open_session(model, threads, provider).run, None)


def openvino(model: Path, usual: Feed, threads: int) -> Run:
    import openvino as ov

    core = ov.Core()
    network = core.read_model(model)
    network.reshape({name: ov.PartialShape(list(array.shape)) for name, array in usual.items()})
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "NUM_STREAMS": 1}
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()


ENGINES: dict[str, Engine] = {OURS: ours, ONNX_RUNTIME: onnx_runtime, OPENVINO: openvino}
# These are shown beside the others, and count in no mean.
VARIANTS: dict[str, Engine] = {
    "XNNPACK": partial(ours, Backend="XNNPACK"),
    "BFloat16": partial(ours, Precision="BFloat16"),
}
if sys.platform == "darwin":
    VARIANTS["Core ML"] = partial(ours, Backend="CoreML", CompileMode="Blocking")
    VARIANTS["Built-in Core ML"] = partial(
        onnx_runtime, provider=("CoreMLExecutionProvider", {"ModelFormat": "MLProgram"})
    )
