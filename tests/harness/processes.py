"""Runs code in a fresh interpreter, for tests of imports, signals, limits and exits."""

import importlib.machinery
import os
import subprocess
import sys
import textwrap
from pathlib import Path


def run_python(code, *, timeout=120):
    """Return what `code` printed. It can import `harness`, and must exit cleanly and in time."""
    path = [str(Path(__file__).parents[1]), *filter(None, [os.getenv("PYTHONPATH")])]
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(path)},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def pause_import(module, pause):
    """Calls `pause` in the middle of importing `module`, when other modules can still be imported."""

    class Finder:
        def find_spec(self, name, *arguments):
            if name != module:
                return None
            spec = importlib.machinery.PathFinder.find_spec(name, *arguments)
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda made: (pause(), execute(made))
            return spec

    sys.meta_path.insert(0, Finder())
