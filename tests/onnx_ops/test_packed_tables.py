"""Weights whose bytes hold their own scales, tables of short floats, and the copies between devices."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from harness import assert_close, assert_placed, open_reference, open_session, session_options
from harness.layouts import GGML_FORMATS, fpq4_weight, ggml_table, has_kernel, runs_fpq4
from harness.padding import proving
from harness.programs import kernels_of
from harness.quantized import integers, normal, scales
from harness.releases import needs_1_32
from harness.stored_types import run_on_stored_types

PACKED, BLOCKS = "com.microsoft.GatherPacked", "com.microsoft.GatherBlockQuantized"
has_gather_packed = pytest.mark.skipif(not has_kernel(PACKED), reason="this release lacks GatherPacked")
has_float_tables = pytest.mark.skipif(
    not has_kernel(BLOCKS, "float4e2m1"), reason="this release gathers only from tables of integers"
)
SHORT_FLOATS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn"]


def one_node(op, operands, constants=(), **attributes):
    """The model and its feeds. Operands may have any type, and their shapes are left open."""
    domain, _, name = op.rpartition(".")
    tensors = [numpy_helper.from_array(np.asarray(x), f"x{i}") for i, x in enumerate(operands)]
    fed = [each for i, each in enumerate(tensors) if i not in constants]
    graph = helper.make_graph(
        [helper.make_node(name, [each.name for each in tensors], ["y"], domain=domain, **attributes)],
        name,
        [helper.make_tensor_value_info(each.name, each.data_type, None) for each in fed],
        [helper.make_empty_tensor_value_info("y")],
        [tensors[i] for i in constants],
    )
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
    return model, {each.name: numpy_helper.to_array(each) for each in fed}


def run_on_cpu(model, feeds):
    session = open_session(model, session_options(optimize=False))
    assert_placed(session)
    return run_on_stored_types(session, feeds)[0]


def assert_same_on_cpu(model, feeds):
    expected = run_on_stored_types(open_reference(model, session_options(optimize=False)), feeds)[0]
    actual = run_on_cpu(model, feeds)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(actual.astype(np.float32), expected.astype(np.float32))


@has_gather_packed
@pytest.mark.parametrize("name", GGML_FORMATS)
def test_gather_packed_decodes_every_format_exactly(name):
    """There are enough blocks to meet every entry of a codebook."""
    table, attributes = ggml_table(np.random.default_rng(0), name, 200, 3)
    ids = np.arange(-2, 202).reshape(2, -1)
    assert_same_on_cpu(*one_node(PACKED, [table, ids], output_dtype=1, **attributes))


@has_gather_packed
@pytest.mark.parametrize("dtype", [onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16])
@pytest.mark.parametrize("ids", [[[4, -1], [5, 2]], 3, []])
def test_gather_packed_from_a_constant(check_node, ids, dtype):
    table, attributes = ggml_table(np.random.default_rng(0), "Q5_0", 5, 2)
    check_node(PACKED, table, np.array(ids, np.int32), constants=(0,), output_dtype=dtype, **attributes)


@has_gather_packed
def test_gather_packed_gives_bfloat16_by_default():
    table, attributes = ggml_table(np.random.default_rng(0), "Q6_K", 5, 1)
    assert_same_on_cpu(*one_node(PACKED, [table, [1, 4]], constants=(0,), **attributes))


@has_gather_packed
def test_gather_packed_in_a_size_class():
    table, attributes = ggml_table(np.random.default_rng(0), "Q8_0", 9, 1)
    model, _ = one_node(PACKED, [table, [[0]]], constants=(0,), output_dtype=1, **attributes)
    with proving() as proof:
        session = open_session(model, Backend="Simulator")
        for length in range(3, 9):
            session.run(None, {"x1": np.arange(length)[None]})
    assert proof.smaller and not proof.refusals
    for padded, exact in proof.pairs:
        assert_close(padded, exact)


@has_gather_packed
@pytest.mark.parametrize(("shape", "cause"), [((3, 17), "rows of 18 bytes"), ((0, 18), "has no rows")])
def test_gather_packed_from_a_table_that_does_not_fit(shape, cause):
    with pytest.raises((Fail, RuntimeError), match=cause):
        run_on_cpu(*one_node(PACKED, [np.zeros(shape, np.uint8), [0]], packed_type=2, K=32))


@pytest.mark.parametrize("seed", range(40))
@needs_1_32
def test_gather_block_quantized_from_any_table(seed):
    random = np.random.default_rng(seed)
    name = [*SHORT_FLOATS, "int4", "uint4", "uint8"][seed % 8]
    is_float = name in SHORT_FLOATS
    if is_float and not has_kernel(BLOCKS, "float4e2m1"):
        pytest.skip("this release gathers only from tables of integers")
    shape = random.choice([1, 3, 16, 35], random.integers(2, 4)).tolist()
    axis, block_axis = (0, -1) if name == "uint8" else random.integers(-len(shape), len(shape), 2).tolist()
    block = int(random.choice([0, 16, 32] if is_float else [16, 32]))
    bits = int(random.choice([4, 8])) if name == "uint8" else 4
    per_byte = 8 // bits if name == "uint8" else 1
    blocks = [1 if is_float and random.integers(3) == 0 else size for size in shape]
    blocks[block_axis] = -(-shape[block_axis] * per_byte // block) if block else 1
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    data = normal(*shape).astype(dtype) if is_float else integers(dtype, *shape)
    ids = random.integers(-shape[axis] - 1, shape[axis] + 1, (2, 3), random.choice([np.int32, np.int64]))
    operands = [data, ids, scales(*blocks).astype(random.choice([np.float32, np.float16]))]
    if not is_float and random.integers(2):
        operands.append(integers(dtype, *blocks[:-1], -(-blocks[-1] // per_byte), seed=1))
    constants = [i for i in range(len(operands)) if i != 1 and random.integers(2)]
    attributes = {"gather_axis": axis, "quantize_axis": block_axis, "block_size": block, "bits": bits}
    assert_same_on_cpu(*one_node(BLOCKS, operands, constants, **attributes))


@has_float_tables
def test_only_the_chosen_rows_of_short_floats_are_decoded():
    constants = {"w": normal(50, 32).astype(ml_dtypes.float8_e4m3fn), "s": scales(50, 1)}
    model = f"(int64[2] i) => (y) {{ y = {BLOCKS}<block_size = 0>(w, i, s) }}"
    assert "gather_coded" in kernels_of(model, initializers=constants)


@needs_1_32
def test_gather_block_quantized_from_bytes_that_are_fed(check_node):
    operands = integers(np.uint8, 9, 20), np.array([8, -9, 9]), scales(9, 3), integers(np.uint8, 9, 2)
    check_node(BLOCKS, *operands, block_size=16)


def test_gather_block_quantized_with_scales_that_do_not_fit():
    operands = [integers(ml_dtypes.int4, 4, 32), [0], scales(4, 1)]
    with pytest.raises((Fail, RuntimeError), match=r"the scales \[4, 1\] do not fit"):
        run_on_cpu(*one_node(BLOCKS, operands, block_size=16))


@pytest.mark.parametrize("seed", range(12))
def test_matmul_fpq4(check, seed):
    random = np.random.default_rng(seed)
    kind, depth, columns = seed % 3, int(random.choice([1, 32, 70, 96])), int(random.choice([1, 5, 33]))
    weight, matrix = fpq4_weight(random, depth, columns, with_zero_points=kind > 0)
    x, is_fed = normal(*[(3,), (2, 9), (0,), (1,)][seed % 4], depth), seed > 8
    constants = (2,) if is_fed else (1, 2)
    model, feeds = one_node(
        "com.microsoft.MatMulFpQ4", [x, weight, [depth, columns]], constants, blk_quant_type=kind
    )
    expected = None if runs_fpq4() else [x @ matrix]
    (y,) = check(model, feeds, expected=expected, atol=1e-4, backends=["CPU"] if is_fed else None)
    assert_close(y, x @ matrix, atol=1e-4)


def test_matmul_fpq4_keeps_its_weight_compressed():
    constants = {"w": fpq4_weight(np.random.default_rng(0), 64, 8, True)[0], "shape": np.array([64, 8])}
    model = "(float[2, 64] x) => (y) { y = com.microsoft.MatMulFpQ4(x, w, shape) }"
    (kernel,) = kernels_of(model, initializers=constants)
    assert "blockwise" in kernel


def test_matmul_fpq4_with_too_few_bytes():
    with pytest.raises((Fail, RuntimeError), match="do not hold a weight"):
        run_on_cpu(*one_node("com.microsoft.MatMulFpQ4", [normal(1, 32), np.zeros(20, np.uint8), [32, 1]]))


@pytest.mark.skipif(not has_kernel(PACKED), reason="this release may lack weight_prepacked")
def test_matmul_nbits_reads_the_usual_layout_whatever_weight_prepacked_says(check_node):
    operands = (3, 64), integers(np.uint8, 5, 2, 16), scales(5, 2)
    attributes = {"K": 64, "N": 5, "block_size": 32, "weight_prepacked": 1}
    check_node("com.microsoft.MatMulNBits", *operands, constants=(1, 2), tolerance=1e-4, **attributes)


def test_copies_between_devices_are_no_work(check):
    model = "(float[2, 3] x) => (y) { a = MemcpyFromHost(x) b = Relu(a) y = MemcpyToHost(b) }"
    check(model)
    assert len(kernels_of(model)) == 1


def test_a_copy_of_a_sequence(check):
    body = "s = SequenceConstruct(x, x) t = MemcpyToHost(s) y = ConcatFromSequence<axis = 0>(t)"
    x = normal(2, 3)
    check(f"(float[2, 3] x) => (y) {{ {body} }}", {"x": x}, expected=[np.concatenate([x, x])])


@pytest.mark.parametrize("dtype", [np.float64, np.uint64, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_a_copy_of_any_type(dtype):
    assert_same_on_cpu(*one_node("MemcpyFromHost", [np.arange(5).astype(dtype)]))
