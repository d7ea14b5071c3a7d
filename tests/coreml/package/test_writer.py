import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.checking import load_with_coremltools
from onnxruntime_ep_coreml.coreml.package import layout
from onnxruntime_ep_coreml.coreml.package.apple import ModelPackage
from onnxruntime_ep_coreml.coreml.package.building import ProgramBuilder
from onnxruntime_ep_coreml.coreml.package.reader import read_package
from onnxruntime_ep_coreml.coreml.package.tensors import ELEMENT_TYPES
from onnxruntime_ep_coreml.coreml.package.weights import WeightFile
from onnxruntime_ep_coreml.coreml.package.writer import write_package
from onnxruntime_ep_coreml.coreml.simulator.model import Simulator

WEIGHT = np.arange(4096, dtype=np.float32).reshape(64, 64)


def product(weight, rows):
    b = ProgramBuilder()
    b.output("y", b("linear", x=b.input("x", "fp32", (rows, 64)), weight=b.adopt(weight)))
    return b.finish()


def test_apples_library_finds_the_model_and_the_weights(tmp_path):
    path = tmp_path / "a.mlpackage"
    write_package(path, product(ProgramBuilder().array(WEIGHT), 2), opset=7)
    apples = ModelPackage(str(path))
    assert apples.getRootModel().path() == str(path / layout.MODEL_FILE)
    weights = apples.findItemByNameAuthor("weights", "com.apple.CoreML")
    assert weights.path() == str(path / layout.WEIGHT_FILE.parent)
    (linear,) = load_with_coremltools(path).find_ops(op_type="linear")
    np.testing.assert_array_equal(linear.weight.val, WEIGHT)


def test_the_same_program_gives_the_same_bytes(tmp_path):
    contents = []
    for name in "ab":
        write_package(tmp_path / name, product(ProgramBuilder().array(WEIGHT), 2), opset=8)
        files = (layout.MANIFEST, layout.MODEL_FILE, layout.WEIGHT_FILE)
        contents.append([(tmp_path / name / file).read_bytes() for file in files])
    assert contents[0] == contents[1]


def test_packages_share_a_weight_file_that_holds_each_weight_once(tmp_path):
    weight, shared = ProgramBuilder().array(WEIGHT), WeightFile(tmp_path / "shared.bin")
    for rows in (1, 2):
        write_package(tmp_path / str(rows), product(weight, rows), opset=8, weights=shared)
    assert WEIGHT.nbytes < shared.path.stat().st_size < 2 * WEIGHT.nbytes
    for rows in (1, 2):
        assert (tmp_path / str(rows) / layout.WEIGHT_FILE).samefile(shared.path)
        x = np.eye(rows, 64, dtype=np.float32)
        np.testing.assert_array_equal(Simulator(tmp_path / str(rows)).predict({"x": x})["y"], x @ WEIGHT.T)


@pytest.mark.parametrize("opset", [7, 8])
@pytest.mark.parametrize("size", [3, 33])
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "int32", "int16", "uint16", "int8", "uint8", "bool"])
def test_coremltools_reads_a_constant_as_it_was_given(dtype, size, opset, tmp_path):
    constant = (np.arange(size) * 37 - 100).astype(ELEMENT_TYPES[dtype].numpy)
    b = ProgramBuilder()
    flags = b("cast", x=b.input("x", "int32", (size,)), dtype=dtype)
    if dtype == "bool":
        result = b("logical_or", x=flags, y=constant)
    else:
        result = b("gather", x=constant, indices=b("cast", x=flags, dtype="int32"), axis=0)
    b.output("y", b("cast", x=result, dtype="fp32"))
    write_package(tmp_path / "a", b.finish(), opset=opset)
    (op,) = [
        op
        for op in load_with_coremltools(tmp_path / "a").functions["main"].operations
        if op.op_type in ("gather", "logical_or")
    ]
    np.testing.assert_array_equal((op.y if dtype == "bool" else op.x).val, constant, strict=True)


