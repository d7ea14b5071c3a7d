"""Disagreements with ONNX Runtime that long runs have met, judged by float64."""

import functools

import numpy as np
import pytest

from generated.arbitration import first_fault
from generated.growing import Case, Tensor
from harness import assert_placed, make_model, open_session, reference_outputs, session_options
from harness.checking import STRICT
from harness.float64 import run_in_float64


def opener(backend):
    options = STRICT if backend != "CPU" else {}
    return functools.partial(
        open_session, settings=session_options(optimize=False), Backend=backend, **options
    )


def rms_errors(check, backend, graph, feeds):
    """Ours and ONNX Runtime's, from float64."""
    model = make_model(graph)
    (truth,) = run_in_float64(model, feeds)
    results = check(model, feeds, backends=[backend], atol=1e-3), *reference_outputs(model, [feeds])
    errors = [np.linalg.norm(result - truth) / np.linalg.norm(truth) for (result,) in results]
    print(f"ours {errors[0]:.2g}, ONNX Runtime's {errors[1]:.2g}")
    return errors


def eighths(*shape):
    return np.float32(np.random.default_rng(0).integers(-16, 17, shape) / 8)


@pytest.mark.parametrize("length", [3, 5, 8, 16, 17, 33, 65])
def test_a_fourier_transform_is_as_exact_as_onnx_runtimes(check, backend, length):
    graph = "(float[64, n, 2] x) => (float[64, n, 2] y) { y = DFT(x) }"
    ours, theirs = rms_errors(check, backend, graph, {"x": eighths(64, length, 2)})
    assert ours <= theirs


@pytest.mark.parametrize("mapping", ["half_pixel", "asymmetric", "align_corners"])
def test_cubic_resizing_is_as_exact_as_onnx_runtimes(check, backend, mapping):
    graph = f"""(float[1, 2, 9, 16] x) => (float[1, 2, 18, 64] y) <float[4] scales = {{1, 1, 2, 4}}> {{
        y = Resize<mode = "cubic", coordinate_transformation_mode = "{mapping}">(x, , scales) }}"""
    ours, theirs = rms_errors(check, backend, graph, {"x": np.sin(eighths(1, 2, 9, 16))})
    assert ours <= 1.05 * theirs  # with align_corners, both errors are those of the same fp32 coordinates


def case_of(graph, feeds):
    """Every value of `graph` must be one of its outputs. The case has only the last."""
    model = make_model(graph)
    (arrays,) = reference_outputs(model, [feeds])
    results = [Tensor(v.name, x, (x, x), 1e-4) for v, x in zip(model.graph.output, arrays, strict=True)]
    del model.graph.output[:-1]
    return Case(model, feeds, results[-1:], results)


TIES = """(float[64, 6, 2] x) => (float[64, 6, 2] spectrum, float[64, 6, 2] whole, bool[64, 6, 2] y) {
    spectrum = DFT(x)  whole = Round(spectrum)  y = Equal(spectrum, whole) }"""
OVERFLOW = "(float[64] x) => (float[1] y) { y = ReduceProd(x) }"


@pytest.mark.parametrize(
    ("graph", "x"),
    [(TIES, eighths(64, 6, 2) * 8), (OVERFLOW, np.float32([1e4] * 63 + [0]))],
    ids=["ties", "overflow"],
)
def test_a_disagreement_in_which_the_provider_is_right_is_no_fault(backend, graph, x):
    case = case_of(graph, {"x": x})
    session = opener(backend)(case.model)
    assert_placed(session)
    outputs = session.run(None, case.feeds)
    assert not np.array_equal(outputs[0], case.outputs[0].array)
    assert first_fault(case, outputs, opener(backend)) is None


def test_a_wrong_node_and_a_wrong_fusion_are_faults():
    case = case_of("(float[9] x) => (float[9] a, float[9] y) { a = Sin(x)  y = Neg(a) }", {"x": eighths(9)})

    def open_with_a_wrong_sine(model):
        model = make_model(model)
        model.graph.node[0].op_type = "Tanh"
        return open_session(model)

    wrong = open_with_a_wrong_sine(case.model).run(None, case.feeds)
    assert "a (Sin) matches neither" in first_fault(case, wrong, open_with_a_wrong_sine)
    assert "y changes" in first_fault(case, wrong, open_session)
