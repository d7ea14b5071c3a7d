"""Each operator alone, beside ONNX Runtime: usual sizes, and attributes that a kernel may not expect."""

import argparse
import re
from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx.parser
from rich.console import Console

from benchmarks.engines import open_ours, open_session
from benchmarks.timing import take_turns
from benchmarks.zoo.inputs import Array, Feed

IMAGE, TOKENS = "float[1,64,112,112] x", "float[512,768] x"
UNARY = """Abs Acos Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Exp Gelu HardSwish Log Mish Reciprocal Relu
    Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh"""
REDUCTIONS = "ReduceSum ReduceMean ReduceMax ReduceL2 ReduceProd ReduceLogSumExp"

STREAMS, HEADS = "float[256,4,768] x", "float[1,128,512] q, float[1,128,512] k, float[1,128,512] v"
CONTRIB = [
    ("GatedAdd(x, x, g)", f"{TOKENS}, float[512,1] g"),
    ("GatedRMSNorm(x, w, x)", f"{TOKENS}, float[128] w"),
    ("ScaledSiLU(x)", TOKENS),
    ("BranchwiseRMSNorm(x, w)", f"{STREAMS}, float[4,768] w"),
    ("HyperConnectionPreMix(x, g)", f"{STREAMS}, float[256,4] g"),
    ("HyperConnectionPostMix(x, z, g, m)", f"{STREAMS}, float[256,768] z, float[256,4] g, float[256,4,4] m"),
    ("EngramGate(x, x, z, w, w)", "float[1,128,4,768] x, float[1,128,768] z, float[4,768] w"),
    ('LinearAttention<q_num_heads = 8, kv_num_heads = 8, update_rule = "linear">(q, k, v)', HEADS),
    ("CausalConvWithState(x, w)", "float[1,1024,256] x, float[1024,1,4] w"),
    ("MoEGroupRouter<top_k = 8, n_group = 8, topk_group = 4>(x, b)", "float[512,256] x, float[256] b"),
    ("CDist(x, z)", f"{TOKENS}, float[128,768] z"),
    *(("Inverse(x)", f"float[{count},{n},{n}] x") for count, n in [(4096, 3), (1, 64)]),
    ("MurmurHash3(i)", "int64[100000] i"),
    ("NGramRepeatBlock<ngram_size = 3>(i, x)", "int64[8,200] i, float[8,32000] x"),
    ("MaxpoolWithMask<kernel_shape = [3,3]>(x, m)", f"{IMAGE}, int32[1,1,112,112] m"),
    ("WordConvEmbedding(i, w, b, r)", "int32[64,20] i, float[128,1,5,32] w, float[128] b, float[513,32] r"),
]

