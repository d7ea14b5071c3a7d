"""Real models in fp16 on the Simulator and on the stand-in for Core ML, with nothing to hide a fault."""

import sys

import numpy as np
import onnx
import pytest

from benchmarks.zoo import MODELS
from benchmarks.zoo.agreement import largest_error
from harness import assert_placed, open_reference, open_session
from harness.checking import STRICT
from harness.serving import program


def both_results(name):
    path, feeds = MODELS[name].path(), MODELS[name].feeds()[-1]
    session = open_session(path, Backend="Simulator", Precision="Float16", **STRICT)
    assert_placed(session)
    actual, expected = (each.run(None, feeds)[0] for each in (session, open_reference(path)))
    assert 1e-5 < largest_error(actual, expected) < 5e-2, "it should be near, but not as near as fp32"
    return actual, expected, feeds


def test_minilm_keeps_its_embeddings():
    *states, feeds = both_results("minilm")
    ours, theirs = ((each * feeds["attention_mask"][..., None]).sum(axis=1) for each in states)
    cosines = (ours * theirs).sum(axis=1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    assert cosines.min() > 0.999


@pytest.mark.zoo
def test_resnet_keeps_its_top_class():
    actual, expected, _ = both_results("resnet50")
    np.testing.assert_array_equal(actual.argmax(axis=-1), expected.argmax(axis=-1))


def test_minilm_goes_through_coremltools_with_every_tuning_option(mac, monkeypatch):
    monkeypatch.delattr(sys, "frozen")
    path, feeds = MODELS["minilm"].path(), MODELS["minilm"].feeds()[2]
    session = open_session(
        path,
        Backend="Auto",
        MLComputeUnits="CPUAndNeuralEngine",
        SpecializationStrategy="FastPrediction",
        AllowLowPrecisionAccumulationOnGPU="1",
        ProfileComputePlan="1",
        CPUFallback="0",
    )
    assert_placed(session)
    assert largest_error(session.run(None, feeds)[0], open_reference(path).run(None, feeds)[0]) < 5e-2
    status = program(session)
    assert (status.verdict, status.runs, len(mac.calls("load")[-1]["hints"])) == ("passed", 1, 2)
    products = {op.node for op in status.compute_plan.ops if op.op in ("linear", "matmul")}
    assert len(products) >= 24 and products <= {node.name for node in onnx.load(path).graph.node}
