"""Denormals are kept, as ONNX Runtime keeps them, unless the session asks for zero."""

import numpy as np
import pytest

from harness import assert_placed, make_model, open_session, run_python, session_options

TINY = np.float32(1e-40)
HALVE = "(float[N] x) => (float[N] y) { h = Constant<value = float {0.5}>()  y = Mul(x, h) }"


def run(model, x, backend="CPU", settings=None):
    session = open_session(model, settings or session_options(optimize=False), Backend=backend, CPUFallback=0)
    assert_placed(session)
    return session.run(None, {"x": np.float32(x)})[0]


def test_the_entropy_of_a_peaked_softmax(backend):
    model = """(float[2] x) => (float[1] y) {
        p = Softmax(x)  l = Log(p)  t = Mul(p, l)  s = ReduceSum(t)  y = Neg(s) }"""
    np.testing.assert_allclose(run(model, [0, -90], backend), 90 * np.exp(-90.0), rtol=1e-4)


def test_a_denormal_epsilon_keeps_a_quotient_of_zeros_finite(backend):
    model = make_model(
        "(float[4] x) => (float[4] y) { s = ReduceSum(x)  d = Add(s, e)  y = Div(x, d) }",
        initializers={"e": np.float32([1e-38])},
    )
    np.testing.assert_array_equal(run(model, np.zeros(4), backend), 0)


def check_vector_functions():
    low, small = np.linspace(-110, -80, 121), np.float32(2.0 ** np.linspace(-149, -120, 121))
    cases = [(op, low, np.exp(low)) for op in ("Exp", "Sigmoid", "Softplus")]
    cases += [("Log", small, np.log(np.float64(small))), ("Sqrt", small, np.sqrt(np.float64(small)))]
    cases += [("Softmax", [0, *low, -np.inf, -1e30], [1, *np.exp(low), 0, 0])]
    for op, x, expected in cases:
        y = run(f"(float[N] x) => (float[N] y) {{ y = {op}(x) }}", x)
        np.testing.assert_allclose(y, expected, rtol=2e-5, atol=2 * 2.0**-149, err_msg=op)


@pytest.mark.parametrize("instruction_set", ["", "baseline"])
def test_vector_functions_reach_the_denormals(instruction_set, monkeypatch):
    if instruction_set:
        monkeypatch.setenv("ORT_COREML_MAX_ISA", instruction_set)
    run_python(f"import runpy; runpy.run_path({__file__!r})['check_vector_functions']()")


def test_every_thread_keeps_them():
    np.testing.assert_array_equal(run(HALVE, np.full(1 << 20, TINY)), TINY / 2)


def test_the_setting_holds_for_its_own_session_only():
    """ONNX Runtime leaves the first session's mode on the thread, so the results are compared as bits."""
    output = run_python(f"""
        import runpy, numpy as np, harness

        tests = runpy.run_path({__file__!r})
        x = np.full(1 << 20, 4096, np.int32).view(np.float32)
        flushing = harness.session_options()
        flushing.add_session_config_entry("session.set_denormal_as_zero", "1")
        for settings in (flushing, None):
            print(*np.unique(tests["run"](tests["HALVE"], x, settings=settings).view(np.int32)))

        folded = harness.make_model(
            "(float[64] x) => (float[64] y) {{ c = Add(w, w)  y = Add(x, c) }}", initializers=dict(w=x[:64])
        )
        print(*np.unique(tests["run"](folded, x[:64]).view(np.int32)))
    """)
    assert output.splitlines() == ["0", "2048", "12288"]
