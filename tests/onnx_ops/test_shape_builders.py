import numpy as np
import pytest

INT64_MAX, INT64_MIN = 2**63 - 1, -(2**63)
RANKS = [{"x": np.ones(shape, np.float32)} for shape in [(2, 3, 4), (), (5,), (1, 0)]]


@pytest.mark.parametrize(
    "bounds", [{}, {"start": 1}, {"end": -1}, {"start": -2, "end": 9}, {"start": -9}, {"start": 2, "end": 1}]
)
def test_shape(check_node, bounds):
    check_node("Shape", (2, 3, 4), **bounds)


def test_shape_and_size_of_an_unknown_rank(check):
    check(
        "(float[] x) => (int64[] y, int64[] z, int64 n) { y = Shape(x) z = Shape<start=-1>(x) n = Size(x) }",
        RANKS,
    )


@pytest.mark.parametrize(
    ("shape", "axes"), [((1, 3, 1), None), ((1, 3, 1), [-1]), ((1, 1), [0, -1]), ((), None)]
)
def test_squeeze(check_node, shape, axes):
    check_node("Squeeze", shape, *([axes] if axes else []))
    check_node("Squeeze", shape, axes=axes, opset=12)


@pytest.mark.parametrize(
    ("shape", "axes"), [((), [0]), ((), [0, -1]), ((2, 3), [3, -4]), ((2, 3), [0, 1, 3, 5])]
)
def test_unsqueeze(check_node, shape, axes):
    check_node("Unsqueeze", shape, axes)
    check_node("Unsqueeze", shape, axes=axes, opset=12)


@pytest.mark.parametrize(
    ("shape", "target", "allowzero"),
    [
        ((2, 3, 4), [0, -1], 0),
        ((2, 3, 4), [4, 0, 1, -1], 0),
        ((2, 3, 4), np.int64([-1, 6]), 0),
        ((3, 0), [0, 5], 1),
        ((0, 6), [-1, 2, 3], 0),
        ((1, 1), np.int64([]), 0),
        ((), [1, -1], 0),
    ],
)
def test_reshape(check_node, shape, target, allowzero):
    check_node("Reshape", shape, target, allowzero=allowzero)


def test_reshape_to_a_target_computed_from_a_dynamic_shape(check):
    graph = """(float[n, m, 4] x) => (float[] y) <int64[2] tail = {2, -1}> {
        lead = Shape<end = 2>(x)
        rows = ReduceProd(lead)
        target = Concat<axis = 0>(rows, tail)
        flat = Reshape(x, target)
        y = Softmax(flat)
    }"""
    check(graph, [{"x": np.random.default_rng(n).random((n, 3, 4), np.float32)} for n in (1, 5, 1)])


def test_reshape_of_an_unknown_rank_which_may_be_a_scalar(check):
    check("(float[] x) => (float[] y) <int64[1] all = {-1}> { flat = Reshape(x, all) y = Exp(flat) }", RANKS)


@pytest.mark.parametrize("axis", [0, 2, 3, -1])
def test_flatten(check_node, axis):
    check_node("Flatten", (2, 3, 4), axis=axis)


@pytest.mark.parametrize(
    ("shape", "perm"), [((2, 3, 4), None), ((2, 3, 2, 3, 2, 3, 2), [6, 1, 4, 0, 3, 5, 2])]
)
def test_transpose(check_node, shape, perm):
    check_node("Transpose", shape, perm=perm)


def test_concat_skips_empty_inputs(check_node):
    check_node("Concat", (2, 0), (2, 3), (2, 0), (2, 1), axis=-1)


@pytest.mark.parametrize(
    "arguments",
    [
        ([1], [INT64_MAX]),
        ([INT64_MIN], [-1], [-1]),
        ([-1, 1], [INT64_MIN, 99], [1, 0], [-2, 3]),
        ([INT64_MAX], [0], [0], [INT64_MIN + 9]),
        ([3], [2]),
        (np.int32([1]), np.int32([4]), np.int32([1])),
    ],
)
def test_slice_clamps_its_bounds(check_node, arguments):
    check_node("Slice", (5, 7), *arguments)


