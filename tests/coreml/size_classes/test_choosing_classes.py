"""Which sizes vary, how they are tied, and what they are rounded up to."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxruntime_ep_coreml as coreml
from harness import assert_close, assert_placed, make_model, open_reference, open_session
from harness.quantized import normal
from onnxruntime_ep_coreml.coreml.size_classes.ladder import Ladder
from onnxruntime_ep_coreml.coreml.size_classes.traffic import Traffic, moved

SIZES = st.integers(0, 3000)


@settings(derandomize=True, database=None)
@given(st.lists(st.tuples(SIZES, SIZES), max_size=6), SIZES, SIZES, st.randoms(use_true_random=False))
def test_ties_between_sizes_are_learnt_in_any_order(steps, past, new, random):
    def sizes(past, new):
        return 12, past + new, new, past, 64, past, 600 * new + 20

    traffic, steps = Traffic(), [(0, 5), (5, 1), (6, 1), *steps]
    random.shuffle(steps)
    for step in steps:
        traffic.observe(sizes(*step))
    assert len(traffic.points) == 3 and not traffic.observe(sizes(past, new))
    now = sizes(past + 1, new + 1)
    variables = traffic.variables(now)
    assert list(variables) == [2, 3]
    assert moved(now, variables, {2: 4096, 3: 8192}) == sizes(8192, 4096)


@pytest.mark.parametrize("given_steps", [(), (5,), (100, 200), (1, 2, 3)])
def test_classes_cover_each_size_once(given_steps):
    ladder = Ladder(given_steps)
    classes = sorted({ladder.class_of(size) for size in range(2, 1025)}, key=min)
    assert [size for each in classes for size in each] == list(range(2, 1025))
    assert {step for step in given_steps if step > 1} <= {each[-1] for each in classes}


def test_the_default_classes_are_few_and_pad_little():
    tops = [Ladder().class_of(size)[-1] for size in range(2, 513)]
    assert len(set(tops)) == 11
    assert 1 - sum(range(2, 513)) / sum(tops) < 0.2


def classes_after(model, feeds, **options):
    """The first input's shape in each class that served a run."""
    session = open_session(model, backend="Simulator", cpu_fallback=False, **options)
    assert_placed(session)
    reference = open_reference(model)
    for feed in feeds:
        assert_close(session.run(None, feed)[0], reference.run(None, feed)[0])
    classes = coreml.report(session).partitions[0].size_classes
    return sorted(each.inputs["x"] for each in classes if each.program.runs)


MEAN = make_model("(float[batch,length,width] x) => (y) { y = ReduceMean<axes = [1]>(x) }", opset=17)


def shaped(*shapes):
    return [{"x": normal(*shape)} for shape in shapes]


def test_a_few_shapes_keep_their_own_programs(empty_cache):
    assert classes_after(MEAN, shaped(*[(1, length, 3) for length in (9, 10, 11, 12)] * 2)) == []


def test_sizes_that_never_change_are_not_padded(empty_cache):
    assert classes_after(MEAN, shaped(*[(5, length, 3) for length in range(9, 19)])) == [
        (5, 16, 3),
        (5, 32, 3),
    ]


def test_a_size_of_one_is_never_padded(empty_cache):
    shapes = [(1, 9, 3), (2, 9, 3), (1, 10, 3), (3, 11, 3), (1, 12, 3), (3, 13, 3)]
    assert classes_after(MEAN, shaped(*shapes)) == [(1, 16, 3), (4, 16, 3)]


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ([10, 20], [(4, 10, 3), (4, 20, 3), (4, 32, 3)]),
        ({"batch": [3], "length": [25]}, [(3, 25, 3)]),
        (False, []),
    ],
)
def test_the_option_gives_the_classes(option, expected, empty_cache):
    shapes = [(1, 1, 3), (1, 1, 3), (2, 1, 3), (2, 7, 3), (3, 12, 3), (2, 22, 3)]
    assert [
        each for each in classes_after(MEAN, shaped(*shapes), size_classes=option) if each[1] > 1
    ] == expected


