"""Whole models as ONNX Runtime's quantiser and optimiser leave them."""

import random
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from ml_dtypes import int4
from onnxruntime import quantization

from benchmarks.zoo import MODELS
from harness import assert_placed, make_feeds, make_model, open_session, reference_outputs, session_options
from harness.checking import STRICT, load_with_coremltools, packages_of
from harness.quantized import integers, normal, scales

LAYERS = [
    "a = Conv<pads = [1, 1, 1, 1]>(x, full, b) y = Relu(a)",
    "a = Conv<pads = [1, 1, 1, 1], group = 8>(x, depthwise) y = Add(a, x)",
    "a = Conv(x, pointwise, b) c = Sigmoid(a) y = Mul(a, c)",
    "a = Conv(x, pointwise) c = Conv<pads = [1, 1, 1, 1]>(x, full) d = Add(a, c) y = LeakyRelu(d)",
    "a = GlobalAveragePool(x) c = Conv(a, pointwise, b) d = HardSigmoid(c) y = Mul(x, d)",
    "a = Relu(x) c = Concat<axis = 1>(x, a) y = Conv(c, wide)",
    "y = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(x)",
    "y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)",
]


def random_network(seed):
    body = "x0 = Conv(image, stem)"
    for i, layer in enumerate(random.Random(seed).sample(LAYERS, 4)):
        names = {"x": f"x{i}", "y": f"x{i + 1}"} | {name: f"{name}{i}" for name in "acd"}
        body += " " + re.sub(r"\b[acdxy]\b", lambda found, names=names: names[found[0]], layer)
    body += " pooled = GlobalAveragePool(x4) flat = Flatten(pooled) y = Gemm<transB = 1>(flat, head, b)"
    shapes = {"stem": (8, 3, 3, 3), "full": (8, 8, 3, 3), "depthwise": (8, 1, 3, 3), "head": (8, 8)}
    shapes |= {"pointwise": (8, 8, 1, 1), "wide": (8, 16, 1, 1), "b": (8,)}
    weights = {name: normal(*shape) / np.float32(np.prod(shape[1:])) ** 0.5 for name, shape in shapes.items()}
    used = {name: weight for name, weight in weights.items() if re.search(rf"\b{name}\b", body)}
    return make_model(f"(float[2, 3, 11, 9] image) => (float[2, 8] y) {{ {body} }}", initializers=used)


class OneSample(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.samples = iter([feeds])

    def get_next(self):
        return next(self.samples, None)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_a_quantized_network_is_one_partition(check, tmp_path, form, seed):
    model, path = random_network(seed), tmp_path / "quantized.onnx"
    feeds = make_feeds(model)
    if form == "dynamic":
        quantization.quantize_dynamic(model, path, weight_type=quantization.QuantType.QUInt8)
    else:
        quantization.quantize_static(
            model,
            path,
            OneSample(feeds),
            quantization.QuantFormat[form],
            activation_type=quantization.QuantType["QInt8" if seed % 2 else "QUInt8"],
            per_channel=seed % 4 < 2,
            reduce_range=True,  # or ONNX Runtime saturates on CPUs without VNNI
        )
    quantized = onnx.load(path)
    (want,) = reference_outputs(quantized, [feeds])
    # A value that rounds the other way moves the result by a step, which is 1/255 of its range.
    check(quantized, feeds, expected=want, atol=2.5 * np.ptp(np.append(want[0], 0)) / 255, optimize=seed < 2)


def compressed_cases():
    scale, zero = {"s": scales()}, {"z": np.int8(0), "u": np.uint8(128)}
    matrix, filters = {"w": integers(np.int8, 256, 256)}, {"w": integers(np.int8, 256, 256, 1)}
    nibbles = {"w": integers(np.uint8, 256, 2, 64), "s": scales(256, 2)}
    return {
        "weight = DequantizeLinear(w, s) y = MatMul(x, weight)": matrix | scale,
        "q, t, z = DynamicQuantizeLinear(x) y = MatMulInteger(q, w, z)": matrix,
        "q = QuantizeLinear(x, s, u) y = QLinearMatMul(q, s, u, w, s, z, s, u)": matrix | scale | zero,
        "q = QuantizeLinear(x, s, u) y = QLinearConv(q, s, u, w, s, z, s, u)": filters | scale | zero,
        "q = QuantizeLinear(x, s, u) y = ConvInteger(q, w, u)": filters | scale | zero,
        "y = com.microsoft.MatMulNBits<K = 256, N = 256, block_size = 128>(x, w, s)": nibbles,
        "weight = DequantizeLinear<axis = 0, block_size = 128>(w, s) y = MatMul(x, weight)": {
            "w": integers(int4, 256, 256),
            "s": scales(2, 256),
        },
    }


@pytest.mark.parametrize("target", ["macOS14", "macOS15"])
@pytest.mark.parametrize("body", compressed_cases())
def test_weights_stay_compressed_in_the_package(body, target):
    x = "float[1, 256, 2] x" if "Conv" in body else "float[2, 256] x"
    model = make_model(f"({x}) => (y) {{ {body} }}", initializers=compressed_cases()[body])
    session = open_session(
        model, session_options(optimize=False), Backend="Simulator", Target=target, **STRICT
    )
    assert_placed(session)
    session.run(None, make_feeds(model))
    (package,) = packages_of(session)
    bits = 4 if "block_size" in body and target == "macOS15" else 8
    size = sum(path.stat().st_size for path in Path(package).rglob("*") if path.is_file())
    assert 256 * 256 * bits / 8 < size < 256 * 256 * bits / 8 + 8192
    assert any(
        op.op_type.startswith("constexpr_")
        for op in load_with_coremltools(package).functions["main"].operations
    )


@pytest.mark.zoo
@pytest.mark.parametrize(("name", "family", "width"), [("minilm", "bert", 384), ("gpt2", "gpt2", 768)])
def test_an_optimized_transformer_is_one_partition(check, name, family, width):
    from onnxruntime.transformers.optimizer import optimize_model

    model = optimize_model(str(MODELS[name].path()), family, 12, width, opt_level=0).model
    assert any(node.domain == "com.microsoft" for node in model.graph.node)
    types = {given.name: given.type.tensor_type.elem_type for given in model.graph.input}
    feeds = MODELS[name].feeds()[0]
    feeds = {key: feeds[key].astype(onnx.helper.tensor_dtype_to_np_dtype(types[key])) for key in types}
    check(model, feeds, atol=1e-3, optimize=True)
