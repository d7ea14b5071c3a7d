"""The README's code runs as it is written, and the manual's links, paths and listings are true."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxruntime_ep_coreml as coreml
from harness import assert_close, make_model, open_reference, open_session
from onnxruntime_ep_coreml._provider.session import core_session
from onnxruntime_ep_coreml._tools.profile import profile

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


def test_the_varying_sizes_run_in_size_classes(model, tmp_path):
    snippet, fixed = blocks("docs/varying-sizes.md", "python")
    options = {"backend": "Simulator", "cpu_fallback": False, "model_cache_directory": str(tmp_path)}
    names = {"np": np, "ort": ort, "coreml": coreml, "options": options}
    exec(snippet.replace("provider()", "provider(**options)"), names)
    (partition,) = coreml.report(names["session"]).partitions
    assert [each.inputs["x"] for each in partition.size_classes] == [(16, 16), (32, 16)]
    exec(fixed, names)
    assert names["session"].get_inputs()[0].shape == [1, 16]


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


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


FOLDERS = r"\.ci|\.github|benchmarks|cmake|csrc|docs|examples|include|python|tests|tools"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_paths_exist(page):
    paths = re.findall(rf"(?<![\w/.-])(?:{FOLDERS})/[\w/.-]*\w", page.read_text("utf-8"))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_pages_that_the_source_names_exist():
    sources = [
        path
        for folder in ("benchmarks", "csrc", "examples", "include", "python", "tests")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".cc", ".c", ".h")
    ]
    named = {name for path in sources for name in re.findall(r"docs/[\w-]+\.md", path.read_text("utf-8"))}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_worked_example_is_what_the_provider_makes():
    def listing(language):
        return blocks("docs/architecture.md", language)[0]

    def without_node_names(program):
        return re.sub(r" +#.*", "", str(program))

    rng = np.random.default_rng(0)
    shapes = {"table": (100, 16), "w": (16, 32), "bias": (32,)}
    weights = {name: rng.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}
    session = open_session(make_model(listing("onnx"), initializers=weights))
    program = core_session(session).program(0, {"ids": (3,)})
    assert without_node_names(program) == listing("mil")
    steps = profile(session, {"ids": np.arange(3)})
    assert [f"{step.kernel} {step.output}" for step in steps] == listing("steps").splitlines()
    assert without_node_names(coreml._core.legalise(program, opset=8)) == listing("legal")


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_every_optional_pass_is_described():
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    assert [name for name in coreml._core.optional_passes() if f"`{name}`" not in page] == []