@pytest.mark.parametrize("size", [3, 33])
@pytest.mark.parametrize(("dtype", "lowest"), [("int4", -8), ("uint4", 0)])
def test_coremltools_reads_an_odd_number_of_four_bit_weights(dtype, lowest, size, tmp_path):
    data = (np.arange(size) * 7 % 16 + lowest).astype(ELEMENT_TYPES[dtype].numpy)
    b = ProgramBuilder()
    weight = b("constexpr_blockwise_shift_scale", data=b.array(data, dtype), scale=np.float32([0.5]))
    b.output("y", b("mul", x=b.input("x", "fp32", (size,)), y=weight))
    write_package(tmp_path / "a", b.finish(), opset=8)
    (op,) = load_with_coremltools(tmp_path / "a").find_ops(op_type="constexpr_blockwise_shift_scale")
    np.testing.assert_array_equal(op.materialized_val_inference(), data * 0.5)
    y = Simulator(tmp_path / "a").predict({"x": np.ones(size, np.float32)})["y"]
    np.testing.assert_array_equal(y, data * 0.5)


def test_every_output_has_an_op_that_runs(tmp_path):
    b = ProgramBuilder()
    x = b.input("x", "fp32", (2,))
    weight = b("constexpr_blockwise_shift_scale", data=np.int8([2, 4]), scale=np.float32([0.5]))
    for name, value in {"input": x, "constant": b.array(np.float32([1, 2])), "weight": weight}.items():
        b.output(name, value)
    write_package(tmp_path / "a", b.finish(), opset=8)
    assert {tensor.origin for tensor in read_package(tmp_path / "a").function().outputs} == {"computed"}
    results = Simulator(tmp_path / "a").predict({"x": np.float32([1, 2])})
    np.testing.assert_array_equal(list(results.values()), [[1, 2]] * 3)


def test_an_fp16_parameter_stays_finite_and_nonzero(tmp_path):
    b = ProgramBuilder()
    x = b("layer_norm", x=b.input("x", "fp16", (4,)), axes=[0], epsilon=1e-12)
    b.output("y", b("clip", x=x, alpha=-1e9, beta=1e9))
    write_package(tmp_path / "a", b.finish(), opset=8)
    function = read_package(tmp_path / "a").function()
    norm, clip = function.operations
    assert function.array(norm.inputs["epsilon"][0]) == 2**-24
    assert function.array(clip.inputs["beta"][0]) == 65504


LETTERS = "ax_0/.:@ é名\n\\"
AWKWARD = ["x", "x_2", "x.2", "tensor", "tensor_", "0", "_0", "param_0", "relu_1", "y/z:0", "é", "a\nb", '"']


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(AWKWARD) | st.text(LETTERS, min_size=1), min_size=4, max_size=4, unique=True),
    st.text(LETTERS),
)
def test_any_names_lead_back_to_the_models_own(tmp_path_factory, names, node):
    b = ProgramBuilder()
    first, second = (b.input(name, "fp32", (1,)) for name in names[:2])
    b.set_node(node)
    b.output(names[2], b("add", x=b("relu", x=first), y=np.float32([1])))
    b.output(names[3], second)
    path = tmp_path_factory.mktemp("names") / "a"
    write_package(path, b.finish(), opset=8)

    simulator = Simulator(path)
    features = simulator.interface.inputs + simulator.interface.outputs
    assert [feature.source for feature in features] == names
    assert all(f.name == f.source for f in features if f.source in ("x", "x_2", "tensor_", "_0", "param_0"))
    assert set(simulator.interface.nodes.values()) == {node} - {""}
    results = simulator.predict({features[0].name: np.float32([2]), features[1].name: np.float32([5])})
    assert [results[feature.name].item() for feature in features[2:]] == [3, 5]


def test_the_metadata_carries_a_version(tmp_path):
    write_package(tmp_path / "a", product(ProgramBuilder().array(WEIGHT), 1), opset=8)
    metadata = read_package(tmp_path / "a").spec.description.metadata.userDefined[layout.METADATA_KEY]
    assert json.loads(metadata)["version"] == layout.FORMAT_VERSION
