"""What generated graphs have found."""

import ctypes

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest
from onnx import numpy_helper

from harness import assert_placed, make_model, open_session, open_whole, session_options
from harness.releases import released_before, takes_control_flow


def test_ties_in_a_quantised_convolution_fall_as_in_onnx_runtime(check):
    graph = """(uint8[1,17,11,6] x) => (uint8[] y) <float s = {0.125}, uint8 z = {127}, int8 wz = {2}> {
        y = QLinearConv<pads = [1, 1, 1, 1]>(x, s, z, w, s, wz, s, z)
    }"""
    random = np.random.default_rng(0)
    x = random.integers(110, 144, (1, 17, 11, 6), np.uint8)
    weight = random.integers(-9, 10, (2, 17, 3, 3), np.int8)
    check(graph, {"x": x}, initializers={"w": weight})


@pytest.mark.parametrize("kernel", [1, 3])
def test_a_flat_kernel_reaches_every_slice_of_a_volume(check, kernel):
    weight = np.random.default_rng(0).standard_normal((3, 1, 1, kernel, kernel), np.float32)
    check("(float[2,3,4,5,6] x) => (float[] y) { y = Conv<group = 3>(x, w) }", initializers={"w": weight})


def test_the_optimiser_may_swap_the_scales_of_an_integer_product(check):
    graph = """(uint8[2,3,8] x, float one) => (float[2,3,4] y) <float[4] each = {0.5, 1, 2, 4}> {
        y = com.microsoft.MatMulIntegerToFloat(x, w, each, one) }"""
    check(graph, initializers={"w": np.random.default_rng(0).integers(-9, 10, (8, 4), np.int8)})


@pytest.mark.parametrize("bias", ["", ", b"])
def test_output_padding_may_be_all_that_a_transposed_convolution_leaves(check, bias):
    check(f"""(float[2,2,1,5] x, float[2,3,1,1] w, float[3] b) => (float[2,3,1,8] y) {{
        y = ConvTranspose<output_padding = [1,0], pads = [1,0,0,1], strides = [2,2]>(x, w{bias}) }}""")


def test_every_block_of_a_col2im_may_lie_in_the_padding(check):
    check("""(float[2,3,1] x) => (float[2,3,1,1] y) <int64[2] image = {1,1}, int64[2] block = {1,1}> {
        y = Col2Im<pads = [1,0,0,0], strides = [2,1]>(x, image, block) }""")


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
@pytest.mark.parametrize("scale", ["initializers", "feeds"])
def test_nan_is_quantised_to_the_least_integer(check, dtype, scale):
    given = {"initializers": {}, "feeds": {"x": np.float32([np.nan, np.inf, -np.inf, 1])}}
    given[scale]["s"] = np.array(0.5, np.float32)
    check(f"(float[4] x, float s) => (y) <{dtype} z = {{3}}> {{ y = QuantizeLinear(x, s, z) }}", **given)


@pytest.mark.parametrize("x", [[1, np.nan, -2], [1, np.inf, -2], [1, -np.inf, 2], [np.nan] * 3])
def test_dynamic_quantisation_of_what_is_not_finite(check, x):
    check(
        "(float[3] x) => (y, scale, zero) { y, scale, zero = DynamicQuantizeLinear(x) }", {"x": np.float32(x)}
    )


def test_a_computed_four_bit_weight_may_have_constant_zero_points(check):
    graph = """(float[2,16] x, uint8[1,1,8] w) => (y) <float[1] s = {0.5}, uint8[1] z = {5}> {
        y = com.microsoft.MatMulNBits<K = 16, N = 1, bits = 4, block_size = 16>(x, w, s, z) }"""
    check(graph)


def test_an_integer_convolution_over_no_channels_is_zero(check):
    graph = "(uint8[1,0,2,2] x, uint8[2,0,1,1] w) => (y) { y = ConvInteger(x, w) }"
    check(graph, expected=[np.zeros((1, 2, 2, 2), np.int32)])  # ONNX Runtime leaves it unwritten


def test_a_compressed_weight_folds_where_core_ml_could_not_compute_with_it(check):
    graph = """(float[2] x) => (y) <int8[2] w = {3, -4}, float s = {0.5}> {
        real = DequantizeLinear(w, s)  wide = Cast<to = 11>(real)  square = Mul(wide, wide)
        weight = Cast<to = 1>(square)  y = Mul(x, weight) }"""
    check(graph)


@pytest.mark.parametrize("guarded", [False, True])
def test_a_nan_in_one_row_of_an_otherwise_even_mask_spoils_that_query_alone(check, guarded):
    guard = "bad = IsNaN(p)  kept = Where(bad, zero, p)" if guarded else "kept = Identity(p)"
    graph = f"""(float[2,9,8] q, float[2,8,3] k, float[2,3,8] v, float[2,9,3] mask) => (y)
        <float zero = {{0}}> {{
        s = MatMul(q, k)  t = Add(s, mask)  p = Softmax(t)  {guard}  y = MatMul(kept, v) }}"""
    mask = np.zeros((2, 9, 3), np.float32)
    mask[0, 0, 1] = mask[1, 4, 2] = np.nan
    check(graph, {"mask": mask})


