"""The examples give the same results through their real libraries as on ONNX Runtime's CPU provider.

The libraries are imported late, since only `make examples` installs them.
"""

import importlib
import itertools
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

import onnxruntime_ep_coreml as coreml
from onnxruntime_ep_coreml.launch.script import run_script

pytestmark = pytest.mark.examples

EXAMPLES = Path(__file__).parents[2] / "examples"
LINES = [
    " and ".join([f"{who} {what}"] * repeats)
    for repeats in (1, 3, 7)
    for who, what in itertools.product(
        ["A cat", "The old harbour master", "Zoë", "Nobody in Kraków"], ["sleeps", "counts the boats twice"]
    )
]
PRINTED = ("Invoice 20417", "Total due: 318.50 EUR", "Thank you for your order")


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "lines.txt"
    path.write_text("\n".join(LINES), encoding="utf-8")
    return path


@pytest.fixture
def expected_vectors(example):
    model = example("embed_with_fastembed").load_model()
    assert model.model.model.get_providers() == ["CPUExecutionProvider"]
    return np.array(list(model.embed(LINES)))


def assert_took_everything(report):
    assert not report["refusals"] and len(report["partitions"]) == 1


def runs_of(report):
    return report["partitions"][0]["counts"]["runs"]


def output_of(name, *arguments):
    done = subprocess.run([sys.executable, EXAMPLES / name, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ([], {}),
        (["--pad", "32", "--parallel", "2"], {}),
        (["--pad", "32"], {"Backend": "Simulator", "CPUFallback": "0"}),
    ],
)
def test_fastembed(text, tmp_path, expected_vectors, flags, options):
    output = tmp_path / "vectors.npy"
    script = [str(EXAMPLES / "embed_with_fastembed.py"), str(text), "-o", str(output), "--batch-size", "4"]
    result = run_script(script + flags, options)
    assert result.exit_code == 0
    np.testing.assert_allclose(np.load(output), expected_vectors, atol=1e-5)

    reports = [session.report for session in result.sessions]
    for report in reports:
        assert_took_everything(report)
    assert len({session.process for session in result.sessions}) == (3 if "--parallel" in flags else 1)
    assert sum(map(runs_of, reports[-2:])) >= len(LINES) / 4
    lengths = {
        shape["inputs"]["input_ids"][1] for each in reports for shape in each["partitions"][0]["shapes"]
    }
    assert lengths <= {32, 64, 96} if "--pad" in flags else len(lengths) > 3
    if options:
        assert reports[0]["core_ml_share"] == 1


def test_dask(text, tmp_path, expected_vectors):
    printed = output_of("embed_on_dask.py", text, "-o", tmp_path / "vectors.npy")
    np.testing.assert_allclose(np.load(tmp_path / "vectors.npy"), expected_vectors, atol=1e-5)
    assert printed.count("tcp://127.0.0.1:") == printed.count("nodes in 1 partition") == 2
    assert "input_ids[8" in printed and "Left to ONNX Runtime" not in printed


@pytest.mark.parametrize("library", ["sentence_transformers", "optimum"])
def test_hugging_face(example, library):
    embed = getattr(example("embed_with_sentence_transformers"), f"with_{library}")
    expected = embed(LINES)
    with coreml.prefer() as preference:
        actual = embed(LINES)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    (session,) = preference.sessions
    assert_took_everything(report := coreml.report(session).to_dict())
    assert runs_of(report) > 0


def test_rapidocr(example, tmp_path):
    picture = Image.new("RGB", (640, 240), "white")
    for row, line in enumerate(PRINTED):
        ImageDraw.Draw(picture).text((30, 25 + 70 * row), line, "black", ImageFont.load_default(36))
    picture.save(path := tmp_path / "page.png")
    read = example("read_with_rapidocr").read

    expected = read(path)
    with coreml.prefer() as preference:
        actual = read(path)
    assert actual.txts == expected.txts == PRINTED
    np.testing.assert_array_equal(actual.boxes, expected.boxes)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
    assert len(preference.sessions) == 3
    for session in preference.sessions:
        assert_took_everything(report := coreml.report(session).to_dict())
        assert runs_of(report) > 0
    assert output_of("read_with_rapidocr.py", path).startswith("\n".join(PRINTED))


def samples(path):
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768


def test_piper(example, tmp_path):
    piper = example("speak_with_piper")
    without_noise = piper.SynthesisConfig(noise_scale=0, noise_w_scale=0)
    words = "The boats are in. It will rain before noon."

    piper.speak(words, tmp_path / "expected.wav", without_noise)
    with coreml.prefer() as preference:
        piper.speak(words, tmp_path / "actual.wav", without_noise)
    expected = samples(tmp_path / "expected.wav")
    assert len(expected) > 22050
    np.testing.assert_allclose(samples(tmp_path / "actual.wav"), expected, atol=1e-3)
    (report,) = map(coreml.report, preference.sessions)
    assert {partition.counts.runs for partition in report.partitions} == {2}
    assert not {"Conv", "ConvTranspose", "MatMul"} & {refusal.op_type for refusal in report.refusals}

    assert "Partition 0" in output_of("speak_with_piper.py", words, "-o", tmp_path / "noisy.wav")
    assert len(samples(tmp_path / "noisy.wav")) > 22050
