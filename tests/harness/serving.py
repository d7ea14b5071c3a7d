"""For tests of how Core ML's programs come and go: a small model, their states, and scripts of their own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

from harness.models import make_model
from harness.sessions import assert_placed, open_session
from onnxruntime_ep_coreml import report


class Layer:
    """Relu(x @ w), with the nodes named product and rectifier. Without `rows`, that size is free."""

    def __init__(self, rows="N", width=16, seed=0):
        self.weight = np.random.default_rng(seed).standard_normal((width, width), np.float32)
        self.model = make_model(
            f"(float[{rows},{width}] x) => (float[{rows},{width}] y) {{ p = MatMul(x, w)  y = Relu(p) }}",
            initializers={"w": self.weight},
        )
        self.model.graph.node[0].name, self.model.graph.node[1].name = "product", "rectifier"

    def open(self, **options):
        session = open_session(self.model, **{"backend": "Auto"} | options)
        assert_placed(session)
        return session

    def feed(self, rows=2):
        return {"x": np.random.default_rng(rows).standard_normal((rows, len(self.weight)), np.float32)}

    def assert_right(self, session, rows=2, atol=1e-4):
        feed = self.feed(rows)
        expected = np.maximum(feed["x"] @ self.weight, 0)
        np.testing.assert_allclose(session.run(None, feed)[0], expected, atol=atol, rtol=0)


def programs(session):
    """The first partition's programs, by the shape of its first input."""
    return {
        next(iter(shape.inputs.values())): shape.program for shape in report(session).partitions[0].shapes
    }


def program(session):
    (only,) = programs(session).values()
    return only


def start_script(folder, text, *arguments, **environment):
    """Starts a script that has no main guard and can import the harness."""
    script = folder / f"script_{len(list(folder.glob('script_*')))}.py"
    script.write_text(textwrap.dedent(text))
    path = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(Path(__file__).parents[1])]))
    return subprocess.Popen(
        [sys.executable, script, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path} | environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish_script(process, status=0):
    """Gives what it printed."""
    try:
        output = process.communicate(timeout=180)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output