def test_a_name_that_no_size_has_is_pointed_out(empty_cache):
    with pytest.warns(coreml.CoreMLWarning, match='SizeClasses names "lenght".* batch, length, width'):
        classes_after(MEAN, shaped((2, 5, 3), (2, 6, 3)), size_classes="lenght=8")


def test_a_position_table_ends_the_last_class(empty_cache):
    model = make_model(
        "(float[n,4] x) => (y) { n = Shape<end = 1>(x) p = Slice(table, zero, n) y = Add(x, p) }",
        initializers={"table": normal(77, 4), "zero": np.array([0])},
    )
    assert classes_after(model, shaped(*[(n, 4) for n in (60, 61, 62, 63, 64, 70, 77, 65)])) == [
        (64, 4),
        (77, 4),
    ]


def test_a_model_that_needs_a_multiple_gets_one(empty_cache):
    model = make_model(
        "(float[n] x) => (y) { r = Reshape(x, patches) y = Softmax<axis = 0>(r) }",
        initializers={"patches": np.array([-1, 14])},
    )
    assert classes_after(model, shaped(*[(14 * n,) for n in (1, 2, 3, 4, 10, 11, 13)])) == [(196,)]


@pytest.mark.parametrize(
    ("typed", "canonical"),
    [
        (" 64, 32 ,128,", "32,64,128"),
        ("[32, 64]", "32,64"),
        (range(32, 97, 32), "32,64,96"),
        (np.array([8, 4]), "4,8"),
        ("sequence = 32 64; batch: 4", "batch=4;sequence=32,64"),
        ("{'sequence': [32, 64], 'batch': (4,)}", "batch=4;sequence=32,64"),
        ("OFF", "Off"),
        (0, "Off"),
        (True, "Auto"),
        ("auto", "Auto"),
    ],
)
def test_the_option_is_read_as_people_type_it(typed, canonical):
    assert coreml.provider(size_classes=typed)[1]["SizeClasses"] == canonical


@pytest.mark.parametrize("typed", ["Atuo", "-4", "32,0", "1,024", "32.5", "batch=", "99999999999", ";"])
def test_a_wrong_option_shows_the_right_forms(typed):
    with pytest.raises(ValueError, match="for SizeClasses.*32,64,128"):
        coreml.provider(size_classes=typed)


def test_too_many_independent_sizes_have_no_class(empty_cache):
    names = [f"x{i}" for i in range(10)]
    inputs = ", ".join(f"float[n{name}] {name}" for name in names)
    model = make_model(f"({inputs}) => (y) {{ y = Concat<axis = 0>({', '.join(names)}) }}")
    session, random = open_session(model, backend="Simulator"), np.random.default_rng(0)
    assert_placed(session)
    for _ in range(12):
        feed = {name: normal(random.integers(2, 99)) for name in names}
        assert_close(session.run(None, feed)[0], np.concatenate(list(feed.values())))
    latest = coreml.report(session).partitions[0].shapes[0]
    assert latest.program.not_padded == "more than 8 sizes vary independently"


def test_layers_that_round_in_different_ways_share_one_program(empty_cache):
    # Both means are over 6 elements at 192, and over equally many at most sizes of its class, but not at all.
    model = make_model(
        """(float[1,1,n] x) => (y) {
        eighth = MaxPool<kernel_shape = [1], strides = [8]>(x)
        sixteenth = MaxPool<kernel_shape = [1], strides = [16]>(x)
        a = MaxPool<kernel_shape = [4], strides = [4]>(eighth)
        b = MaxPool<kernel_shape = [2], strides = [2]>(sixteenth)
        p = ReduceMean(a) q = ReduceMean(b) y = Add(p, q) }"""
    )
    assert classes_after(model, shaped(*[(1, 1, n) for n in range(129, 193, 3)])) == [(1, 1, 192)]
