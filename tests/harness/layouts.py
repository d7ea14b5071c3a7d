"""What ONNX Runtime's kernels for packed layouts do on this processor, and weights in those layouts."""

import functools

import numpy as np
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from harness.models import make_model
from harness.sessions import open_reference

NCHWC = "com.microsoft.nchwc"
# For each format of GatherPacked: its number, a block's elements and bytes, and where its fp16 scales are.
GGML_FORMATS = {
    "F32": (0, 1, 4, ()),
    "F16": (1, 1, 2, (0,)),
    "Q4_0": (2, 32, 18, (0,)),
    "Q5_0": (6, 32, 22, (0,)),
    "Q8_0": (8, 32, 34, (0,)),
    "Q5_K": (13, 256, 176, (0, 2)),
    "Q6_K": (14, 256, 210, (208,)),
    "IQ2_XXS": (16, 256, 66, (0,)),
    "IQ2_XS": (17, 256, 74, (0,)),
    "IQ3_XXS": (18, 256, 98, (0,)),
    "IQ4_NL": (20, 32, 18, (0,)),
    "IQ2_S": (22, 256, 82, (0,)),
    "IQ4_XS": (23, 256, 136, (0,)),
    "BF16": (30, 1, 2, ()),
    "Q2_0": (42, 64, 18, (0,)),
}


@functools.cache
def has_kernel(name, element=None):
    """`element` is a type that it must take, such as "float4e2m1"."""
    return any(
        f"{each.domain}.{each.op_name}" == name
        and (not element or any(f"tensor({element})" in types for types in each.type_constraints.values()))
        for each in runtime.get_all_opkernel_def()
    )


def nchwc_model(graph, initializers=None):
    header = f'<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1, "{NCHWC}" : 1]> graph '
    return make_model(header + graph, initializers=initializers)


@functools.cache
def block_size():
    """The channels in a block, or 0 if this build has no NCHWc kernels."""
    if not has_kernel(f"{NCHWC}.ReorderInput"):
        return 0
    session = open_reference(nchwc_model(f"(float[1,4,1,1] x) => (y) {{ y = {NCHWC}.ReorderInput(x) }}"))
    return session.run(None, {"x": np.zeros((1, 4, 1, 1), np.float32)})[0].shape[1]


@functools.cache
def runs_fpq4():
    """MatMulFpQ4's kernel needs AVX-512."""
    constants = {"w": np.zeros(21, np.uint8), "shape": np.array([1, 1])}
    graph = "(float[1,1] x) => (y) { y = com.microsoft.MatMulFpQ4(x, w, shape) }"
    try:
        open_reference(make_model(graph, initializers=constants)).run(
            None, {"x": np.ones((1, 1), np.float32)}
        )
    except (runtime.Fail, runtime.RuntimeException):
        return False
    return True


def fpq4_weight(random, depth, columns, with_zero_points):
    """Its bytes, and the matrix that they stand for."""
    blocks = (columns, -(-depth // 32))
    scales = np.float32(random.integers(-16, 17, (*blocks, 1)) / 128)
    zeros = random.integers(0, 20, (*blocks, 1), np.uint8)  # some are beyond 4 bits
    data = random.integers(0, 256, (*blocks, 16), np.uint8)
    fields = [scales.view(np.uint8), *[zeros] * with_zero_points, data]
    codes = np.concatenate([data & 15, data >> 4], -1).astype(np.float32)
    matrix = ((codes - (zeros if with_zero_points else 8)) * scales).reshape(columns, 32 * blocks[1])
    return np.concatenate(fields, -1).ravel(), matrix[:, :depth].T


def ggml_table(random, name, rows, blocks):
    """Random bytes with small scales, and the attributes that describe them."""
    number, elements, size, places = GGML_FORMATS[name]
    table = random.integers(0, 256, (rows, blocks, size), np.uint8)
    if not places:
        table = np.float32(random.standard_normal((rows, blocks, 1))).view(np.uint8)[..., -size:]
    for place in places:
        table[..., place : place + 2] = np.float16(random.normal(0, 0.01, (rows, blocks, 1))).view(np.uint8)
    return table.reshape(rows, blocks * size), {"packed_type": number, "K": blocks * elements}
