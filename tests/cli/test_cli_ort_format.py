"""Models in ONNX Runtime's own format."""

import onnxruntime as ort
import pytest


@pytest.fixture
def converted(encoder):
    settings = ort.SessionOptions()
    settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    settings.optimized_model_filepath = str(path := encoder.with_suffix(".ort"))
    ort.InferenceSession(encoder, settings, ["CPUExecutionProvider"])
    return path


def test_the_commands_take_it(cli, converted):
    words = [converted, "--shape", "2x5", "--json"]
    assert cli("explain", *words, "--strict").status == 0
    result = cli("verify", *words).json
    assert (result["verdict"], result["partitions"]) == ("passed", 1)
    assert cli("bench", *words, "--runs", "10", "--no-startup").json["nodes_left"] == 0
    assert {node["partition"] for node in cli("profile", *words).json["nodes"]} == {0}
    assert cli("export", *words).json["functions"][0]["outputs"][0]["shape"] == [2, 5, 16]


def test_verify_searches_it(cli, converted):
    words = ["--shape", "1x4", "--option", "Precision=Float16", "--tolerance", "1e-6", "--json"]
    assert cli("verify", converted, *words).json["first_divergence"]["node"] == "embed"


def test_a_wrong_name_or_a_cut_file_is_named(cli, converted, encoder):
    cli("explain", encoder.rename("plain.ort")).assert_error(2, "must not end in .ort")
    encoder.write_bytes(converted.read_bytes())
    cli("explain", encoder).assert_error(2, "must end in .ort")
    converted.write_bytes(converted.read_bytes()[:500])
    cli("explain", converted).assert_error(2, "cannot load", "truncated")
