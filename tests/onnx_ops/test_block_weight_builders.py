"""MatMulNBits, the operators that fuse it, and GatherBlockQuantized."""

import numpy as np
import pytest
from ml_dtypes import int4, uint4

from harness import make_model, reference_outputs
from harness.programs import kernels_of
from harness.quantized import integers, normal, scales
from harness.releases import needs_1_32

NBITS = "com.microsoft.MatMulNBits"
GATHER = "com.microsoft.GatherBlockQuantized"


def block_weight(depth, columns, bits, block_size, zeros):
    blocks = -(-depth // block_size)
    points = {
        None: None,
        "packed": integers(np.uint8, columns, -(-blocks * bits // 8)),
        "float": scales(columns, blocks, around=2 ** (bits - 1)),
    }
    return integers(np.uint8, columns, blocks, block_size * bits // 8), scales(columns, blocks), points[zeros]


@pytest.mark.parametrize("depth", [64, 40])
@pytest.mark.parametrize(
    ("bits", "zeros"),
    [(4, None), (4, "packed"), (4, "float"), (8, None), (8, "packed"), (2, None), (2, "packed")],
)
def test_matmul_nbits(check_node, bits, zeros, depth):
    inputs = (2, 3, depth), *block_weight(depth, 5, bits, 16, zeros), None, (5,)
    attributes = {"K": depth, "N": 5, "bits": bits, "block_size": 16}
    check_node(NBITS, *inputs, constants=(1, 2, 3, 5), tolerance=1e-4, **attributes)


def test_matmul_nbits_with_a_computed_weight(check_node):
    inputs = (3, 32), *block_weight(32, 5, 4, 16, "packed")
    check_node(NBITS, *inputs, K=32, N=5, block_size=16)


@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize(("dtype", "bits"), [(int4, 4), (uint4, 4), (np.uint8, 4), (np.uint8, 8)])
def test_gather_block_quantized(check_node, dtype, bits, with_zeros):
    packing = 8 // bits if dtype == np.uint8 else 1
    zeros = integers(dtype, 6, 2 // packing) if with_zeros else None
    inputs = integers(dtype, 6, 32 // packing), np.array([[5, 0], [-1, 2]]), scales(6, 2), zeros
    check_node(GATHER, *inputs, constants=(0, 2, 3), block_size=16, bits=bits)


@pytest.mark.parametrize("shape", [(600,), (0, 600), (2, 1, 7, 600)])
@pytest.mark.parametrize(("bits", "block_size"), [(2, 64), (4, 256), (8, 128)])
def test_matmul_nbits_in_large_blocks(check_node, shape, bits, block_size):
    data, scale, zeros = block_weight(600, 9, bits, block_size, "packed")
    inputs = shape, data, scale.ravel() / 2**bits, zeros.ravel()
    attributes = {"K": 600, "N": 9, "bits": bits, "block_size": block_size}
    check_node(NBITS, *inputs, constants=(1, 2, 3), tolerance=1e-4, **attributes)


@pytest.mark.parametrize("zeros", [None, "packed", "float"])
def test_matmul_nbits_in_fp16(check_node, zeros):
    data, scale, points = block_weight(96, 20, 4, 32, zeros)
    points = points.astype(np.float16) if zeros == "float" else points
    inputs = normal(3, 96).astype(np.float16), data, scale.astype(np.float16), points
    check_node(NBITS, *inputs, constants=(1, 2, 3), tolerance=1e-2, K=96, N=20, block_size=32)


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize("zeros", [None, "float"])
@pytest.mark.parametrize("groups", ["sorted", "shuffled", "uneven"])
@pytest.mark.parametrize("depth", [64, 40])
def test_matmul_nbits_with_g_idx(check_node, depth, groups, zeros, constant):
    g_idx = np.arange(depth, dtype=np.int32) // 16
    if groups != "sorted":
        np.random.default_rng(0).shuffle(g_idx)
    if groups == "uneven":
        g_idx[:20] = 1
    inputs = (3, depth), *block_weight(depth, 21, 4, 16, zeros), g_idx
    constants = (1, 2, 3, 4) if constant else (1, 2, 3)
    check_node(NBITS, *inputs, constants=constants, tolerance=1e-4, K=depth, N=21, block_size=16)


@pytest.mark.parametrize("crowded", [0, 20])
def test_g_idx_with_packed_zero_points(check, crowded):
    """With g_idx ONNX Runtime 1.32 ignores packed zero points, so it gets them as floats."""
    data, scale, packed = block_weight(64, 21, 4, 16, "packed")
    floats = np.stack([packed & 15, packed >> 4], axis=-1).reshape(21, 4).astype(np.float32)
    g_idx, feeds = np.arange(64, dtype=np.int32) % 4, {"x": normal(3, 64)}
    g_idx[:crowded] = 1
    text = f"(float[3, 64] x) => (y) {{ y = {NBITS}<K = 64, N = 21, block_size = 16>(x, w, s, z, g) }}"
    model, reference = (
        make_model(text, initializers={"w": data, "s": scale, "z": z, "g": g_idx}) for z in (packed, floats)
    )
    check(model, feeds, expected=reference_outputs(reference, [feeds])[0], atol=1e-4)


def reordered(g_idx):
    data, scale, _ = block_weight(64, 21, 4, 16, None)
    text = f"(float[3, 64] x) => (y) {{ y = {NBITS}<K = 64, N = 21, block_size = 16>(x, w, s, , g) }}"
    return make_model(text, initializers={"w": data, "s": scale, "g": np.int32(g_idx)})


def test_g_idx_reorders_the_input_and_leaves_the_weight_compressed():
    assert kernels_of(reordered(np.arange(64) % 4)) == ["gather", "matmul_blockwise"]


def test_g_idx_must_name_a_block():
    with pytest.raises(Exception, match="g_idx names the block 4, but there are 4"):
        kernels_of(reordered(np.arange(64) % 5))


@pytest.mark.parametrize(
    ("bits", "zeros"), [(4, None), (4, "packed"), (4, "float"), (8, "packed"), (2, None)]
)
@needs_1_32
def test_level_4_is_as_exact_as_in_onnx_runtime(check, bits, zeros):
    constants = dict(zip("wsz", block_weight(256, 64, bits, 32, zeros), strict=True))
    constants = {name: value for name, value in constants.items() if value is not None}
    feeds = {"x": normal(20, 256)}

    def model(level):
        attributes = f"K = 256, N = 64, bits = {bits}, block_size = 32, accuracy_level = {level}"
        body = f"y = {NBITS}<{attributes}>(x, {', '.join(constants)})"
        return make_model(f"(float[20, 256] x) => (y) {{ {body} }}", initializers=constants)

    (exact,), (theirs,) = (reference_outputs(model(level), [feeds])[0] for level in (0, 4))
    size = abs(exact).max()
    (ours,) = check(model(4), feeds, expected=[exact], atol=0.02 * size, backends=["CPU"])
    assert np.std(ours - exact) <= 1.01 * np.std(theirs - exact) + 1e-6 * size


def projections(**sizes):
    """For each name and (K, N), the initializers NAME_w, NAME_s and NAME_b."""
    constants = {}
    for seed, (name, (depth, columns)) in enumerate(sizes.items()):
        blocks = -(-depth // 32)
        constants[f"{name}_w"] = integers(np.uint8, columns, blocks, 16, seed=seed)
        constants[f"{name}_s"] = scales(columns, blocks, seed=seed)
        constants[f"{name}_b"] = normal(columns, seed=seed)
    return constants


def project(x, name, depth, columns, bias=True):
    inputs = f"{x}, {name}_w, {name}_s" + f", , , {name}_b" * bias
    return f"{NBITS}<K = {depth}, N = {columns}, block_size = 32>({inputs})"


def check_fused(check, outputs, fused, separate, constants):
    """ONNX Runtime has no CPU kernel for these operators, so it runs the nodes that their schemas give."""
    feeds = {"x": normal(2, 3, 64), "skip": normal(2, 3, 64, seed=1)}
    fused, separate = (
        make_model(
            f"(float[2, 3, 64] x, float[2, 3, 64] skip) => ({outputs}) {{ {body} }}", initializers=constants
        )
        for body in (fused, separate)
    )
    check(fused, feeds, expected=reference_outputs(separate, [feeds])[0], atol=1e-4)


SKIP_NORM = "n, , , sum = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 0.5>(x, skip, gamma)"


@needs_1_32
def test_matmul_nbits_qkv(check):
    constants = projections(q=(64, 24), k=(64, 8), v=(64, 8)) | {"gamma": normal(64)}
    fused = f"""q, k, v, sum = {NBITS}Qkv<K = 64, Nq = 24, Nkv = 8, block_size = 32, epsilon = 0.5>(
        x, skip, gamma, q_w, q_s, q_b, k_w, k_s, , v_w, v_s, v_b)"""
    separate = f"""{SKIP_NORM} q = {project("n", "q", 64, 24)}
        k = {project("n", "k", 64, 8, bias=False)} v = {project("n", "v", 64, 8)}"""
    check_fused(check, "q, k, v, sum", fused, separate, constants)


@pytest.mark.parametrize("normalised", [True, False])
@needs_1_32
def test_matmul_nbits_mlp(check, normalised):
    constants = projections(g=(64, 24), u=(64, 24)) | {"gamma": normal(64)}
    outputs, first, x = ("y, sum", "x, skip, gamma", "n") if normalised else ("y", "x, , ", "x")
    attributes = 'K = 64, N = 24, block_size = 32, epsilon = 0.5, activation = "silu"'
    fused = f"{outputs} = {NBITS}Mlp<{attributes}>({first}, g_w, g_s, g_b, u_w, u_s, u_b)"
    separate = f"""{SKIP_NORM} g = {project(x, "g", 64, 24)} u = {project(x, "u", 64, 24)}
        open = Sigmoid(g) active = Mul(g, open) y = Mul(active, u)"""
    check_fused(check, outputs, fused, separate, constants)


@pytest.mark.parametrize("empty", [None, "a", "b"])
@needs_1_32
def test_matmul_nbits_qlora(check, empty):
    constants = projections(w=(64, 24), a=(64, 5), b=(5, 24))
    if empty:
        constants[f"{empty}_w"] = np.zeros({"a": (0, 2, 16), "b": (24, 0, 16)}[empty], np.uint8)
    fused = f"y = {NBITS}QLoRA<K = 64, N = 24, lora_bits = 4>(x, w_w, w_s, a_w, a_s, b_w, b_s)"
    separate = f"""base = {project("x", "w", 64, 24, bias=False)}
        down = {project("x", "a", 64, 5, bias=False)} up = {project("down", "b", 5, 24, bias=False)}
        y = Add(base, up)"""
    check_fused(check, "y", fused, separate, constants)


@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize("gather_axis", [0, 1, -1])
@pytest.mark.parametrize("quantize_axis", [0, 1, 2])
@needs_1_32
def test_gather_block_quantized_on_any_axes(check, quantize_axis, gather_axis, with_zeros):
    shape = [20, 32, 18]
    blocks = [2 if axis == quantize_axis else size for axis, size in enumerate(shape)]
    constants = {"w": integers(int4, *shape), "s": scales(*blocks)}
    constants |= {"z": integers(int4, *blocks)} if with_zeros else {}
    attributes = f"block_size = 16, gather_axis = {gather_axis}, quantize_axis = {quantize_axis}"
    model = f"(int32[2, 2] i) => (y) {{ y = {GATHER}<{attributes}>(w, i, s{', z' * with_zeros}) }}"
    check(model, {"i": np.int32([[17, -1], [-18, 40]])}, initializers=constants)
    assert "gather_blockwise" in kernels_of(model, initializers=constants)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("width", [48, 40])
@pytest.mark.parametrize("bits", [2, 4, 8])
@needs_1_32
def test_gather_block_quantized_from_packed_bytes(check_node, bits, width, dtype):
    data, zeros = integers(np.uint8, 30, width * bits // 8), integers(np.uint8, 30, -(-3 * bits // 8))
    inputs = data, np.array([29, -30, 4, -31]), scales(30, 3).astype(dtype), zeros
    check_node(GATHER, *inputs, constants=(0, 2, 3), block_size=16, bits=bits)
