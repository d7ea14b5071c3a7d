"""`verify` on outputs without numbers, and on rounding that the model asks for."""

import numpy as np
import pytest

from onnxruntime_ep_coreml.cli.inputs.workload import Request, open_session, session_settings
from onnxruntime_ep_coreml.cli.measure import agreement

ROOTS = "(float[N,4] x) => (float[N,4] y, float[N,4] z) { y = Sqrt(x) z = Tanh(x) }"


@pytest.mark.parametrize("words", [["--shape", "2x4", "--value", "x=-1"], ["--shape", "0x4"]])
def test_an_output_without_numbers_proves_nothing(cli, save, words):
    outcome = cli("verify", save(ROOTS), *words, "--option", "Precision=Float16")
    assert outcome.status == 4
    assert "no elements for y" in outcome.out
    assert "survives" not in outcome.out


def test_an_output_with_some_numbers_is_compared(cli, save):
    assert cli("verify", save(ROOTS), "--value", "x=-1,1,2,3").status == 0


@pytest.mark.parametrize(("outputs", "status"), [("float[0] y, float[4] z", 0), ("float[0] y", 4)])
def test_an_output_that_is_always_empty_matters_only_alone(cli, save, outputs, status):
    model = save(f"(float[0] e, float[4] x) => ({outputs}) {{ y = Neg(e) z = Tanh(x) }}")
    assert cli("verify", model).status == status


@pytest.fixture
def int4(save):
    """Six residual layers with 4-bit weights, and an output that none of them reaches."""

    def write(level):
        rng = np.random.default_rng(0)
        attributes = f"K = 128, N = 128, bits = 4, block_size = 32, accuracy_level = {level}"
        body, weights = "plain = Tanh(h0)", {}
        for i in range(6):
            weights[f"w{i}"] = rng.integers(0, 256, (128, 4, 16), np.uint8)
            weights[f"s{i}"] = rng.uniform(0.01, 0.03, (128, 4)).astype(np.float32)
            body += f""" p{i} = com.microsoft.MatMulNBits<{attributes}>(h{i}, w{i}, s{i})
                t{i} = Tanh(p{i}) h{i + 1} = Add(h{i}, t{i})"""
        graph = f"(float[64,128] h0) => (float[64,128] h6, float[64,128] plain) {{ {body} }}"
        return save(graph, initializers=weights)

    return write


@pytest.mark.parametrize("name", ["CPU", "Simulator"])
def test_the_rounding_that_accuracy_level_asks_for_passes(cli, int4, name):
    outcome = cli("verify", int4(4), "--option", f"Backend={name}", "--json")
    result = outcome.json
    assert (outcome.status, result["partitions"], result["first_divergence"]) == (0, 1, None)
    assert result["tolerance"] == 1e-3


@pytest.mark.parametrize(
    ("level", "output", "factor", "verdict"),
    [(4, 0, 1.003, "passed"), (4, 0, 1.1, "failed"), (4, 1, 1.003, "failed"), (0, 0, 1.003, "failed")],
)
def test_only_that_rounding_is_allowed_for(int4, level, output, factor, verdict):
    workload = Request.read(int4(level), (), (), (), None).workload()
    outputs = workload.run(open_session(workload.model.path, None, session_settings()))
    outputs[output] *= factor
    assert agreement.Reference(workload).judge(outputs, 1e-3).verdict == verdict


def test_a_large_difference_is_not_put_down_to_rounding(int4, monkeypatch):
    monkeypatch.setattr(agreement, "_MAX_ROUNDING", 2e-3)
    workload = Request.read(int4(4), (), (), (), None).workload()
    rounded, plain = workload.run(open_session(workload.model.path, None, session_settings()))
    result = agreement.Reference(workload).judge([rounded * np.float32(1.003), plain], 1e-3)
    assert result.verdict == "inconclusive"
    assert "could hide a fault" in str(result)
