"""Runs a model on each back end and compares it with ONNX Runtime's CPU provider."""

import json
import os
from pathlib import Path

import numpy as np

import onnxruntime_ep_coreml as coreml
from harness.models import make_feeds, make_model
from harness.sessions import assert_placed, open_reference, open_session, session_options
from onnxruntime_ep_coreml._provider.options import parse_options
from onnxruntime_ep_coreml._provider.session import core_session

BACKENDS = ("CPU", "Simulator")
# ORT_COREML_TEST_BACKEND=CPU, Simulator or CoreML runs the operator tests and node tests on that one alone.
_NAMED = parse_options({"Backend": os.getenv("ORT_COREML_TEST_BACKEND")}, must_be_available=False)
CHOSEN_BACKENDS = tuple(_NAMED.values()) or BACKENDS
# Nothing may hide a fault of the Core ML path.
STRICT = {"CPUFallback": "0", "VerifyFirstRun": "0"}


def role_of(backend):
    """Core ML takes the tests that are written for the Simulator."""
    return "Simulator" if backend == "CoreML" else backend


def assert_close(actual, expected, *, rtol=None, atol=None, label=""):
    """Types and shapes must be equal. So must integers, unless a tolerance is given."""
    if not isinstance(expected, np.ndarray):
        np.testing.assert_equal(actual, expected, err_msg=label)
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
    if expected.dtype.kind == "f":
        default_rtol, default_atol = (1e-2, 5e-3) if expected.dtype == np.float16 else (1e-4, 1e-5)
        rtol, atol = default_rtol if rtol is None else rtol, default_atol if atol is None else atol
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, err_msg=label)
    elif expected.dtype.kind in "iu" and atol is not None and atol >= 1:
        np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=0, atol=atol, err_msg=label)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=label)


def reference_outputs(model, runs):
    """The outputs of ONNX Runtime's CPU provider for each feed, with no fusion that could change them."""
    session = open_reference(model, session_options(optimize=False, threads=1))
    return [session.run(None, feeds) for feeds in runs]


def load_with_coremltools(package):
    """Have coremltools read a package and infer every type again."""
    from coremltools.converters.mil.frontend.milproto.load import load
    from coremltools.proto.Model_pb2 import Model

    folder = Path(package) / "Data" / "com.apple.CoreML"
    spec = Model.FromString(next(folder.glob("*.mlmodel")).read_bytes())
    return load(spec, spec.specificationVersion, str(folder / "weights"))


def packages_of(session):
    core = core_session(session)
    shapes = [shape for i in range(len(core.partitions())) for shape in core.activity(i)["shapes"]]
    return {json.loads(shape["status"]).get("package") for shape in shapes if shape["status"]} - {None}


def check(
    model,
    feeds=None,
    *,
    opset=21,
    rtol=None,
    atol=None,
    initializers=None,
    options=None,
    backends=None,
    partitions=1,
    left=(),
    expected=None,
    optimize=False,
):
    """Assert placement and values on each back end, and return the first back end's outputs.

    `feeds` is a dict, or a list of them for one session, in which case there is a list of outputs for each.
    `left` lists the operator types that may stay with ONNX Runtime. `expected` stands in for its outputs
    where it has no kernel. With `optimize`, it rewrites the graph before the provider sees it.
    """
    model = make_model(model, opset=opset, initializers=initializers)
    several = isinstance(feeds, list | tuple)
    runs = [make_feeds(model, given, seed=i) for i, given in enumerate(feeds if several else [feeds])]
    if expected is None:
        expected = reference_outputs(model, runs)
    elif not several:
        expected = [expected]
    results = []
    for backend in backends or BACKENDS:
        given = coreml.provider(**(options or {}))[1]
        chosen = (STRICT if role_of(backend) == "Simulator" else {}) | given | {"Backend": backend}
        session = open_session(model, session_options(optimize=optimize), **chosen)
        assert_placed(session, partitions, left)
        results.append([session.run(None, each) for each in runs])
        for run, (ours, theirs) in enumerate(zip(results[-1], expected, strict=True)):
            for output, actual, wanted in zip(model.graph.output, ours, theirs, strict=True):
                assert_close(
                    actual, wanted, rtol=rtol, atol=atol, label=f"{output.name} of run {run} on {backend}"
                )
        for package in packages_of(session):
            load_with_coremltools(package)
    return results[0] if several else results[0][0]
