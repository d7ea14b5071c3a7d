"""Runs the command line in this process, on small models that are saved as files."""

import json
from dataclasses import dataclass

import numpy as np
import onnx
import pytest

from harness import make_model, open_reference
from onnxruntime_ep_coreml.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        result = json.loads(self.out, parse_constant=pytest.fail)
        assert result["version"] == 1
        return result

    def assert_error(self, status, *parts):
        assert (self.status, self.out) == (status, ""), self.err
        (line,) = self.err.splitlines()
        assert line.startswith("Error: ")
        for part in parts:
            assert part in line


@pytest.fixture(scope="session", autouse=True)
def denormals_kept():
    """A process's first session decides whether its thread flushes denormals, and `bench` would ask to."""
    open_reference("(float[1] x) => (float[1] y) { y = Relu(x) }")


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch, empty_cache):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        status = main(list(map(str, words)))
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def save(tmp_path):
    def write(graph, name="model.onnx", **arguments):
        onnx.save(make_model(graph, **arguments), tmp_path / name)
        return tmp_path / name

    return write


@pytest.fixture
def encoder(save):
    """Token ids and a mask that share their named sizes."""
    rng = np.random.default_rng(0)
    return save(
        """(int64[batch,length] ids, int64[batch,length] mask) => (float[batch,length,16] y) {
            [embed] e = Gather(table, ids) [project] p = MatMul(e, w) [squash] t = Tanh(p)
            f = Cast<to=1>(mask) m = Unsqueeze(f, last) [apply] y = Mul(t, m) }""",
        "encoder.onnx",
        initializers={
            "table": rng.standard_normal((50, 16), np.float32),
            "w": rng.standard_normal((16, 16), np.float32) / 4,
            "last": np.array([2]),
        },
    )


@pytest.fixture
def divided(save):
    """Two products around a node that stays with ONNX Runtime."""
    return save(
        """(float[4,4] x) => (float[2,2] y) {
            [first] a = MatMul(x, x) [find] n = NonZero(a)
            f = Cast<to=1>(n) t = Transpose(f) [second] y = MatMul(f, t) }""",
        "divided.onnx",
    )
