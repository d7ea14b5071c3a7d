"""The programs of the self-test. Between them they hold every MIL op that a package can have.

Inputs stay clear of each function's steps and poles, so that rounding to fp16 moves no result far.
Core ML keeps small programs on its CPU, so the last ones have the sizes of real layers.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from onnxruntime_ep_coreml._core import Program, Value
from onnxruntime_ep_coreml.coreml.package.building import ProgramBuilder
from onnxruntime_ep_coreml.coreml.package.tensors import Array, dtype_of
from onnxruntime_ep_coreml.coreml.simulator.model import draw_noise


@dataclass(frozen=True)
class Sample:
    """A program whose outputs are named for the ops under test, with an array for each input."""

    name: str
    program: Program
    inputs: list[Array]
    nodes: dict[str, str]  # by output, the node that the op under test belongs to


class _SampleBuilder(ProgramBuilder):
    def __init__(self) -> None:
        super().__init__()
        self.random = np.random.default_rng(0)
        self.inputs: list[Array] = []
        self.nodes: dict[str, str] = {}

    def floats(self, *shape: int, low: float = -2, high: float = 2) -> Array:
        """Distinct, and exact in fp16 if there are at most a few hundred."""
        steps = self.random.permutation(math.prod(shape)) + 0.5
        values: Array = (low + (high - low) * steps / steps.size).astype(np.float16)
        return values.astype(np.float32).reshape(shape)

    def weights(self, *shape: int) -> Array:
        """Output channels first, and scaled so that a layer keeps the size of its input's values."""
        return self.floats(*shape) / np.float32(math.sqrt(math.prod(shape[1:])))

    def feed(self, array: Array) -> Value:
        self.inputs.append(array)
        return self.input(f"x{len(self.inputs)}", dtype_of(array), array.shape)

    def feed_floats(self, *shape: int, low: float = -2, high: float = 2) -> Value:
        return self.feed(self.floats(*shape, low=low, high=high))

    def draw(self, distribution: str) -> Value:
        shape = (64, 64)
        self.inputs.append(draw_noise(self.random, distribution, shape))
        return self.noise(shape, distribution)

    def test(self, op: str, label: str = "", /, **arguments: object) -> Value:
        node = label or op
        self.set_node(node)
        values = self.all_outputs(op, **arguments)
        self.set_node("")
        for i, value in enumerate(values):
            name = f"{node}_{i}" if i else node
            self.output(name, value)
            self.nodes[name] = node
        return values[0]


def _unary(b: _SampleBuilder) -> None:
    x, unit = b.feed_floats(4, 8), b.feed_floats(4, 8, low=-0.9, high=0.9)
    positive = b.feed_floats(4, 8, low=0.2)
    for op in ("abs", "ceil", "floor", "identity", "round", "sign"):
        b.test(op, x=x)
    for op in ("atan", "cos", "cosh", "erf", "exp", "sin", "sinh"):
        b.test(op, x=x)
    for op in ("acos", "asin", "atanh", "tan"):
        b.test(op, x=unit)
    for op in ("log", "rsqrt", "sqrt"):
        b.test(op, x=positive)
    b.test("round", "round_ties", x=b.feed(np.arange(-3.5, 4, dtype=np.float32)))
    b.test("cast", x=x, dtype="int32")


def _activations(b: _SampleBuilder) -> None:
    x = b.feed_floats(1, 4, 4, 4, low=-16, high=16)
    for op in ("relu", "sigmoid", "silu", "softplus", "tanh"):
        b.test(op, x=x)
    b.test("gelu", x=x, mode="EXACT")
    b.test("gelu", "gelu_tanh", x=x, mode="TANH_APPROXIMATION")
    b.test("leaky_relu", x=x, alpha=0.25)
    b.test("elu", x=x, alpha=1.5)
    b.test("clip", x=x, alpha=-1.0, beta=6.0)
    b.test("sigmoid_hard", x=x, alpha=0.2, beta=0.5)
    b.test("softmax", x=x, axis=1)