# A node and its inputs. Those named w, r, p or b are weights, and those with values are constants.
CASES = [
    *((f"{op}(x)", TOKENS) for op in UNARY.split()),
    *((f"{op}(x, z)", f"{TOKENS}, float[768] z") for op in ("Add", "Div", "Pow", "Max", "Greater", "PRelu")),
    *((f"{op}(x, a)", f"{TOKENS}, int64[1] a = {{{axis}}}") for op in REDUCTIONS.split() for axis in (0, 1)),
    *((f"ArgMax<axis = {axis}>(x)", TOKENS) for axis in (0, 1)),
    *(("CumSum(x, a)", f"{TOKENS}, int64 a = {{{axis}}}") for axis in (0, 1)),
    *((f"{op}(x)", TOKENS) for op in ("Softmax", "LogSoftmax", "Hardmax", "Transpose", "Trilu")),
    *(("Softmax<axis = 0>(x)", f"float[{200_000 // n},{n}] x") for n in (2, 3, 5, 768)),
    *(("Softmax(x)", f"float[{200_000 // n},{n}] x") for n in (2, 3, 21)),
    ("Softmax<axis = 1>(x)", "float[1,21,128,128] x"),
    ("LayerNormalization(x, w, b)", f"{TOKENS}, float[768] w, float[768] b"),
    ("InstanceNormalization(x, w, b)", f"{IMAGE}, float[64] w, float[64] b"),
    ("BatchNormalization(x, w, b, b, w)", f"{IMAGE}, float[64] w, float[64] b"),
    ("LRN<size = 5>(x)", IMAGE),
    ("LpNormalization(x)", TOKENS),
    *(
        ("TopK(x, k)", f"float[{rows},{size}] x, int64[1] k = {{{k}}}")
        for rows, size, k in [(1, 50_000, 50), (4096, 8, 2), (2048, 64, 8), (512, 1000, 1), (256, 1000, 5)]
    ),
    *(("TopK(x, k)", f"float[16,10000] x, int64[1] k = {{{k}}}") for k in (300, 10_000)),
    ("TopK<axis = 0>(x, k)", f"{TOKENS}, int64[1] k = {{4}}"),
    *(
        (f"{op}<kernel_shape = [{k},{k}], strides = [{s},{s}], pads = [{p},{p},{p},{p}]>(x)", image)
        for op in ("MaxPool", "AveragePool")
        for k, s, p, image in [
            (2, 2, 0, IMAGE),
            (3, 2, 1, IMAGE),
            (3, 1, 1, "float[1,256,28,28] x"),
            (13, 1, 6, "float[1,256,20,20] x"),
            (2, 2, 0, "float[1,3,512,512] x"),
            (7, 1, 0, "float[1,2048,7,7] x"),
        ]
    ),
    *(
        (f"{op}<kernel_shape = [4000], strides = [{s}]>(x)", f"float[1,{c},16000] x")
        for op in ("MaxPool", "AveragePool")
        for s, c in [(1, 1), (2000, 4), (4000, 64)]
    ),
    ("MaxPool<kernel_shape = [2,2,2], strides = [2,2,2]>(x)", "float[1,16,32,32,32] x"),
    *((f"{op}(x)", IMAGE) for op in ("GlobalAveragePool", "GlobalMaxPool")),
    ("Conv<pads = [1,1,1,1]>(x, w)", "float[1,64,56,56] x, float[64,64,3,3] w"),
    ("Conv(x, w)", "float[1,64,56,56] x, float[64,64,1,1] w"),
    ("Conv<group = 64, pads = [1,1,1,1]>(x, w)", f"{IMAGE}, float[64,1,3,3] w"),
    ("Conv<dilations = [512]>(x, w)", "float[1,32,4096] x, float[32,32,3] w"),
    ("ConvTranspose<strides = [2,2]>(x, w)", "float[1,64,32,32] x, float[64,32,4,4] w"),
    ("ConvTranspose<dilations = [512]>(x, w)", "float[1,16,256] x, float[16,16,3] w"),
    ("ConvTranspose<strides = [2], dilations = [511]>(x, w)", "float[1,16,256] x, float[16,16,3] w"),
    ("ConvTranspose<strides = [2,2], dilations = [31,31]>(x, w)", "float[1,16,16,16] x, float[16,16,3,3] w"),
    ("ConvTranspose<strides = [256]>(x, w)", "float[1,514,100] x, float[514,1,1024] w"),
    *(
        (
            f"Col2Im<strides = [{s},{s}]>(x, i, k)",
            f"float[1,{c * k * k},{((n - k) // s + 1) ** 2}] x, "
            f"int64[2] i = {{{n},{n}}}, int64[2] k = {{{k},{k}}}",
        )
        for c, n, k, s in [(16, 64, 3, 1), (1, 256, 64, 64), (3, 256, 64, 32), (3, 224, 16, 16)]
    ),
    ("RNN<hidden_size = 64>(x, w, r)", "float[200,1,32] x, float[1,64,32] w, float[1,64,64] r"),
    ("GRU<hidden_size = 64>(x, w, r)", "float[200,1,32] x, float[1,192,32] w, float[1,192,64] r"),
    ("GRU<hidden_size = 64, clip = 3.0>(x, w, r)", "float[200,1,32] x, float[1,192,32] w, float[1,192,64] r"),
    ("LSTM<hidden_size = 64>(x, w, r)", "float[200,1,32] x, float[1,256,32] w, float[1,256,64] r"),
    (
        "LSTM<hidden_size = 64>(x, w, r, , , , , p)",
        "float[200,1,32] x, float[1,256,32] w, float[1,256,64] r, float[1,192] p",
    ),
    *(
        (f'Resize<mode = "{mode}">(x, , s)', "float[1,32,56,56] x, float[4] s = {1,1,2,2}")
        for mode in ("nearest", "linear", "cubic")
    ),
    ("GridSample(x, g)", "float[1,16,64,64] x, float[1,64,64,2] g"),
    *(
        (f'Pad<mode = "{mode}">(x, a)', f"{IMAGE}, int64[8] a = {{0,0,2,2,0,0,2,2}}")
        for mode in ("constant", "reflect")
    ),
    ("DepthToSpace<blocksize = 2>(x)", IMAGE),
    ("SpaceToDepth<blocksize = 2>(x)", IMAGE),
    ("Transpose<perm = [0,2,3,1]>(x)", IMAGE),
    ("Concat<axis = 1>(x, x)", TOKENS),
    ("Tile(x, a)", f"{TOKENS}, int64[2] a = {{2,2}}"),
    ("Gather(x, i)", f"{TOKENS}, int64[512] i"),
    ("Gather<axis = 1>(x, i)", f"{TOKENS}, int64[512] i"),
    ("GatherElements<axis = 1>(x, i)", f"{TOKENS}, int64[512,256] i"),
    ("GatherND(x, i)", f"{TOKENS}, int64[20000,2] i"),
    ('ScatterElements<axis = 1, reduction = "add">(x, i, z)', f"{TOKENS}, int64[512,64] i, float[512,64] z"),
    ("OneHot(i, d, v)", "int64[2000] i, int64 d = {512}, float[2] v = {0,1}"),
    ("Where(c, x, z)", f"bool[512,768] c, {TOKENS}, float z"),
    ("Cast<to = 10>(x)", TOKENS),
    ("QuantizeLinear(x, s)", f"{TOKENS}, float s = {{0.01}}"),
    ("MatMul(x, w)", "float[128,768] x, float[768,768] w"),
    ("MatMul(x, z)", "float[512,8,8] x, float[512,8,8] z"),
    ('Einsum<equation = "bij,bkj->bik">(x, z)', "float[12,128,64] x, float[12,128,64] z"),
    ("DFT<onesided = 1>(x)", "float[100,512,1] x"),
    ("STFT(x, h, w)", "float[1,16000,1] x, int64 h = {160}, float[400] w"),
    ("ArgMax<axis = 1, select_last_index = 1>(x)", TOKENS),
    ("Conv(x, w)", "float[1,8,8,8,8,8] x, float[8,8,3,3,3,3] w"),
    *((f"com.microsoft.{node}", inputs) for node, inputs in CONTRIB),
]
OUTPUTS = {"TopK": "y, indices", "LinearAttention": "y, state", "CausalConvWithState": "y, state"}


