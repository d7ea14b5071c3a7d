"""Times MiniLM's way from an ONNX file to a Core ML package, beside onnx2coreml: `make bench-lowering`.

Both get the same file, with its sizes fixed at 1x128, and the same target and precision.
"""

import contextlib
import io
import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import onnx
import onnx2coreml
from onnxruntime.tools.onnx_model_utils import make_dim_param_fixed

import onnxruntime_ep_coreml as coreml
from benchmarks.zoo import MODELS

LARGEST_SHARE = 0.2


def ours(model: Path, package: Path, fp16: bool) -> None:
    coreml.export(model, package, target="iOS17", precision="Float16" if fp16 else "Float32")


def theirs(model: Path, package: Path, fp16: bool) -> None:
    precision = "fp16" if fp16 else "fp32"
    with contextlib.redirect_stderr(io.StringIO()):  # its progress bars
        converted = onnx2coreml.convert(model, minimum_deployment_target="iOS17", compute_precision=precision)
    converted.save(str(package))


def seconds(convert: Callable[[Path, Path, bool], None], model: Path, fp16: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        convert(model, Path(folder, "minilm.mlpackage"), fp16)
        return time.perf_counter() - start


def main() -> int:
    logging.getLogger("coremltools").setLevel(logging.ERROR)
    minilm = onnx.load(MODELS["minilm"].path())
    for name, size in {"batch_size": 1, "sequence_length": 128}.items():
        make_dim_param_fixed(minilm.graph, name, size)
    shares = []
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "minilm.onnx")
        onnx.save(minilm, model)
        for fp16 in (False, True):
            mine, other = (seconds(each, model, fp16) for each in (ours, theirs))
            shares.append(mine / other)
            print(f"fp{16 if fp16 else 32}: {mine:.2f} s against {other:.2f} s, or {shares[-1]:.0%}")
    return int(max(shares) >= LARGEST_SHARE)


if __name__ == "__main__":
    raise SystemExit(main())
