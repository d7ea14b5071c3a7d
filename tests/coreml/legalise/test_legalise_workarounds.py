"""Ops that Core ML takes only in certain ways, and compressed weights."""

import numpy as np
import pytest

LIMIT = 16384


def weights(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def test_matmul_and_add_become_linear(legalise):
    result = legalise(
        "(float[2,5,4] x) => (float[2,5,3] y) { m = MatMul(x, w) y = Add(b, m) }",
        initializers={"w": weights(4, 3), "b": weights(3)},
    )
    assert result.kinds == ["linear"]


def test_a_product_that_is_used_twice_keeps_its_addition(legalise):
    result = legalise(
        "(float[2,5,4] x) => (float[2,5,3] m, float[2,5,3] y) { m = MatMul(x, w) y = Add(m, b) }",
        initializers={"w": weights(4, 3), "b": weights(3)},
    )
    assert result.kinds == ["linear", "add"]


def test_integers_keep_matmul(legalise):
    weight = np.arange(12, dtype=np.int32).reshape(4, 3)
    result = legalise("(int32[5,4] x) => (int32[5,3] y) { y = MatMul(x, w) }", initializers={"w": weight})
    assert result.kinds == ["matmul"]


@pytest.mark.parametrize("constant", ["g", "b"])
def test_layer_norm_with_a_computed_parameter(legalise, constant):
    computed = {"g": "b", "b": "g"}[constant]
    legalise(
        f"(float[3,4] x, float[4] {computed}) => (float[3,4] y) {{ y = LayerNormalization(x, g, b) }}",
        initializers={constant: weights(4)},
    )


@pytest.mark.parametrize(("op", "weight"), [("Conv", "3,2,2,3"), ("ConvTranspose", "2,3,2,3")])
def test_computed_weights_carry_their_dilation(legalise, op, weight):
    result = legalise(
        f"""(float[1,2,8,9] x, float[{weight}] w, float[3] b) => (float[] y) {{
            y = {op}<dilations=[3,2], pads=[1,0,2,1]>(x, w, b) }}"""
    )
    (conv,) = result.ops("conv") + result.ops("conv_transpose")
    assert conv.inputs["weight"][0].shape[2:] == (4, 5)


def test_conv_transpose_runs_unpadded(legalise):
    result = legalise(
        "(float[1,2,5] x) => (float[] y) { y = ConvTranspose<strides=[2], pads=[2,1]>(x, w) }",
        initializers={"w": weights(2, 3, 4)},
    )
    assert result.kinds == ["conv_transpose", "slice_by_index"]
    assert not result.param(result.ops("conv_transpose")[0], "pad").any()


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(
    ("size", "kernel", "attributes"),
    [
        (LIMIT + 1, 3, "pads=[1,1]"),
        (40001, 7, "strides=[3], dilations=[2], pads=[5,2]"),
        (2 * LIMIT, 2, "strides=[5]"),
        (20000, 1, "pads=[3,4]"),
    ],
)
def test_a_long_axis_is_convolved_in_slices(legalise, op, size, kernel, attributes):
    result = legalise(
        f"(float[1,2,{size}] x) => (float[] y) {{ y = {op}<{attributes}>(x, w, b) }}",
        initializers={"w": weights(2, 2, kernel), "b": weights(2)},
    )
    assert 2 <= len(result.ops("conv") + result.ops("conv_transpose")) <= 3


def test_an_axis_at_the_limit_stays_whole(legalise):
    result = legalise(
        f"(float[1,1,{LIMIT}] x) => (float[] y) {{ y = Conv(x, w) }}", initializers={"w": weights(1, 1, 3)}
    )
    assert result.kinds == ["conv"]


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(
    ("batch", "inputs", "outputs", "groups"),
    [(17000, 1, 2, 1), (1, 17000, 2, 1), (1, 2, 17000, 1), (1, 17000, 34000, 17000)],
)
def test_many_channels_or_items_are_split(legalise, op, batch, inputs, outputs, groups):
    shape = (outputs, inputs // groups, 2) if op == "Conv" else (inputs, outputs // groups, 2)
    legalise(
        f"(float[{batch},{inputs},3] x) => (float[] y) {{ y = {op}<group={groups}>(x, w, b) }}",
        initializers={"w": weights(*shape) / 8, "b": weights(outputs)},
        atol=1e-3,
    )


@pytest.mark.parametrize("dtype", ["float", "int32"])
@pytest.mark.parametrize("mode", ["constant", "reflect", "edge"])
def test_any_axis_of_any_type_is_padded(legalise, dtype, mode):
    legalise(
        f'({dtype}[3,4,3] x) => ({dtype}[] y) {{ y = Pad<mode="{mode}">(x, p) }}',
        initializers={"p": np.array([2, 0, 1, 1, 3, 2])},
    )


@pytest.mark.parametrize(("amount", "kind"), [(3, "pad"), (4, "gather")])
def test_replicating_more_than_the_size_needs_a_gather(legalise, amount, kind):
    result = legalise(
        '(float[2,2,3] x) => (float[] y) { y = Pad<mode="edge">(x, p) }',
        initializers={"p": np.array([0, 0, amount, 0, 0, 1])},
    )
    assert result.kinds == [kind]


def test_a_value_of_select_gains_only_the_axes_of_the_condition(legalise):
    result = legalise(
        "(bool[5,1,3] c, float[4,3] x) => (float[5,4,3] y) { y = Where(c, x, low) }",
        initializers={"low": np.float32(-1)},
    )
    assert result.ops("select")[0].inputs["b"][0].shape == (5, 1, 1)


def test_ties_are_not_left_to_the_device(legalise):
    x = np.array([-2.5, -1.5, -0.5, 0.49999997, 0.5, 1.5, 2.5, 8388609, np.inf], np.float32)
    assert legalise("(float[9] x) => (float[9] y) { y = Round(x) }", {"x": x}, rtol=0, atol=0).ops("select")


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("int32", np.int32)])
def test_powers_of_two_stay_exact(legalise, name, dtype):
    result = legalise(
        f"({name}[4] x) => ({name}[4] y) {{ y = Pow(two, x) }}",
        {"x": np.array([0, 3, 10, 29], dtype)},
        initializers={"two": np.array(2, dtype)},
        rtol=0,
        atol=0,
    )
    assert result.param(result.ops("pow")[0], "x") != 2