def test_slice_has_attributes_before_opset_10(check_node):
    check_node("Slice", (5, 7), starts=[1], ends=[INT64_MAX], axes=[1], opset=9)


def test_only_convolution_is_limited_to_16384_rows(check_node):
    check_node("Slice", (30522, 2), [20000], [INT64_MAX])
    check_node("Gather", (30522, 2), np.int64([[0, 30521, 16385]]))


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        ([[2, 0, 4]], {}),
        ([], {"num_outputs": 3}),
        ([], {"opset": 13}),
        ([], {"split": [1, 2, 3], "opset": 11}),
    ],
)
def test_split(check_node, inputs, attributes):
    check_node("Split", (2, 6), *inputs, axis=-1, outputs=3, **attributes)


def test_split_makes_the_last_part_smaller(check_node):
    check_node("Split", (7,), outputs=3, num_outputs=3)


@pytest.mark.parametrize(("op", "argument"), [("Tile", [2, 3]), ("Tile", [0, 1]), ("Expand", [2, 1, 4])])
@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.bool_])
def test_repeating(check_node, op, argument, dtype):
    check_node(op, np.array([[0], [1], [2]], dtype), argument)


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_depth_to_space(check_node, mode):
    check_node("DepthToSpace", (2, 8, 3, 2), blocksize=2, mode=mode)


def test_space_to_depth(check_node):
    check_node("SpaceToDepth", (2, 2, 6, 3), blocksize=3)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
@pytest.mark.parametrize("pads", [[1, 2, 0, 2, 0, 3], [0, -1, 2, 0, 1, -1]])
def test_pad(check_node, mode, pads):
    check_node("Pad", (3, 4, 5), pads, mode=mode)


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_pad_reaches_further_than_the_size(check, mode):
    graph = f'(float[2,3] x, int64[4] pads) => (float[] y) {{ y = Pad<mode = "{mode}">(x, pads) }}'
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    check(graph, {"x": x, "pads": [0, 7, 3, 4]}, expected=[np.pad(x, [(0, 3), (7, 4)], mode)])


@pytest.mark.parametrize("filling", [np.float32(-np.inf), np.int32(16777217), np.uint8(200), np.bool_(True)])
@pytest.mark.parametrize("constants", [(), (2,)])
def test_pad_fills_the_axes_that_it_is_given(check_node, filling, constants):
    check_node("Pad", np.eye(3, dtype=filling.dtype), [1, 2], filling, [-1], constants=constants)


def test_pad_has_attributes_before_opset_11(check_node):
    check_node("Pad", (2, 3), pads=[1, 0, 0, 2], value=1.5, opset=10)


def test_center_crop_pad(check_node):
    check_node("CenterCropPad", (7, 2, 4), [7, 4], axes=[-1, 0])


@pytest.mark.parametrize("bounds", [np.int64([10, -3, -4]), np.int32([3, 3, 1]), np.float32([0.5, 2, 0.3])])
def test_range(check_node, bounds):
    check_node("Range", *bounds)


def test_constant_of_shape(check):
    check("(int64[2] s) => (int32[] y) { y = ConstantOfShape<value = int32[1] {7}>(s) }", {"s": [2, 3]})
    check("(int64[2] s) => (float[] y) { y = ConstantOfShape(s) }", [{"s": [2, 3]}, {"s": [0, 1]}])


def test_eye_like(check_node):
    check_node("EyeLike", (3, 4), k=-1, dtype=6)


@pytest.mark.parametrize("upper", [0, 1])
@pytest.mark.parametrize("k", [None, np.int64(-1), np.int64(9)])
def test_trilu(check_node, upper, k):
    check_node("Trilu", (2, 3, 4), k, upper=upper)


@pytest.mark.parametrize("axis", [0, -1])
def test_one_hot_leaves_an_index_out_of_range_off(check_node, axis):
    check_node("OneHot", np.int64([[0, -1], [3, -4]]), [3], np.float32([-1, 2]), axis=axis)