def _binary(b: _SampleBuilder) -> None:
    x, y = b.feed_floats(2, 4, 4), b.feed_floats(4, 1, low=0.5)
    for op in ("add", "sub", "mul", "real_div", "maximum", "minimum"):
        b.test(op, x=x, y=y)
    b.test("pow", x=y, y=x)
    i, j = b.feed(np.arange(-8, 8, dtype=np.int32).reshape(4, 4)), b.feed(np.array([-3, 2, 5, 7], np.int32))
    for op in ("floor_div", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal"):
        b.test(op, x=i, y=j)
    b.test("add", "add_beyond_fp32", x=i, y=np.array(2**24 + 1, np.int32))
    p, q = b("less", x=i, y=j), b("greater", x=x, y=y)
    for op in ("logical_and", "logical_or", "logical_xor"):
        b.test(op, x=p, y=q)
    b.test("logical_not", x=p)
    b.test("select", cond=p, a=x, b=y)


def _reductions(b: _SampleBuilder) -> None:
    x = b.feed_floats(2, 4, 8)
    for op in ("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_mean"):
        b.test(op, x=x, axes=[1], keep_dims=False)
    for op in ("reduce_argmax", "reduce_argmin"):
        b.test(op, x=x, axis=2, keep_dims=True)
    b.test("cumsum", x=x, axis=1, exclusive=True, reverse=True)
    b.test("topk", x=x, k=3, axis=2, ascending=False)
    b.test("layer_norm", x=x, gamma=b.floats(8), beta=b.floats(8), axes=[2], epsilon=1e-5)


def _movement(b: _SampleBuilder) -> None:
    x = b.feed_floats(2, 4, 8)
    b.test("reshape", x=x, shape=[8, 8])
    b.test("transpose", x=x, perm=[2, 0, 1])
    b.test("slice_by_index", x=x, begin=[0, 1, 2], end=[2, 3, 8], stride=[1, 1, 2])
    b.test("reverse", x=x, axes=[0, 2])
    b.test("concat", values=[x, b.feed_floats(2, 1, 8)], axis=1)
    b.test("tile", x=x, reps=[2, 1, 3])
    for mode in ("constant", "reflect", "replicate"):
        b.test("pad", f"pad_{mode}", x=x, pad=[0, 0, 1, 2, 3, 0], mode=mode, constant_val=0.5)


def _indexing(b: _SampleBuilder) -> None:
    x, updates = b.feed_floats(4, 8), b.feed_floats(2, 8)
    rows = b.feed(np.array([-1, 1], np.int32))
    each = b.feed(b.random.permuted(np.tile(np.arange(4, dtype=np.int32), (8, 1)), axis=1).T[:2].copy())
    b.test("gather", x=x, indices=rows, axis=0)
    b.test("gather_along_axis", x=x, indices=each, axis=0)
    for mode in ("update", "add"):
        for op, indices in [("scatter", rows), ("scatter_along_axis", each)]:
            b.test(op, f"{op}_{mode}", data=x, indices=indices, updates=updates, axis=0, mode=mode)


def _products(b: _SampleBuilder) -> None:
    x = b.feed_floats(2, 4, 8)
    b.test("matmul", x=x, y=b.feed_floats(2, 4, 8), transpose_x=False, transpose_y=True)
    b.test("linear", x=x, weight=b.floats(16, 8), bias=b.floats(16))
    counts = b.feed(b.random.integers(-255, 256, (4, 8), np.int32))
    b.test("matmul", "matmul_int32", x=counts, y=counts, transpose_x=True, transpose_y=False)


def _windows(b: _SampleBuilder) -> None:
    x = b.feed_floats(1, 4, 8, 8)
    window = {"x": x, "strides": [2, 1], "pad": [1, 1, 0, 1]}
    b.test("conv", weight=b.floats(8, 2, 3, 3), bias=b.floats(8), dilations=[1, 2], groups=2, **window)
    b.test("conv_transpose", weight=b.floats(4, 2, 3, 3), dilations=[1, 1], groups=1, **window)
    b.test("max_pool", kernel_sizes=[3, 2], **window)
    b.test("avg_pool", kernel_sizes=[3, 2], exclude_padding_from_average=True, **window)
    b.test("upsample_nearest_neighbor", x=x, scale_factor_height=2, scale_factor_width=3)


def _recurrent(b: _SampleBuilder) -> None:
    b.test(
        "lstm",
        x=b.feed_floats(5, 2, 4),
        initial_h=b.feed_floats(2, 3),
        initial_c=b.feed_floats(2, 3),
        weight_ih=b.floats(12, 4) / 4,
        weight_hh=b.floats(12, 3) / 4,
        bias=b.floats(12),
        direction="forward",
        output_sequence=True,
        recurrent_activation="sigmoid",
        cell_activation="tanh",
        activation="tanh",
    )


def _quantized(b: _SampleBuilder) -> None:
    x = b.feed_floats(4, 32)
    step = {"scale": np.array(3 / 128, np.float32), "zero_point": np.array(5, np.int8), "axis": 0}
    b.test(
        "dequantize", "quantize_dequantize", input=b("quantize", input=x, output_dtype="int8", **step), **step
    )
    per_row = b(
        "constexpr_affine_dequantize",
        quantized_data=b.random.integers(0, 256, (8, 32), np.uint8),
        zero_point=np.array(128, np.uint8),
        scale=b.floats(8, low=0.01, high=0.02),
        axis=0,
    )
    per_block = b(
        "constexpr_blockwise_shift_scale",
        data=b.array(b.random.integers(-8, 8, (8, 32), np.int8), "int4"),
        scale=b.floats(8, 2, low=0.1, high=0.2),
    )
    for label, weight in [
        ("constexpr_affine_dequantize", per_row),
        ("constexpr_blockwise_shift_scale", per_block),
    ]:
        b.test("matmul", label, x=x, y=weight, transpose_x=False, transpose_y=True)


def _random(b: _SampleBuilder) -> None:
    """Whether the mean square of 4,096 draws is within ten standard errors of its expectation."""
    expectations = b.feed(np.array([1 / 3, 1], np.float32))
    for i, (distribution, margin) in enumerate([("uniform", 0.05), ("normal", 0.22)]):
        noise = b.draw(distribution)
        mean = b("reduce_mean", x=b("mul", x=noise, y=noise), axes=[0, 1], keep_dims=True)
        expected = b("slice_by_index", x=expectations, begin=[i], end=[i + 1], stride=[1])
        miss = b("abs", x=b("sub", x=mean, y=expected))
        b.test("less", f"random_{distribution}", x=miss, y=b.like(miss, margin))


def _large_convolutions(b: _SampleBuilder) -> None:
    """Blocks of an image classifier, of about a billion multiplications."""
    x = b.feed_floats(1, 64, 80, 80)
    window = {"strides": [1, 1], "pad": [1, 1, 1, 1], "dilations": [1, 1]}
    for _ in range(3):
        x = b("relu", x=b("conv", x=x, weight=b.weights(64, 64, 3, 3), groups=1, **window))
    y = b.test("conv", "large_conv", x=x, weight=b.weights(64, 64, 3, 3), groups=1, **window)
    y = b.test("conv", "large_depthwise_conv", x=y, weight=b.weights(64, 1, 3, 3), groups=64, **window)
    y = b.test("add", "large_add", x=x, y=y)
    y = b.test("max_pool", "large_max_pool", x=y, kernel_sizes=[2, 2], strides=[2, 2], pad=[0, 0, 0, 0])
    b.test("reduce_mean", "large_reduce_mean", x=y, axes=[2, 3], keep_dims=True)


def _large_products(b: _SampleBuilder) -> None:
    """A transformer's layer on 512 tokens, of about a billion multiplications."""
    x = b.feed_floats(1, 512, 512)
    norm = {"gamma": b.floats(512, low=0.5, high=1.5), "beta": b.floats(512) / 8}
    x = b.test("layer_norm", "large_layer_norm", x=x, axes=[2], epsilon=1e-5, **norm)
    keys = b("linear", x=x, weight=b.weights(512, 512) / 16, bias=b.floats(512) / 64)
    scores = b.test("matmul", "large_matmul", x=x, y=keys, transpose_x=False, transpose_y=True)
    shares = b.test("softmax", "large_softmax", x=scores, axis=2)
    mixed = b("matmul", x=shares, y=x, transpose_x=False, transpose_y=False)
    wide = b("linear", x=b("add", x=x, y=mixed), weight=b.weights(1024, 512), bias=b.floats(1024))
    wide = b.test("gelu", "large_gelu", x=wide, mode="EXACT")
    b.test("linear", "large_linear", x=wide, weight=b.weights(512, 1024), bias=b.floats(512))


_PROGRAMS: list[Callable[[_SampleBuilder], None]] = [
    _unary,
    _activations,
    _binary,
    _reductions,
    _movement,
    _indexing,
    _products,
    _windows,
    _recurrent,
    _quantized,
    _random,
    _large_convolutions,
    _large_products,
]


def samples() -> Iterator[Sample]:
    for build in _PROGRAMS:
        builder = _SampleBuilder()
        build(builder)
        yield Sample(build.__name__.lstrip("_"), builder.finish(), builder.inputs, builder.nodes)