def test_gather_of_rank_five_gets_a_vector_index(legalise):
    result = legalise(
        "(float[2,3,2,2,2] x, int64 i) => (float[] y) { y = Gather<axis=1>(x, i) }", {"i": np.array(2)}
    )
    assert result.ops("gather")[0].inputs["indices"][0].shape == (1,)


def test_a_scalar_never_reaches_quantize(legalise):
    result = legalise(
        "(float x) => (uint8 y) { y = QuantizeLinear(x, s, z) }",
        initializers={"s": np.array(0.1, np.float32), "z": np.array(100, np.uint8)},
    )
    assert all(op.inputs["input"][0].shape for op in result.ops("quantize"))


@pytest.mark.parametrize("fp16", [False, True])
def test_a_weight_with_channel_scales_stays_8_bit(legalise, fp16):
    result = legalise(
        "(float[2,8] x) => (float[2,4] y) { w = DequantizeLinear<axis=1>(q, s) y = MatMul(x, w) }",
        initializers={"q": (weights(8, 4) * 30).astype(np.int8), "s": np.abs(weights(4)) / 30},
        fp16=fp16,
    )
    assert result.dtypes("constexpr_affine_dequantize") == ["fp16" if fp16 else "fp32"]


def test_a_4_bit_weight_is_as_small_as_the_target_allows(legalise, target):
    packed = np.random.default_rng(0).integers(0, 256, (4, 2, 16), np.uint8)
    result = legalise(
        """(float[2,64] x) => (float[2,4] y) {
            y = com.microsoft.MatMulNBits<K=64, N=4, bits=4, block_size=32>(x, q, s) }""",
        initializers={"q": packed, "s": np.abs(weights(4, 2))},
    )
    if target == "macOS15":
        assert result.ops("constexpr_blockwise_shift_scale")[0].inputs["data"][0].dtype == "uint4"
    else:
        assert result.ops("constexpr_affine_dequantize")[0].inputs["quantized_data"][0].dtype == "uint8"