def build(node: str, inputs: str) -> tuple[bytes, Feed]:
    """Floats lie between 0 and 1, weights are small, and indices are below 512."""
    outputs = OUTPUTS.get(re.split(r"\W", node.removeprefix("com.microsoft."))[0], "y")
    header = '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{header} lone ({inputs}) => ({outputs}) {{ {outputs} = {node} }}")
    rng = np.random.default_rng(0)
    constants = {each.name for each in model.graph.initializer}
    feed: dict[str, Array] = {}
    for each in list(model.graph.input):
        shape = [size.dim_value for size in each.type.tensor_type.shape.dim]
        if each.name in "wrpb":
            weight = rng.random(shape, np.float32) / np.float32(shape[-1])
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight, each.name))
        elif each.name not in constants:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type)
            numbers = rng.integers(1, 512, shape) if dtype.kind == "i" else rng.random(shape, np.float32)
            feed[each.name] = numbers > 0.5 if dtype.kind == "b" else numbers.astype(dtype)
            continue
        model.graph.input.remove(each)
    return model.SerializeToString(), feed


def measure(pattern: str, threads: int, seconds: float) -> Iterator[tuple[str, float]]:
    """Each case that matches, with its speed over ONNX Runtime's."""
    for node, inputs in CASES:
        if not re.search(pattern, node):
            continue
        model, feed = build(node, inputs)
        ours = partial(open_ours(model, threads).run, None, feed)
        theirs = partial(open_session(model, threads, "CPUExecutionProvider").run, None, feed)
        rtol = 0.1 if "Inverse" in node else 1e-3  # some random matrices are nearly singular
        np.testing.assert_allclose(ours()[0], theirs()[0], rtol=rtol, atol=1e-3, err_msg=node)
        times = take_turns({"ours": ours, "theirs": theirs}, seconds)
        yield f"{node} of {inputs}", times["theirs"] / times["ours"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.operators", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the nodes that match this")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.2, help="for each case and engine")
    asked = parser.parse_args()
    console, gains = Console(soft_wrap=True, markup=False, highlight=False), []
    for case, gain in measure(asked.pattern, asked.threads, asked.seconds):
        console.print(f"{gain:7.2f}×  {case}", style="red" if gain < 1 else None)
        gains.append(gain)
    slower = sum(gain < 1 for gain in gains)
    console.print(
        f"{slower} of {len(gains)} are slower than in ONNX Runtime; the median is {np.median(gains):.2f}×."
    )


if __name__ == "__main__":
    main()
