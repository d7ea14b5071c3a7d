"""A run of an exported package that goes wrong shows it in every output."""

import json
from pathlib import Path

import numpy as np
import pytest

import onnxruntime_ep_coreml as coreml
from harness import make_model, reference_outputs
from harness.checking import load_with_coremltools
from onnxruntime_ep_coreml.coreml.package import layout
from onnxruntime_ep_coreml.coreml.package.reader import read_package
from onnxruntime_ep_coreml.coreml.simulator.model import Simulator

CONSTANTS = {"table": np.float32([5, 6, 7]), "big": np.float32(1000), "ten": np.int64(10)}


def model_with(nodes):
    graph = f"""(int64[2] i) => (float[2] y, float16[2] half, int64[2] whole, bool[2] flag) {{
        {nodes} half = Cast<to=10>(y) whole = Identity(i) flag = Less(i, ten) }}"""
    return make_model(graph, initializers=CONSTANTS)


@pytest.mark.parametrize("target", ["macOS14", "macOS15"])
@pytest.mark.parametrize(
    ("nodes", "bad", "precision"),
    [
        ("y = Gather(table, i)", 3, "Float32"),
        ("y = Gather(table, i)", -4, "Float16"),
        ("p = Mul(i, i) y = Cast<to=1>(p)", 70000, "Float32"),
        ("q = Div(ten, i) y = Cast<to=1>(q)", 0, "Float32"),
        ("f = Cast<to=1>(i) s = Tanh(f) a = Mul(s, big) p = Mul(a, f) y = Div(big, p)", 100, "Float16"),
    ],
)
def test_a_fault_fills_every_output(nodes, bad, precision, target, tmp_path):
    model = model_with(nodes)
    result = coreml.export(model, tmp_path / "a.mlpackage", precision=precision, target=target)
    load_with_coremltools(result.path)
    simulator = Simulator(Path(result.path))

    good = simulator.predict({"i": np.int32([1, 2])})
    assert list(good) == ["y", "half", "whole", "flag"]
    for actual, expected in zip(
        good.values(), reference_outputs(model, [{"i": np.array([1, 2])}])[0], strict=True
    ):
        np.testing.assert_allclose(actual, expected.astype(actual.dtype), rtol=1e-2)

    spoilt = simulator.predict({"i": np.int32([1, bad])})
    assert np.isnan([spoilt["y"], spoilt["half"]]).all()
    assert (np.array([spoilt["whole"], spoilt["flag"]]) == np.iinfo(np.int32).min).all()


def test_a_package_that_cannot_fault_tests_nothing(tmp_path):
    result = coreml.export(make_model("(float[2] x) => (float[2] y) { y = Relu(x) }"), tmp_path / "a")
    assert [op.kind for op in read_package(Path(result.path)).function().operations] == ["relu"]


def test_a_package_of_the_first_version_opens_and_is_replaced(tmp_path, monkeypatch):
    def version():
        metadata = read_package(path).spec.description.metadata.userDefined[layout.METADATA_KEY]
        return json.loads(metadata)["version"]

    path, model = tmp_path / "a.mlpackage", make_model('(float[2] "x.1") => (float[2] y) { y = Neg("x.1") }')
    with monkeypatch.context() as patch:
        patch.setattr(layout, "FORMAT_VERSION", 1)
        coreml.export(model, path)
    assert (version(), Simulator(path).interface.inputs[0].source) == (1, "x.1")
    assert Simulator(path).predict({"x_1": np.float32([1, -2])})["y"].tolist() == [-1, 2]
    coreml.export(model, path)
    assert version() == 2
