"""ORT_COREML_TEST_BACKEND=CoreML sends the operator tests and the node tests to the host's Core ML."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
import sys
import numpy as np, pytest
from conformance import test_node_cases as nodes
from harness.mac import Mac

@pytest.fixture(autouse=True)
def compile_in_this_process(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)

def test_an_operator(check, empty_cache):
    graph = "(int64[N] i) => (float[N,64] y) { y = Gather(table, i) }"
    table = {"table": np.random.default_rng(0).standard_normal((64, 64), np.float32)}
    for _ in range(2):
        check(graph, [{"i": np.int64([1])}, {"i": np.int64([2, 3])}], initializers=table)
    assert (len(Mac().calls("compile")), len(Mac().calls("predict"))) == (2, 4)
    assert len({path.stat().st_ino for path in empty_cache.directory.rglob("*.mlpackage/**/weight.bin")}) == 1

    with pytest.raises(Exception, match="out of range|out of .*bounds"):
        check(graph, {"i": np.int64([64])}, initializers=table, expected=[table["table"][:1]])
    assert len(Mac().calls("predict")) == 5, "the guard should have caught the index"

    Mac().spoil("predict", "wrong")
    with pytest.raises(AssertionError, match="on CoreML"):
        check("(float[2] x) => (float[2] y) { y = Neg(x) }", backends=["Simulator"])
    Mac().mend("predict")

def test_one_that_takes_its_back_end(check, backend):
    check("(float[2] x) => (float[2] y) { y = Relu(x) }", backends=[backend])

def test_a_node_case(monkeypatch):
    from onnx.backend.test.case.test_case import TestCase
    from harness import make_model

    model = make_model("(float[2] x) => (float[2] y) { y = Abs(x) }")
    data = [([np.float32([-1, 2])], [np.float32([1, 2])])]
    case = TestCase("test_abs", "test_abs", None, None, model, data, "node", 1e-3, 1e-7)
    monkeypatch.setattr(nodes, "node_cases", lambda: [case])
    monkeypatch.setattr(nodes, "FLOORS", {"Simulator": (1, 1)})
    nodes.test_enough_node_cases_pass_and_none_is_wrong()
    Mac().spoil("predict", "wrong")
    with pytest.raises(AssertionError, match="CoreML"):
        nodes.test_enough_node_cases_pass_and_none_is_wrong()
"""


def run_pytest(folder, **variables):
    (folder / "test_inner.py").write_text(TESTS)
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "conftest", f"--basetemp={folder / 'temp'}"],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path, "ORT_COREML_TEST_BACKEND": "CoreML"} | variables,
        capture_output=True,
        text=True,
    )


def test_they_reach_the_stand_in_with_the_guard_the_cache_and_shared_weights(tmp_path):
    result = run_pytest(tmp_path, ORT_COREML_TEST_STAND_IN="1")
    assert "3 passed" in result.stdout, result.stdout + result.stderr


@pytest.mark.skipif(sys.platform == "darwin" or "ORT_COREML_TEST_MAC" in os.environ, reason="Core ML is here")
def test_without_core_ml_nothing_passes_by_being_skipped(tmp_path):
    result = run_pytest(tmp_path)
    assert result.returncode != 0 and "Core ML exists only on macOS" in result.stderr
