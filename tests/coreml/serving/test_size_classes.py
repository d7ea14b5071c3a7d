"""How the programs of size classes are compiled, chosen, checked, bounded and reported."""

import gc
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from harness import assert_close, assert_placed, make_model, open_reference, open_session
from harness.quantized import normal
from harness.serving import Layer, programs
from onnxruntime_ep_coreml import CoreMLWarning, _core, report, wait_for_compiles
from onnxruntime_ep_coreml.coreml.serving import policy, predictor, shape

pytestmark = pytest.mark.filterwarnings("error::onnxruntime_ep_coreml.CoreMLWarning")

LAYER = Layer()
ONE_CLASS = range(9, 17)


@pytest.fixture
def quick_compiles(monkeypatch):
    monkeypatch.setattr(policy, "COMPILE_SECONDS", 1e-9)
    monkeypatch.setattr(policy, "COMPILE_SECONDS_PER_OP", 0)


def varying(**options):
    """A session that has learnt, without compiling anything, that its rows vary."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(policy, "COMPILE_SECONDS", 1e9)
        teacher = LAYER.open()
        for rows in range(1001, 1006):
            LAYER.assert_right(teacher, rows)
    return LAYER.open(**options)


def classes(session):
    return {each.inputs["x"][0]: each for each in report(session).partitions[0].size_classes}


def test_one_program_serves_sizes_that_it_has_never_met(mac, quick_compiles):
    session = varying()
    LAYER.assert_right(session, 9)
    assert wait_for_compiles(session)
    for rows in ONE_CLASS[1:]:
        LAYER.assert_right(session, rows)
    (only,) = classes(session).values()
    assert (only.program.runs, sum(only.program.fallbacks.values()), len(mac.calls("compile"))) == (7, 1, 1)
    assert only.padding == pytest.approx(1 - 13 / 16)
    assert (programs(session)[12, 16].runs, programs(session)[12, 16].size_class) == (1, {"x": (16, 16)})
    result = report(session)
    assert "Size class x[16, 16]: 7 runs, 19% of their arithmetic on padding" in str(result)
    assert json.loads(json.dumps(result.to_dict()))["partitions"][0]["size_classes"][0]["inputs"] == {
        "x": [16, 16]
    }


def test_a_later_session_finds_the_class_at_its_first_run(mac):
    LAYER.assert_right(varying(compile_mode="Blocking"), 9)
    gc.collect()
    session = LAYER.open()
    LAYER.assert_right(session, 14)
    status = classes(session)[16].program
    assert (status.cached, status.runs, len(mac.calls("compile"))) == (True, 1, 1)


def test_a_class_gathers_the_heat_of_all_its_sizes(mac, monkeypatch):
    session = varying()
    monkeypatch.setattr(shape, "_timed_on_cpu", lambda call: call.run_on_cpu() or 1.0)
    monkeypatch.setattr(policy, "COMPILE_SECONDS", 100.5)
    for rows in itertools.islice(itertools.cycle(ONE_CLASS), 100):
        LAYER.assert_right(session, rows)
    assert classes(session)[16].program.state == "cold"
    LAYER.assert_right(session, 9)
    assert wait_for_compiles(session) and classes(session)[16].program.state == "loaded"


def test_a_cheap_class_compiles_when_it_recurs_in_a_busy_session(mac, monkeypatch, quick_compiles):
    session = varying()
    monkeypatch.setattr(shape, "_timed_on_cpu", lambda call: call.run_on_cpu() or 0.0)
    for rows in (9, 17, 10):
        LAYER.assert_right(session, rows)
    assert wait_for_compiles(session)
    assert {top: each.program.state for top, each in classes(session).items()} == {16: "loaded", 32: "cold"}


def test_a_shape_that_fills_its_class_gets_its_own_program(mac, quick_compiles):
    session = varying()
    for _ in range(3):
        LAYER.assert_right(session, 9)
        assert wait_for_compiles(session)
    status = programs(session)[9, 16]
    assert (status.state, status.size_class, len(mac.calls("compile"))) == ("loaded", None, 2)


def test_an_exact_program_in_the_cache_is_preferred(mac):
    LAYER.assert_right(LAYER.open(compile_mode="Blocking"), 9)
    session = varying(compile_mode="Blocking")
    LAYER.assert_right(session, 9)
    assert programs(session)[9, 16].cached and classes(session) == {}


@pytest.mark.parametrize(("cpu_seconds", "runs_of_the_larger"), [(1e3, 4), (0.0, 1)])
def test_a_larger_class_serves_meanwhile_if_it_beats_the_cpu(
    mac, monkeypatch, cpu_seconds, runs_of_the_larger
):
    session = varying(compile_mode="Background")
    LAYER.assert_right(session, 20)
    assert wait_for_compiles(session)
    LAYER.assert_right(session, 21)
    monkeypatch.setattr(shape, "_timed_on_cpu", lambda call: call.run_on_cpu() or cpu_seconds)
    mac.spoil("compile", "hang")
    try:
        for rows in (9, 10, 11, 12):
            LAYER.assert_right(session, rows)
    finally:
        mac.mend("compile")
    assert wait_for_compiles(session)
    LAYER.assert_right(session, 13)
    assert {top: each.program.runs for top, each in classes(session).items()} == {
        16: 1,
        32: runs_of_the_larger,
    }


def test_loaded_programs_are_bounded_by_bytes_and_not_by_count(mac):
    for bound, expected in [(None, 7), ("50 MiB", 3), (1, 1)]:
        session = varying(compile_mode="Blocking", max_loaded_bytes=bound)
        for rows in (3, 7, 15, 30, 60, 90, 120):
            LAYER.assert_right(session, rows)
        states = [each.program.state for each in classes(session).values()]
        assert states == ["cold"] * (7 - expected) + ["loaded"] * expected


def test_a_size_below_the_class_s_own_is_verified_too(mac, monkeypatch):
    session = varying(compile_mode="Blocking")
    LAYER.assert_right(session, 16)
    assert classes(session)[16].program.verdict == "passed"
    predict = predictor.Predictor.predict
    with monkeypatch.context() as patch, pytest.warns(CoreMLWarning, match="first result differed"):
        patch.setattr(predictor.Predictor, "predict", lambda *given: [x + 1 for x in predict(*given)])
        LAYER.assert_right(session, 9)
    assert classes(session)[16].program.state == "rejected"
    LAYER.assert_right(session, 10)
    status = programs(session)[10, 16]
    assert (status.runs, status.size_class) == (1, None) and "differed" in status.not_padded


def test_threads_share_classes_that_come_and_go(mac, quick_compiles):
    session = varying(max_loaded_bytes="40 MiB")
    with ThreadPoolExecutor(8) as pool:
        for _ in range(2):
            list(pool.map(lambda i: LAYER.assert_right(session, 2 + i * i % 61), range(60)))
            assert wait_for_compiles(session)
    statuses = programs(session).values()
    assert sum(each.runs + sum(each.fallbacks.values()) for each in statuses) == 120
    assert any(each.program.runs for each in classes(session).values())


def test_a_model_with_fixed_shapes_does_none_of_this(mac, monkeypatch):
    monkeypatch.delattr(_core.Signature, "sizes")
    layer = Layer(rows=2)
    session = layer.open()
    layer.assert_right(session)
    assert report(session).core_ml_share == 1 and classes(session) == {}


def in_one_class(model, feeds, *, atol, **options):
    """Runs the feeds, of which only the first gets a program of its own, and returns the session."""
    session = open_session(model, backend="Simulator", size_classes=[512], cpu_fallback=False, **options)
    assert_placed(session)
    reference = open_reference(model)
    for feed in feeds:
        assert_close(session.run(None, feed)[0], reference.run(None, feed)[0], atol=atol, rtol=0)
    (only,) = report(session).partitions[0].size_classes
    assert only.program.runs == len(feeds) - 1
    return session


# Each would overflow, divide by zero or see a fully masked row if its padding were zeros or counted.
HALF_PRECISION = {
    "large_mean": "b = Mul(x, large) m = ReduceMean<axes = [1]>(b) y = Div(m, large)",
    "unit_vectors": "p = MatMul(x, w) n = ReduceL2<axes = [2]>(p) u = Div(p, n) y = ReduceMax<axes = [1]>(u)",
    "logarithm": "p = MatMul(x, w) s = Sigmoid(p) l = Log(s) y = ReduceMean<axes = [1]>(l)",
    "attention": "t = Transpose<perm = [0, 2, 1]>(x) p = MatMul(x, t) s = Softmax(p) y = MatMul(s, x)",
    "mask_from_the_end": """n = Shape<start = 1, end = 2>(x) k = Neg(n) m = Slice(mask, k, far)
        t = Transpose<perm = [0, 2, 1]>(x) p = MatMul(x, t) a = Add(p, m) s = Softmax(a) y = MatMul(s, x)""",
    "instance_norm": """t = Transpose<perm = [0, 2, 1]>(x) b = Mul(t, large)
        y = InstanceNormalization(b, ones, ones)""",
}


@pytest.mark.parametrize("name", HALF_PRECISION)
def test_a_short_input_in_a_large_class_survives_fp16(name, empty_cache):
    constants = {
        "large": np.float32(9000),
        "w": normal(4, 4) / 2,
        "ones": np.ones(4, np.float32),
        "mask": np.where(np.arange(512) % 3 == 0, np.finfo(np.float32).min, 0).astype(np.float32),
        "far": np.array([512]),
    }
    nodes = HALF_PRECISION[name]
    model = make_model(f"(float[1,n,4] x) => (y) {{ {nodes} }}", opset=17)
    read = {name for node in model.graph.node for name in node.input}
    model = make_model(model, initializers={name: constants[name] for name in read & constants.keys()})
    in_one_class(model, [{"x": normal(1, n, 4)} for n in (7, 3, 5, 300)], atol=2e-2, precision="Float16")


def test_a_fully_masked_row_does_not_look_at_the_padding(empty_cache):
    model = make_model(
        """(float[1,n,4] x, float[n] mask) => (y) { t = Transpose<perm = [0, 2, 1]>(x) p = MatMul(x, t)
        a = Add(p, mask) s = Softmax(a) y = MatMul(s, x) }"""
    )
    lowest = np.finfo(np.float32).min
    in_one_class(model, [{"x": normal(1, n, 4), "mask": np.full(n, lowest)} for n in (7, 3)], atol=1e-5)


def test_an_index_into_the_padding_is_still_an_error(empty_cache):
    model = make_model("(float[n] x, int64[1] i) => (y) { r = Relu(x) y = Gather(r, i) }")
    feeds = [{"x": normal(n), "i": np.array([i])} for n, i in [(7, 6), (5, -1), (6, -6)]]
    session = in_one_class(model, feeds, atol=0)
    for index in (5, -6):
        with pytest.raises(Fail, match="out of range"):
            session.run(None, {"x": normal(5), "i": np.array([index])})


def test_edges_of_every_kind_are_padded_and_cropped(check, empty_cache):
    check(
        """(float16[n,2] h, bool[n] m, uint8[2,n] u, int64[n] i) => (a, b, c, same, length, head) {
            a = Neg(h) b = Not(m) c = Add(u, u) same = Identity(i)
            length = Shape(i) head = Slice(i, zero, six) }""",
        [{"i": np.arange(n)} for n in (5, 6, 7, 5, 8)],
        initializers={"zero": np.array([0]), "six": np.array([6])},
        options={"size_classes": [8]},
        backends=["Simulator"],
    )


def test_a_refused_size_is_served_as_before_and_the_report_names_the_node(empty_cache):
    model = make_model(
        "(float[n,1,4] x) => (y) { y = RNN<hidden_size = 4>(x, w, w) }", initializers={"w": normal(1, 4, 4)}
    )
    model.graph.node[0].name = "unrolled"
    session = open_session(model, backend="Simulator", size_classes=[8], cpu_fallback=False)
    assert_placed(session)
    for n in (5, 6):
        feed = {"x": normal(n, 1, 4)}
        assert_close(session.run(None, feed)[0], open_reference(model).run(None, feed)[0])
    assert report(session).core_ml_share == 1
    assert "In no size class: unrolled: its form depends on the size" in str(report(session))


def test_a_cached_size_of_one_is_found_after_many_padded_sizes(mac):
    LAYER.assert_right(LAYER.open(compile_mode="Blocking"), 1)
    session = varying()
    for rows in [*range(33, 60), 1]:
        LAYER.assert_right(session, rows)
    assert programs(session)[1, 16].runs == 1