@takes_control_flow
def test_a_shape_may_come_from_a_scan_that_reads_only_a_shape(check):
    graph = """(float[n, 2] x) => (y) <int64[4, 1] rest = {-1, -1, -1, -1}, int64 one = {1}> {
        shapes = Scan<num_scan_inputs = 1, body = body (int64[1] row) => (int64[2] shape) {
            last = Shape<start = 1>(x)  shape = Concat<axis = 0>(last, row) }>(rest)
        chosen = Gather(shapes, one)  turned = Reshape(x, chosen)  y = Sin(turned) }"""
    check(graph, {"x": np.float32([[1, 2], [3, 4], [5, 6]])})


@pytest.mark.parametrize("outputs", ["y", "y, indices"])
@pytest.mark.parametrize(("element", "order"), [("float", 0), ("float", 1), ("float16", 0), ("int8", 0)])
def test_a_dilated_window_that_holds_only_padding(check, outputs, element, order):
    graph = f"""({element}[1,2,2,3] x) => ({outputs}) {{ {outputs} = MaxPool<dilations = [3, 1],
        kernel_shape = [2, 2], pads = [1, 0, 1, 0], storage_order = {order}>(x) }}"""
    check(graph)


def test_the_mean_loss_of_no_samples_is_zero(check):
    check("(float[0,2] x, int64[0] t) => (y) { y = NegativeLogLikelihoodLoss(x, t) }")


@pytest.mark.parametrize("op", ["AveragePool<count_include_pad = 1,", "AveragePool<", "MaxPool<", "LpPool<"])
@pytest.mark.parametrize("size", [20, 31])
def test_a_last_window_that_negative_same_padding_reaches(check, op, size):
    window = 'auto_pad = "SAME_UPPER", ceil_mode = 1, dilations = [2], kernel_shape = [2], strides = [4]'
    check(f"(float[] x) => (y) {{ y = {op} {window}>(x) }}", {"x": np.sin(np.float32([[range(size)]]))})


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
def test_a_nan_wins_only_in_the_first_place_when_the_last_index_is_wanted(check, op):
    nan = np.nan
    x = np.float32([[nan, 1, 3, 2], [1, nan, 3, 3], [1, 3, 1, nan], [nan] * 4, [-np.inf, nan, nan, nan]])
    check(f"(float[5, 4] x) => (y) {{ y = {op}<axis = 1, select_last_index = 1>(x) }}", {"x": x})


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
def test_a_sample_outside_the_image_is_zero_whatever_its_rim_holds(check, mode):
    x = np.pad(np.ones((1, 2, 6, 6), np.float32), [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=np.inf)
    grid = np.float32([[[[0.05, 0.05], [-2, 0.05], [0.05, 3], [2, -2]]]])
    graph = f'(float[1,2,8,8] x, float[1,1,4,2] grid) => (y) {{ y = GridSample<mode = "{mode}">(x, grid) }}'
    (y,) = check(graph, {"x": x, "grid": grid})
    assert not y[..., 1:].any()


def test_ceil_mode_puts_no_window_on_an_empty_axis(check):
    check(
        "(float[] x) => (y) { y = AveragePool<kernel_shape = [1], strides = [3], ceil_mode = 1>(x) }",
        {"x": np.ones((0, 2, 0), np.float32)},
    )


def test_the_symmetric_mapping_rounds_as_onnx_runtimes(check):
    graph = """(uint8[1,1,4,10] x) => (y) <int64[4] sizes = {1, 1, 6, 7}> { y = Resize<antialias = 1,
        mode = "linear", coordinate_transformation_mode = "half_pixel_symmetric">(x, , , sizes) }"""
    random = np.random.default_rng(0)
    check(graph, [{"x": random.integers(0, 256, (1, 1, 4, 10), np.uint8)} for _ in range(20)])


@pytest.mark.parametrize("spoilt", ["q", "k"])
def test_a_nan_does_not_vanish_from_a_decoding_step(check, spoilt):
    graph = """(float[1,1,16] q, float[1,1,16] k, float[1,1,16] v, float[1,2,3,8] past) => (y)
        <int32[1] last = {3}, int32 total = {4}> {
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2>(
            q, k, v, past, past, last, total) }"""
    (y,) = check(graph, {spoilt: [[[np.nan] + [1] * 15]]})
    assert np.isnan(y).sum() == 8


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_a_sample_far_beyond_the_border_is_the_border(check, mode):
    graph = f"""(float[1,1,1,4] x, float[1,1,2,2] grid) => (y) {{
        y = GridSample<mode = "{mode}", padding_mode = "border">(x, grid) }}"""
    feeds = {"x": [[[[1, 2, 3, 4]]]], "grid": [[[[3e8, 0], [-1e12, 0]]]]}
    check(graph, feeds, expected=[np.float32([[[[4, 1]]]])])  # ONNX Runtime's weights round to 0


@pytest.mark.skipif(released_before(1, 32), reason="older releases convert such a coordinate to any integer")
@pytest.mark.parametrize("edge", ["zeros", "border", "reflection"])
def test_a_coordinate_that_is_not_finite_samples_the_start(check, edge):
    graph = f"""(float[1,1,4,4] x, float[1,1,3,2] grid) => (y) {{
        y = GridSample<padding_mode = "{edge}">(x, grid) }}"""
    check(graph, {"grid": [[[[np.inf, 0.1], [np.nan, 0.1], [0.1, -np.inf]]]]})


@pytest.mark.parametrize("reduction", ["max", "min"])
def test_a_nan_wins_a_scattered_extreme(check, reduction):
    graph = f"""(float[3] x, float[3] new) => (y) <int64[3] at = {{0, 1, 2}}> {{
        y = ScatterElements<reduction = "{reduction}">(x, at, new) }}"""
    feeds = {"x": [np.nan, 1, 2], "new": [1, np.nan, 2]}
    check(graph, feeds, expected=[np.float32([np.nan, np.nan, 2])])  # ONNX Runtime keeps only the update's


def test_a_nan_in_one_tap_of_col2im_stays_in_its_place(backend):
    model = make_model("""(float[1, 2, 3] x) => (y) <int64[1] image = {6}, int64[1] block = {2}> {
        y = Col2Im<strides = [2]>(x, image, block) }""")
    session = open_session(model, Backend=backend, CompileMode="Blocking")
    assert_placed(session)
    x = np.float32([[[1, 3, 5], [2, 4, 6]]])
    session.run(None, {"x": x})  # a program's first run is compared with the CPU back end anyway
    x[0, 0, 1] = np.nan
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], [[[1, 2, np.nan, 4, 5, 6]]])


