"""`export`, `compile`, `cache`, `doctor` and `selftest`."""

import json
from pathlib import Path

import numpy as np
import pytest

import onnxruntime_ep_coreml as coreml
from harness import assert_close, open_reference, open_session
from onnxruntime_ep_coreml.coreml.simulator.model import Simulator

SIMULATOR = ["--option", "Backend=Simulator"]
FEEDS = {"ids": np.array([[3, 1, 4]]), "mask": np.array([[1, 1, 0]])}


def test_an_exported_package_computes_the_model(cli, encoder):
    assert "encoder.mlpackage" in cli("export", encoder, "--shape", "ids=1x3").out
    staged = {name: array.astype(np.int32) for name, array in FEEDS.items()}
    result = Simulator(Path("encoder.mlpackage")).predict(staged)
    assert_close(result["y"], open_reference(encoder).run(None, FEEDS)[0])


def test_several_shapes_become_functions(cli, encoder):
    sizes = ["--dim", "batch=1", "--dim", "length=8", "--dim", "length=16"]
    result = cli(
        "export", encoder, "-o", "Two", *sizes, "--precision", "fp16", "--target", "ios18", "--json"
    ).json
    assert (result["path"], result["precision"], result["target"]) == ("Two.mlpackage", "Float16", "iOS18")
    assert [function["inputs"][0]["shape"] for function in result["functions"]] == [[1, 8], [1, 16]]


def test_a_value_that_decides_a_shape_is_fixed_by_its_flag(cli, save):
    model = save("(float[12] x, int64[2] to) => (float[A,B] y) { r = Reshape(x, to) y = Softmax(r) }")
    cli("export", model).assert_error(2, "input to", "--value")
    (function,) = cli("export", model, "--value", "to=3,4", "--json").json["functions"]
    assert function["outputs"][0]["shape"] == [3, 4]


def test_export_names_the_nodes_in_the_way(cli, divided):
    cli("export", divided).assert_error(3, "find", "NonZero")
    assert not Path("divided.mlpackage").exists()


def test_what_compile_leaves_serves_the_first_run(cli, encoder):
    words = ["compile", encoder, "--shape", "1x3", "--shape", "1x6", *SIMULATOR]
    outcome = cli(*words)
    assert outcome.status == 0
    assert "2 of 2 programs ready" in outcome.out
    assert cli(*words).out.count("already cached") == 2
    session = open_session(encoder, Backend="Simulator")
    session.run(None, FEEDS)
    assert coreml.report(session).core_ml_share == 1


def test_compile_needs_a_back_end_that_compiles(cli, encoder, off_a_mac):
    cli("compile", encoder, "--shape", "1x3").assert_error(2, "nothing to compile", "Backend=Simulator")


def test_a_failed_compile_gives_its_cause(cli, encoder, mac):
    mac.spoil("compile", "fail")
    outcome = cli("compile", encoder, "--shape", "1x3")
    assert outcome.status == 3
    assert "Failed to compile" in outcome.out


def test_compile_fails_if_the_cache_keeps_nothing(cli, encoder):
    outcome = cli(
        "compile", encoder, "--shape", "1x3", *SIMULATOR, "--option", f"ModelCacheDirectory={encoder}"
    )
    assert outcome.status == 3
    assert "0 of 1 program" in outcome.out
    assert "Warning: The cache folder" in outcome.err


def test_the_cache_is_listed_and_cleared(cli, encoder, empty_cache):
    cli("compile", encoder, "--shape", "1x3", *SIMULATOR)
    assert "ids=1x3" in cli("cache").out
    size = cli("cache", "list", "--json").json["bytes"]
    (empty_cache.directory / "mine.txt").write_text("kept")
    cleared = cli("cache", "clear", "--directory", empty_cache.directory, "--json").json
    assert (cleared["entries"], cleared["bytes"], cleared["freed_bytes"]) == ([], 0, size)
    assert (empty_cache.directory / "mine.txt").exists()
    cli("cache", "--directory", "absent").assert_error(2, "no folder")


def options_of(result):
    return {option["key"]: option for option in result["options"]}


def test_doctor_off_a_mac(cli, off_a_mac):
    result = cli("doctor", "--json").json
    assert (result["failure"], result["default_backend"], result["core_ml_devices"]) == (None, "CPU", [])
    assert "CoreML" in options_of(result)["Backend"]["unavailable"]
    assert "FastPrediction" in options_of(result)["SpecializationStrategy"]["no_effect"]
    assert "Core ML exists only on macOS" in cli("doctor").out


@pytest.mark.parametrize(("version", "has_hints"), [((14, 4), False), ((15, 0), True)])
def test_doctor_on_a_mac(cli, mac, version, has_hints):
    mac.version = version
    result = cli("doctor", "--json").json
    assert (result["default_backend"], result["core_ml_devices"]) == (
        "CoreML",
        ["CPU", "GPU", "NeuralEngine"],
    )
    assert bool(options_of(result)["SpecializationStrategy"]["no_effect"]) != has_hints
    assert ("needs macOS 15" in cli("doctor").out) != has_hints


def test_selftest_writes_its_report(cli, off_a_mac):
    outcome = cli("selftest", "-o", "report.json", "--target", "macos14", "--json")
    assert outcome.status == 0
    assert json.loads(Path("report.json").read_text()) == outcome.json
    assert outcome.json["target"] == "macOS14"
