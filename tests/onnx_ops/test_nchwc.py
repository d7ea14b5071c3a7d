"""The operators of ONNX Runtime's NCHWc layout: in models that its optimiser saved, and on their own."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from harness import (
    assert_close,
    make_feeds,
    make_model,
    open_reference,
    open_whole,
    reference_outputs,
    session_options,
)
from harness.layouts import NCHWC, block_size, nchwc_model
from harness.padding import proving
from harness.programs import kernels_of
from harness.quantized import normal
from harness.releases import released_before
from onnxruntime_ep_coreml._provider.session import core_session

BLOCK = block_size()
pytestmark = pytest.mark.skipif(not BLOCK, reason="this build of ONNX Runtime has no NCHWc kernels")

SAME = "pads = [1, 1, 1, 1]"
WEIGHTS = {
    "colours": (32, 3, 3, 3),
    "square": (32, 32, 3, 3),
    "point": (32, 32, 1, 1),
    "depth": (32, 1, 3, 3),
    "halves": (32, 16, 3, 3),
    "joined": (16, 64, 1, 1),
    "to20": (20, 32, 1, 1),
    "depth20": (20, 1, 3, 3),
    "square20": (20, 20, 3, 3),
    "head": (3, 20, 3, 3),
    "bias": (32,),
    "bias20": (20,),
}
CONSTANTS = {name: normal(*shape) / np.float32(np.prod(shape[1:]) ** 0.5) for name, shape in WEIGHTS.items()}
CONSTANTS |= {"variance": abs(normal(32)) + 1, "twice": np.float32([1, 1, 2, 3])}
CONSTANTS |= {"zero": np.float32(0), "one": np.float32(1)}
RESIZE = 'Resize<mode = {}, coordinate_transformation_mode = {}, nearest_mode = "floor">(a, , twice)'
# Each follows a first layer, whose result is `a`.
NETWORKS = {
    "residual": f"b = Conv<{SAME}>(a, square, bias) c = Add(b, a) y = Relu(c)",
    "separable": f"b = Conv<{SAME}, group = 32>(a, depth) c = Clip(b, zero, one) y = Conv(c, point, bias)",
    "grouped": "y = Conv<group = 2, strides = [2, 1], dilations = [1, 2]>(a, halves, bias)",
    "concat": "b = Conv(a, point) c = Concat<axis = 1>(a, b) d = Tanh(c) y = Conv(d, joined)",
    "gates": """b = Conv(a, point) s = Sigmoid(b) c = Mul(b, s)
        d = Conv(c, point) e = HardSwish(d) y = Conv(e, point)""",
    "gelu": "b = Conv(a, point) c = Gelu(b) y = Conv(c, point)",
    "excitation": """m = GlobalAveragePool(a) b = Conv(m, point) s = Sigmoid(b)
        c = Mul(a, s) y = Conv(c, point)""",
    "context": "m = GlobalMaxPool(a) b = Add(a, m) y = Conv(b, point)",
    "pools": f"""b = MaxPool<kernel_shape = [3, 3], {SAME}, strides = [2, 2], ceil_mode = 1>(a)
        c = AveragePool<kernel_shape = [2, 2], {SAME}>(b) y = Conv(c, point)""",
    "nearest": f"""b = {RESIZE.format('"nearest"', '"asymmetric"')} y = Conv(b, point)""",
    "linear": f"""b = {RESIZE.format('"linear"', '"half_pixel"')} y = Conv(b, point)""",
    "channels last": "b = Conv(a, point) y = Transpose<perm = [0, 2, 3, 1]>(b)",
    "partial blocks": f"""b = Conv(a, to20, bias20) s = Sigmoid(b) c = Mul(b, s)
        d = Conv<{SAME}, group = 20>(c, depth20) e = Conv<{SAME}>(d, square20)
        f = Add(e, c) y = Conv(f, head)""",
}


def network(body, size="2, 3, 9, 10"):
    graph = f"(float[{size}] x) => (y) {{ first = Conv<{SAME}>(x, colours, bias) a = Relu(first) {body} }}"
    return make_model(graph, initializers=CONSTANTS)


@pytest.fixture
def optimised(tmp_path):
    def save(model):
        settings = session_options(threads=1)
        settings.optimized_model_filepath = str(tmp_path / "saved.onnx")
        open_reference(model, settings)
        saved = onnx.load(settings.optimized_model_filepath)
        assert any(node.domain == NCHWC for node in saved.graph.node)
        return saved

    return save


def work_of(model):
    """The ops of the program with the sizes of their results, in any order."""
    session = open_whole(model, session_options(optimize=False))
    program = core_session(session).program(0, {name: x.shape for name, x in make_feeds(model).items()})
    return sorted((op.name, np.prod(op.outputs[0].shape)) for op in program.ops if op.name != "reshape")


@pytest.mark.parametrize("name", NETWORKS)
def test_a_saved_network_does_the_plain_ones_work(check, optimised, name):
    plain = network(NETWORKS[name])
    saved = optimised(plain)
    check(saved, atol=1e-4)
    assert work_of(saved) == work_of(plain)
    assert sorted(kernels_of(saved)) == sorted(kernels_of(plain))


def test_a_batch_norm_that_became_a_convolution(check, optimised):
    body = """b = MaxPool<kernel_shape = [2, 2]>(a) c = BatchNormalization(b, bias, bias, bias, variance)
        d = Relu(c) y = Conv(d, point)"""
    saved = optimised(network(body))
    check(saved, atol=1e-4)
    assert "transpose" not in dict(work_of(saved))


def test_an_input_with_its_channels_last(check, optimised):
    graph = "(float[1, 5, 6, 20] x) => (y) { t = Transpose<perm = [0, 3, 1, 2]>(x) y = Conv(t, square20) }"
    plain = make_model(graph, initializers=CONSTANTS)
    check(optimised(plain), atol=1e-4)
    assert work_of(optimised(plain)) == work_of(plain)


@pytest.mark.parametrize("name", ["concat", "context", "partial blocks"])
def test_blocked_tensors_as_outputs_at_several_sizes(check, optimised, name):
    saved = optimised(network(NETWORKS[name], "n, 3, h, w"))
    inner = [output for node in saved.graph.node for output in node.output if output != "y"]
    saved.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, inner))
    check(saved, [{"x": normal(1, 3, 3, 4)}, {"x": normal(2, 3, 5, 3)}], atol=1e-4)


def test_a_compiled_model_records_the_block_size(optimised, tmp_path):
    saved, path = optimised(network(NETWORKS["residual"])), tmp_path / "compiled.onnx"
    settings = session_options(optimize=False)
    for key, value in {"enable": "1", "embed_mode": "1", "file_path": str(path)}.items():
        settings.add_session_config_entry(f"ep.context_{key}", value)
    open_whole(saved, settings)
    assert b"__block_size" in path.read_bytes()
    feeds = make_feeds(saved)
    assert_close(
        open_whole(str(path)).run(None, feeds)[0], reference_outputs(saved, [feeds])[0][0], atol=1e-4
    )


def one_node(op, *shapes, constants=(), **attributes):
    """A shape of None is an absent input."""
    names = [f"x{i}" if shape else "" for i, shape in enumerate(shapes)]
    inputs = ", ".join(
        f"float{list(shape)} {name}" for name, shape in zip(names, shapes, strict=True) if shape
    )
    weights = {names[i]: normal(*shapes[i]) / 4 for i in constants if shapes[i]}
    model = nchwc_model(f"({inputs}) => (y) {{ y = {NCHWC}.{op}({', '.join(names)}) }}", weights)
    model.graph.node[0].attribute.extend(onnx.helper.make_attribute(*each) for each in attributes.items())
    return model


IMAGE = (2, 2 * BLOCK, 5, 3)
OVERHANG = {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}


@pytest.mark.parametrize(
    ("op", "shape", "attributes"),
    [
        ("ReorderInput", (2, 20, 3, 2), {}),
        ("ReorderInput", (2, 3, 2, 4), {"channels_last": 1}),
        ("ReorderInput", (0, 4, 3, 2), {}),
        ("ReorderOutput", IMAGE, {"channels": BLOCK + 3}),
        ("ReorderOutput", IMAGE, {"channels": 2 * BLOCK, "channels_last": 1}),
        ("MaxPool", IMAGE, {"kernel_shape": [2, 2], "dilations": [2, 1]}),
        ("AveragePool", IMAGE, OVERHANG),
        ("AveragePool", IMAGE, OVERHANG | {"count_include_pad": 1}),
        ("AveragePool", IMAGE, {"kernel_shape": [2, 3], "auto_pad": "SAME_LOWER", "count_include_pad": 1}),
        ("AveragePool", IMAGE, {"kernel_shape": [2, 2], "auto_pad": "SAME_UPPER", "dilations": [2, 1]}),
        ("GlobalMaxPool", IMAGE, {}),
        ("GlobalAveragePool", IMAGE, {}),
        ("Upsample", IMAGE, {"scales": [1, 1, 3, 1], "mode": "linear"}),
        (
            "Upsample",
            IMAGE,
            {"scales": [1, 1, 2, 3], "mode": "linear", "coordinate_transformation_mode": "align_corners"},
        ),
    ],
)
def test_one_node(check, op, shape, attributes):
    check(one_node(op, shape, **attributes))


@pytest.mark.parametrize("seed", range(24))
def test_random_convolutions(check, seed):
    random = np.random.default_rng(seed)
    outputs = BLOCK * int(random.choice([2, 4]))
    groups, inputs = [(1, int(random.integers(1, BLOCK))), (1, 2 * BLOCK), (2, BLOCK), (outputs, 1)][seed % 4]
    batch, height, width, *kernel = random.integers(1, 4, 5).tolist()
    x = (batch, groups * inputs, height + kernel[0] - 1, width + kernel[1] - 1)
    bias, summand = (
        shape if random.integers(2) else None for shape in [(outputs,), (batch, outputs, height, width)]
    )
    activations = [
        ("Relu",),
        ("Tanh",),
        ("Sigmoid",),
        ("LeakyRelu", 0.2),
        ("Clip", -1.0, 1.0),
        ("HardSigmoid", 0.2, 0.4),
    ]
    name, *parameters = activations[seed // 4]
    attributes = {"group": groups, "activation": name} | (
        {"activation_params": parameters} if parameters else {}
    )
    constants = (1, 2) if random.integers(3) else ()
    model = one_node("Conv", x, (outputs, inputs, *kernel), bias, summand, constants=constants, **attributes)
    check(model, atol=1e-4, backends=["CPU"] if seed > 7 else None)


@pytest.mark.parametrize(
    ("op", "shapes", "attributes", "cause"),
    [
        ("ReorderInput", [(4, 3, 2)], {}, "must have rank 4"),
        ("ReorderOutput", [IMAGE], {"channels": 3}, "3 channels in blocks of"),
        ("GlobalMaxPool", [(1, 5, 2, 2)], {}, "whole blocks"),
        ("Conv", [IMAGE, (5, 2 * BLOCK, 1, 1)], {}, "optimised on another processor"),
        ("Conv", [IMAGE, (BLOCK, BLOCK, 1, 1)], {}, "does not suit 1 groups"),
        ("Conv", [IMAGE, (BLOCK, 2 * BLOCK, 1, 1), (3,)], {}, "the bias"),
        ("Conv", [IMAGE, (BLOCK, 2 * BLOCK, 1, 1), None, IMAGE], {}, "the sum"),
    ],
)
def test_shapes_that_do_not_fill_blocks_are_errors(op, shapes, attributes, cause):
    model = one_node(op, *shapes, **attributes)
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.Fail, match=cause):
        open_whole(model, session_options(optimize=False)).run(None, make_feeds(model))


@pytest.mark.parametrize("op", [f"{NCHWC}.Conv", "com.microsoft.FusedConv"])
@pytest.mark.parametrize("activation", ['"HardSwish"', '"Clip", activation_params = [0.5, 0.5]'])
def test_rarer_activations(check, op, activation):
    if "HardSwish" in activation and released_before(1, 32):
        pytest.skip("this release may not fuse HardSwish")
    graph = f"(float[1, 3, 4, 4] x) => (y) {{ y = {op}<activation = {activation}>(x, colours) }}"
    check(nchwc_model(graph, CONSTANTS), backends=["CPU"])


@pytest.mark.parametrize("name", ["context", "partial blocks"])
def test_one_program_serves_a_class_of_sizes(optimised, name):
    saved = optimised(network(NETWORKS[name], "1, 3, 5, w"))
    with proving() as proof:
        session = open_whole(saved, Backend="Simulator")
        for width in range(4, 9):
            session.run(None, {"x": normal(1, 3, 5, width)})
    assert proof.smaller and not proof.refusals
    for padded, exact in proof.pairs:
        assert_close(padded, exact, atol=1e-4)