def test_asinh_of_large_halves_does_not_overflow_on_the_way(check):
    check("(float16[4] x) => (y) { y = Asinh(x) }", {"x": [0, 1e-4, 300, -6e4]})


@pytest.mark.parametrize(("activation", "columns"), [('"relu"', 6), ('"swiglu", swiglu_fusion = 1', 12)])
def test_experts_in_the_shapes_of_older_models(check, activation, columns):
    check(
        f"""(float[3,4] x, float[3,2] scores, float[2,4,{columns}] up, float[2,6,4] down) => (y) {{
        y = com.microsoft.MoE<k = 1, activation_type = {activation}>(x, scores, up, , down) }}""",
        atol=1e-4,
    )


def test_empty_parts_cannot_fill_a_concatenation():
    model = make_model("(float[] a, float[] b) => (y) { y = Concat<axis = 1>(a, b) }")
    with pytest.raises(Exception, match=r"all empty, and cannot fill \[1, 7\]"):
        open_whole(model).run(None, {"a": np.ones((1, 0), np.float32), "b": np.ones((0, 7), np.float32)})


@pytest.mark.skipif(released_before(1, 32), reason="older releases give NaN")
@pytest.mark.parametrize("count", [1, 2, 40])
def test_a_query_whose_bias_hides_every_key_gives_zeros(check, count):
    total = count + 3
    graph = f"""(float[1,{count},8] x, float[1,1,3,8] past, float[1,1,{count},{total}] bias) => (y)
        <int32[1] last = {{{total - 1}}}, int32 total = {{{total}}}> {{
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(
            x, x, x, past, past, last, total, , , , bias) }}"""
    bias = np.zeros((1, 1, count, total), np.float32)
    bias[..., 0, :] = -np.inf
    (y,) = check(graph, {"bias": bias})
    assert not y[0, 0].any()


@pytest.mark.parametrize(("op", "weight"), [("Conv", "2,0,1"), ("ConvTranspose", "0,2,1")])
def test_a_convolution_over_no_channels_is_its_bias(check, op, weight):
    graph = f"(float[1,0,3] x, float[{weight}] w, float[2] bias) => (y) {{ y = {op}(x, w, bias) }}"
    check(graph, {"bias": [1, 2]}, expected=[np.float32([[[1, 1, 1], [2, 2, 2]]])])


@pytest.mark.parametrize("dtype", [np.float64, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4])
def test_a_constant_output_may_have_a_type_that_core_ml_lacks(backend, dtype):
    weight = np.arange(6).reshape(2, 3).astype(dtype)
    model = make_model(
        "(float[2,2] x) => (y, t) { y = MatMul(x, x)  t = Transpose(w) }", initializers={"w": weight}
    )
    session = open_session(model, session_options(optimize=False), Backend=backend, CompileMode="Blocking")
    assert_placed(session)
    x = ort.OrtValue.ortvalue_from_numpy(np.ones((2, 2), np.float32))
    expected = numpy_helper.from_array(weight.T).raw_data
    for _ in range(2):
        y, turned = session.run_with_ort_values(None, {"x": x})
        assert (y.numpy() == 2).all() and ctypes.string_at(turned.data_ptr(), len(expected)) == expected
