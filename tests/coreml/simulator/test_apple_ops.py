"""The Simulator's reading of MIL, against Apple's op tests and Apple's expected values."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from onnxruntime_ep_coreml.coreml.package.layout import PackageError
from onnxruntime_ep_coreml.coreml.simulator.model import Simulator, simulated_ops

# test_value_inference.py holds these against the values that Apple's op definitions compute.
UNTESTED_BY_APPLE = {"ceil", "logical_and", "logical_not", "logical_or", "logical_xor"}
# Forms that we never write, by the words with which the Simulator refuses them.
EXCLUSIONS = {
    "an LSTM other than the plain forward one": r"lstm has no argument|only a forward lstm",
    "operands of mixed types": r"(conv|transpose|linear|matmul) cannot combine|the zero point is u?int8, but",
    "gather with batch_dims": r"batch_dims is not supported",
    "real_div or linear on integers": r"(real_div|linear) does not take int32",
    "matmul with a vector": r"cannot multiply matrices of shapes \[\d+\] ",
    "upsampling by a fraction": r"a fractional scale is not supported",
}


def capture(python, folder, *options):
    command = [python, "-m", "pytest", "-q", "--assert=plain", "--tb=line", "-W", "ignore"]
    command += ["-p", "apple_capture", "-p", "no:cacheprovider", f"--into={folder}"]
    command += [f"--ops={' '.join(simulated_ops())}", *options]
    command += ["--continue-on-collection-errors", "--pyargs", "coremltools.converters.mil.mil.ops.tests"]
    environment = os.environ | {
        "PYTHONPATH": str(Path(__file__).parent),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    # Some of Apple's tests go on to inspect a converted model, and so fail after their case is recorded.
    # Some files need PyTorch to be collected. The callers assert what was captured.
    assert result.returncode in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED), result.stdout[-4000:]
    return json.loads((folder / "cases.json").read_text())


def replay(case, folder):
    simulator = Simulator(folder / f"{case['name']}.mlpackage")
    features = simulator.interface.inputs
    arrays = list(np.load(folder / f"{case['name']}.npz").values())
    results = simulator.predict(
        {f.name: np.array(x, f.dtype, order="C") for f, x in zip(features, arrays, strict=False)}
    )
    tolerance = {"atol": case["atol"], "rtol": case["rtol"]}
    if case["fp16"]:
        tolerance = {"atol": max(case["atol"], 1e-2), "rtol": max(case["rtol"], 1e-2)}
    for actual, expected in zip(results.values(), arrays[len(features) :], strict=True):
        assert np.atleast_1d(actual).shape == np.atleast_1d(expected).shape
        np.testing.assert_allclose(actual, expected.astype(np.float64), **tolerance)


def replay_all(cases, folder):
    """The cases that pass, and the number excluded for each reason."""
    passed, excluded, failures = [], Counter(), []
    for case in cases:
        try:
            replay(case, folder)
            passed.append(case)
        except (AssertionError, RuntimeError) as error:
            reasons = [why for why, words in EXCLUSIONS.items() if re.search(words, str(error))]
            if reasons and isinstance(error, PackageError):
                excluded[reasons[0]] += 1
            else:
                failures.append(f"{case['test']}: {error}")
    assert not failures, "\n".join(failures)
    return passed, excluded


def ops_of(cases):
    return {op for case in cases for op in case["ops"]}


def test_a_sample_of_apples_cases_passes(tmp_path):
    passed, _ = replay_all(capture(sys.executable, tmp_path, "--per-test=3"), tmp_path)
    assert len(passed) > 200
    assert len(ops_of(passed)) > 50


@pytest.mark.slow
def test_apples_cases_pass_for_every_op_that_we_write(tmp_path):
    """Apple's expected values for convolution, LSTM and quantisation come from PyTorch."""
    passed, excluded = replay_all(capture(os.environ["ORT_COREML_ZOO_PYTHON"], tmp_path), tmp_path)
    assert simulated_ops().keys() - ops_of(passed) == UNTESTED_BY_APPLE
    print(f"\n{len(passed)} cases pass, over {len(ops_of(passed))} ops. Excluded:")
    print(*(f"{count:5} {reason}" for reason, count in excluded.most_common()), sep="\n")
