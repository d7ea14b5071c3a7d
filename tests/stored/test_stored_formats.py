"""What an earlier release stored still opens. Never write the files in 0.1.0 again: that release made them.

All are from `layer.onnx`, which is Relu(x @ w) with a free number of rows and an input named "x:0":
- `cache` is from a session with Backend=Simulator and CompileMode=Blocking, run with 1 row and with 2;
- `fp32.mlpackage` is an export for macOS14 with 2 rows;
- `fp16.mlpackage` is an export for macOS15 in Float16, with a function for 1 row and one for 2.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxruntime_ep_coreml as coreml
from harness import open_reference, open_session
from harness.sessions import assert_placed
from onnxruntime_ep_coreml.cli import main
from onnxruntime_ep_coreml.coreml.cache.folder import Cache
from onnxruntime_ep_coreml.coreml.package.layout import Feature
from onnxruntime_ep_coreml.coreml.package.reader import read_package
from onnxruntime_ep_coreml.coreml.package.verifier import verify
from onnxruntime_ep_coreml.coreml.simulator.model import Simulator

pytestmark = pytest.mark.filterwarnings("error::onnxruntime_ep_coreml.CoreMLWarning")

RELEASE = Path(__file__).with_name("0.1.0")
MODEL = RELEASE / "layer.onnx"
PROGRAMS = {"Simulator macOS15 fp32 x:0=1x4", "Simulator macOS15 fp32 x:0=2x4"}


@pytest.fixture
def cache(tmp_path):
    return Cache(shutil.copytree(RELEASE / "cache", tmp_path / "cache"))


def example(rows):
    """An input, and ONNX Runtime's output for it."""
    x = np.random.default_rng(rows).standard_normal((rows, 4), np.float32)
    return x, open_reference(onnx.load(MODEL)).run(None, {"x:0": x})[0]


def assert_computes(path, function=None, tolerance=1e-6):
    verify(read_package(path).spec, path)
    simulator = Simulator(path, function)
    (feature,) = simulator.interface.inputs
    x, expected = example(feature.shape[0])
    (y,) = simulator.predict({feature.name: x}).values()
    np.testing.assert_allclose(y, expected, atol=tolerance)


def test_the_cache_is_listed_and_cleared(cache, capsys):
    def command(action):
        assert main(["cache", action, "--directory", str(cache.directory), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    listed = command("list")
    assert {entry["description"] for entry in listed["entries"]} == PROGRAMS
    assert command("clear")["freed_bytes"] == listed["bytes"] > 0
    assert not any(path.is_file() for path in cache.directory.rglob("*"))


def test_each_entry_of_the_cache_is_whole(cache):
    assert len(cache.entries()) == len(PROGRAMS)
    for listing in cache.entries():
        entry = cache.entry(listing.key)
        assert entry.sound_record()["description"] == listing.description
        assert_computes(entry.package)


def test_a_session_runs_on_the_cache_and_keeps_its_entries(cache):
    """A key covers the library's build, so the session compiles a program of its own beside them."""
    earlier = {listing.key for listing in cache.entries()}
    session = open_session(
        MODEL, backend="Simulator", compile_mode="Blocking", model_cache_directory=cache.directory
    )
    assert_placed(session)
    x, expected = example(2)
    for _ in range(2):
        np.testing.assert_allclose(session.run(None, {"x:0": x})[0], expected, atol=1e-6)
    assert coreml.report(session).core_ml_share == 1
    assert earlier < {listing.key for listing in cache.entries()}
    assert all(cache.entry(key).sound_record() for key in earlier)


@pytest.mark.parametrize(
    ("name", "function", "rows", "tolerance"),
    [("fp32", None, 2, 1e-6), ("fp16", "shape_1x4", 1, 1e-2), ("fp16", "shape_2x4", 2, 1e-2)],
)
def test_an_export_is_read_verified_and_run(name, function, rows, tolerance):
    path = RELEASE / f"{name}.mlpackage"
    interface = read_package(path).interface(function)
    assert interface.inputs == (Feature("x_0", "x:0", "float32", (rows, 4)),)
    assert interface.outputs == (Feature("y", "y", "float32", (rows, 4)),)
    assert {"product", "rectifier"} <= set(interface.nodes.values())
    assert_computes(path, function, tolerance)


def test_a_new_export_replaces_it(tmp_path):
    path = shutil.copytree(RELEASE / "fp32.mlpackage", tmp_path / "layer.mlpackage")
    coreml.export(MODEL, path, dims={"rows": 3})
    assert read_package(path).interface().inputs[0].shape == (3, 4)
    assert_computes(path)
