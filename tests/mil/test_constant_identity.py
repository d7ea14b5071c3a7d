"""Constants that hash alike must stay apart. Their ids count up through a process, so tests use new ones."""

import numpy as np
import pytest

from harness import run_python

# Static quantisation gives many small constants with the same bytes and other types, or the reverse.
QUANTISED_MLPS = """
    import logging, tempfile, types
    import numpy as np, onnx
    from onnxruntime.quantization import quantize_static
    from harness import check, make_model
    from harness.quantized import normal

    def quantised_mlp(widths, folder):
        layers = range(len(widths) - 1)
        nodes = " ".join(
            f"p{i} = MatMul(x{i}, w{i}) s{i} = Add(p{i}, b{i}) x{i + 1} = Relu(s{i})" for i in layers
        )
        weights = {f"w{i}": normal(*widths[i : i + 2], seed=i) / np.float32(widths[i] ** 0.5) for i in layers}
        biases = {f"b{i}": normal(widths[i + 1], seed=i) for i in layers}
        text = f"(float[4,{widths[0]}] x0) => (float[4,{widths[-1]}] x{len(layers)}) {{ {nodes} }}"
        onnx.save(make_model(text, initializers=weights | biases), f"{folder}/float.onnx")
        feeds = iter([{"x0": normal(4, widths[0], seed=seed)} for seed in range(8)])
        reader = types.SimpleNamespace(get_next=lambda: next(feeds, None))
        quantize_static(f"{folder}/float.onnx", f"{folder}/int8.onnx", reader)
        return onnx.load(f"{folder}/int8.onnx")

    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        for widths in ([32, 64, 64, 128, 128], [16, 16, 16], [64, 32, 64, 32], [128, 128, 128, 128]):
            model = quantised_mlp(widths, folder)
            for optimize in (True, False):
                check(model, atol=0.06, backends=["CPU"], optimize=optimize)
"""

# Each kind of table: small and large constants, folded ones, generated ones, packings and shared ops.
EVERY_TABLE = """
    import numpy as np
    from harness import check
    from harness.quantized import normal

    layers = " ".join(
        f'''t{i} = Transpose(w{i}) p{i} = MatMul(x{i}, t{i}) q{i} = Gemm<transB = 1>(p{i}, w{i}, b{i})
        k{i} = Constant<value_float = {i + 1}.0>() r{i} = Range(k{i}, limit{i}, one) u{i} = Div(r{i}, k{i})
        s{i} = Add(q{i}, u{i}) l{i} = LeakyRelu<alpha = 0.{i + 1}>(s{i}) x{i + 1} = Tanh(l{i})'''
        for i in range(8)
    )
    constants = {"one": np.float32(1)}
    for i in range(8):
        constants |= {f"w{i}": normal(40, 40, seed=i) / 8, f"b{i}": normal(40, seed=i) - 20 / (i + 1)}
        constants[f"limit{i}"] = np.float32(i + 41)
    feeds = [{"x0": normal(rows, 40)} for rows in (3, 5)]
    check(f"(float[n,40] x0) => (float[n,40] x8) {{ {layers} }}", feeds, initializers=constants, atol=1e-4)
"""


def test_equal_values_of_two_types_stay_apart(check):
    check(
        "(int8[1] x, int32[1] y) => (int8[2] p, int32[2] q) "
        "{ p = Concat<axis = 0>(x, a) q = Concat<axis = 0>(y, b) }",
        initializers={"a": np.ones(1, np.int8), "b": np.ones(1, np.int32)},
    )


@pytest.mark.parametrize("bits", [64, 2])
def test_quantised_models_are_right_from_a_process_s_first_session(bits, monkeypatch):
    monkeypatch.setenv("ORT_COREML_HASH_BITS", str(bits))
    assert run_python(QUANTISED_MLPS + "    print('checked')") == "checked"


@pytest.mark.parametrize("bits", [0, 3])
def test_results_do_not_depend_on_the_hash(bits, monkeypatch):
    monkeypatch.setenv("ORT_COREML_HASH_BITS", str(bits))
    assert run_python(EVERY_TABLE + "    print('checked')") == "checked"
