"""Files that are not the model that they were taken for, and what every command shares."""

import json
import shutil
import subprocess
import sys
from importlib import metadata

import onnx
import pytest

import onnxruntime_ep_coreml as coreml

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 90405214\n"
READERS = ["explain", "verify", "bench", "profile", "export"]
COMMANDS = [*READERS, "compile", "cache", "doctor", "selftest"]


@pytest.mark.parametrize("command", READERS)
@pytest.mark.parametrize(
    ("spoil", "part"),
    [
        (lambda whole: whole[: len(whole) // 2], "truncated"),
        (lambda whole: whole[:2], "truncated"),
        (lambda whole: b"", "empty"),
        (lambda whole: POINTER, "git lfs pull"),
        (lambda whole: b"\n<!DOCTYPE html><html>", "web page"),
        (lambda whole: b"PK\3\4" + whole, "zip archive"),
    ],
)
def test_a_spoilt_model_names_the_cause(cli, encoder, command, spoil, part):
    encoder.write_bytes(spoil(encoder.read_bytes()))
    cli(command, encoder).assert_error(2, str(encoder), part)


def test_the_python_functions_name_the_cause_too(encoder):
    encoder.write_bytes(POINTER)
    with pytest.raises(ValueError, match="git lfs pull"):
        coreml.explain(encoder)
    with pytest.raises(ValueError, match="is a folder"):
        coreml.export(encoder.parent, encoder.with_suffix(".mlpackage"))


def test_a_folder_lists_its_models(cli, encoder):
    cli("explain", encoder.parent).assert_error(2, "is a folder", str(encoder))


@pytest.mark.parametrize(
    ("name", "part"), [("absent.onnx", "does not exist"), ("a.mlpackage", "Core ML model")]
)
def test_another_path_is_explained(cli, name, part):
    cli("explain", name).assert_error(2, part)


@pytest.mark.parametrize("command", READERS)
def test_a_graph_that_onnx_runtime_refuses_is_bad_input(cli, save, command):
    cli(command, save("(float[2] x) => (float[2] y) { y = Invented(x) }")).assert_error(2, "Invented")


@pytest.fixture
def external(encoder):
    onnx.save(onnx.load(encoder), encoder, save_as_external_data=True, location="weights é.bin")
    return encoder.with_name("weights é.bin")


@pytest.mark.parametrize(
    ("spoil", "part"),
    [
        (lambda file: file.unlink(), "missing"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "truncated"),
        (lambda file: file.write_bytes(POINTER), "git lfs pull"),
    ],
)
def test_spoilt_external_data_names_the_file(cli, encoder, external, spoil, part):
    spoil(external)
    cli("explain", encoder).assert_error(2, "weights é.bin", part)


def test_external_data_and_any_letters_in_a_path_work(cli, encoder, external):
    folder = encoder.parent / "my modèles [v2]"
    folder.mkdir()
    shutil.move(external, folder)
    model = shutil.move(encoder, folder / "模型 1.ONNX")
    words = ["--shape", "1x4", "--option", "Precision=Float16", "--tolerance", "1e-6", "--json"]
    assert cli("verify", model, *words).json["first_divergence"]["node"] == "embed"


@pytest.mark.parametrize(("command", "flag"), [("explain", "--html"), ("profile", "--trace")])
def test_a_result_never_replaces_the_model(cli, divided, command, flag):
    before = divided.read_bytes()
    cli(command, divided, flag, divided).assert_error(2, flag, "is a model")
    cli(command, divided, flag, "absent/result").assert_error(2, flag, "does not exist")
    assert divided.read_bytes() == before


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(cli, command):
    outcome = cli(command, "--help")
    assert outcome.status == 0
    assert f"Example: ort-coreml {command}" in outcome.out
    assert "--json" in outcome.out


def test_an_unknown_command_is_one_line(cli):
    cli("explian").assert_error(2, "explain")


def test_the_exit_code_reaches_the_shell():
    command = [sys.executable, "-m", "onnxruntime_ep_coreml", "explain", "absent.onnx"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (2, "Error: The model absent.onnx does not exist.\n")


def test_the_release_is_in_version_and_in_every_json_report(cli, encoder, tmp_path):
    release = metadata.version("onnxruntime-ep-coreml")
    outcome = cli("--version")
    assert (outcome.status, outcome.out) == (0, f"ort-coreml {release}\n")
    reports = [
        cli("explain", encoder, "--json").json,
        cli("profile", encoder, "--shape", "1x4", "--trace", "trace.json", "--json").json,
        json.loads((tmp_path / "trace.json").read_text())["otherData"],
    ]
    assert {(report["version"], report["provider_version"]) for report in reports} == {(1, release)}
