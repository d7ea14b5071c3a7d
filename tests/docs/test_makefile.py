"""How the Makefile gets a Python for its environments. Shell scripts stand in for other versions of it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OLD = '#!/bin/sh\n[ "$1" = --version ] && echo "Python 3.9.6" || exit 1\n'
# It makes a real environment, but with a pip that installs nothing.
NEW = f"""#!/bin/sh
[ "$1" = -m ] || exec "{sys.executable}" "$@"
"{sys.executable}" "$@" --without-pip && echo "#!/bin/sh" > .venv/bin/pip && chmod +x .venv/bin/pip
"""


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def make(tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("python3", "python3.11", "python3.12", "python3.13"):
        write_script(tmp_path / "bin" / name, OLD)
    path = {"PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    return lambda *words: subprocess.run(
        ["make", *words], cwd=tmp_path, env=path, capture_output=True, text=True
    )


def test_an_old_python_is_named_and_leaves_nothing(make, tmp_path):
    done = make("demo")
    assert done.returncode != 0
    assert "Python 3.11 or later is needed, but python3 is Python 3.9.6" in done.stderr
    assert "make demo PYTHON=" in done.stderr
    assert not (tmp_path / ".venv").exists()


def test_a_newer_python_beside_it_is_found(make, tmp_path):
    write_script(tmp_path / "bin" / "python3.12", NEW)
    done = make(".venv/.ready")
    assert done.returncode == 0, done.stderr


def test_a_failed_environment_is_replaced_and_a_good_one_kept(make, tmp_path):
    write_script(tmp_path / "new-python", NEW)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/python").symlink_to(tmp_path / "bin/python3")
    done = make(".venv/.ready", "PYTHON=./new-python")
    assert done.returncode == 0, done.stderr
    assert "pybind11" in (tmp_path / ".venv/build-requirements.txt").read_text()

    (tmp_path / ".venv/installed").touch()
    assert make("--always-make", ".venv/.ready", "PYTHON=./new-python").returncode == 0
    assert (tmp_path / ".venv/installed").exists()
