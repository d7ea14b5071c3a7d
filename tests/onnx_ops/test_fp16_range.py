"""An fp16 node whose operands and result fit fp16 loses nothing to the range of the steps between them."""

import numpy as np
import pytest

from harness import make_model, reference_outputs

QKV = {"q": (2e3, 1, 1, 4, 8), "k": (2e3, 1, 1, 8, 8), "v": (1, 1, 1, 8, 8)}
# The nodes, and each input's typical size and its shape.
CASES = {
    "small squares": ("y = ReduceSumSquare(x)", {"x": (1e-4, 128, 128)}),
    "a factor above 1": ("y = Gemm<alpha = 10000.0>(a, b)", {"a": (1e-4, 4, 8), "b": (1e-3, 8, 4)}),
    "a huge factor": ("y = Gemm<alpha = 1000000.0>(a, b)", {"a": (1e-4, 4, 8), "b": (1e-3, 8, 4)}),
    "a tiny factor": ("y = Gemm<alpha = 1e-7>(a, b)", {"a": (30, 4, 8), "b": (30, 8, 4)}),
    "a fused factor": (
        "y = com.microsoft.FusedMatMul<alpha = 10000.0>(a, b)",
        {"a": (1e-4, 4, 8), "b": (1e-3, 8, 4)},
    ),
    "a tiny slope": ("y = Selu<gamma = 1e-7>(x)", {"x": (1e4, 16)}),
    "three operands": (
        'y = Einsum<equation = "ij,jk,kl->il">(a, b, c)',
        {"a": (1e-4, 4, 8), "b": (1e-4, 8, 4), "c": (1e4, 4, 4)},
    ),
    "a dilated mean": (
        "y = AveragePool<kernel_shape = [200], dilations = [2], count_include_pad = 1>(x)",
        {"x": (1e-4, 1, 2, 420)},
    ),
    "a tiny scale of scores": ("y = Attention<scale = 1e-7>(q, k, v)", QKV),
    "two small scales of scores": (
        """c = Constant<value_float = 3e-4>() h = CastLike(c, q) a = Mul(q, h) b = Mul(k, h)
        s = MatMul(a, b) p = Softmax(s) y = MatMul(p, v)""",
        QKV,
    ),
}


def check_against_the_largest(check, nodes, feeds, initializers=None):
    inputs = ", ".join(f"float16{list(x.shape)} {name}" for name, x in feeds.items())
    model = make_model(f"({inputs}) => (y) {{ {nodes} }}", opset=23, initializers=initializers)
    ((expected,),) = reference_outputs(model, [feeds])
    check(model, feeds, rtol=0, atol=4e-3 * float(np.abs(expected).max()))


@pytest.mark.parametrize("case", CASES)
def test_a_step_within_a_node_does_not_underflow(check, case):
    nodes, inputs = CASES[case]
    rng = np.random.default_rng(0)
    feeds = {name: np.float16(size * rng.standard_normal(shape)) for name, (size, *shape) in inputs.items()}
    check_against_the_largest(check, nodes, feeds)


@pytest.mark.parametrize(("size", "gamma", "variance"), [(1e4, 1e-4, 6e4), (1e-3, 1e3, 1e-5)])
def test_a_batch_norm_whose_joined_scale_is_outside_fp16(check, size, gamma, variance):
    x = np.float16(size * np.random.default_rng(0).standard_normal((2, 8, 4)))
    constants = {
        name: np.full(8, value, np.float16) for name, value in zip("gzv", (gamma, 0, variance), strict=True)
    }
    check_against_the_largest(check, "y = BatchNormalization(x, g, z, z, v)", {"x": x}, constants)
