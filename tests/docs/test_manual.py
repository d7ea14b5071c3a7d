"""The README's code runs as it is written, and the manual's links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxruntime_ep_coreml as coreml
from harness import assert_close, make_model, open_reference

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.MULTILINE | re.DOTALL
    )


@pytest.fixture
def model(tmp_path, monkeypatch):
    weight = np.random.default_rng(0).normal(0, 0.2, (16, 8)).astype(np.float32)
    text = "(float[N,16] x) => (float[N,8] y) { p = MatMul(x, w) y = Tanh(p) }"
    monkeypatch.chdir(tmp_path)
    onnx.save(make_model(text, initializers={"w": weight}), "model.onnx")
    return "model.onnx"


@pytest.mark.parametrize("page", ["README.md", "docs/getting-started.md"])
def test_the_python_runs_on_the_provider(model, page):
    names = {}
    exec("".join(blocks(page, "python")), names)
    (expected,) = open_reference(model).run(None, {"x": np.ones((1, 16), np.float32)})
    assert_close(names["outputs"][0], expected, atol=5e-3)
    report = coreml.report(names["session"])
    assert (len(report.partitions), report.refusals) == (1, ())


COMMANDS = [
    line for block in blocks("README.md", "sh") for line in block.splitlines() if line.startswith("ort-")
]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda line: line.split()[1])
def test_the_commands_succeed(model, command):
    arguments = shlex.split(command, comments=True)[1:]
    result = subprocess.run(
        [sys.executable, "-m", coreml.__name__, *arguments], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_every_optional_pass_is_described():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    assert [name for name in coreml._core.optional_passes() if f"`{name}`" not in page] == []
