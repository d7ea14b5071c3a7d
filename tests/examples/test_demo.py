import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"


def run_demo(**environment):
    result = subprocess.run(
        [sys.executable, DEMO], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "in 1 partition" in result.stdout
    assert float(re.search(r"Agreement: within (\S+)", result.stdout)[1]) < 1e-4
    assert re.search(r"Speed-up: +\d+\.\d+×", result.stdout)
    return result.stdout


def test_demo_finds_the_sentences_that_mean_the_same():
    rows = re.findall(r"^  \d((?: +-?\d\.\d\d){4})", run_demo(), re.MULTILINE)
    similarity = np.array([row.split() for row in rows], float)
    assert (similarity - np.eye(4)).argmax(axis=1).tolist() == [1, 0, 3, 2]


def test_demo_without_the_hub_says_so_and_runs_a_cnn(tmp_path):
    text = run_demo(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    assert "could not be fetched from the Hugging Face hub" in text
    assert "SqueezeNet" in text
