"""Apple's converter, given a program of ours, writes the same protobuf as our writer, field by field.

Only the order of the const ops and of the weight file may differ.
"""

from pathlib import Path

import numpy as np
import pytest

import onnxruntime_ep_coreml as coreml
from harness import make_model, open_reference
from harness.checking import load_with_coremltools
from onnxruntime_ep_coreml import _core
from onnxruntime_ep_coreml._selftest.programs import samples
from onnxruntime_ep_coreml.coreml.package import layout
from onnxruntime_ep_coreml.coreml.package.reader import read_package
from onnxruntime_ep_coreml.coreml.package.writer import write_package
from onnxruntime_ep_coreml.coreml.simulator.model import Simulator

SAMPLES = {sample.name: sample.program for sample in samples()}


def converted(path, destination):
    import coremltools as ct

    program = load_with_coremltools(path)
    program.skip_all_passes = True
    model = ct.convert(
        program,
        minimum_deployment_target=ct.target(read_package(path).spec.specificationVersion),
        compute_precision=ct.precision.FLOAT32,
        skip_model_load=True,
    )
    model.save(str(destination))
    return destination


def stored(path, value):
    """A constant's message; for a blob, with its record and data in place of the offset."""
    if not value.HasField("blobFileValue"):
        return value
    blobs, offset = Path(path, layout.WEIGHT_FILE).read_bytes(), value.blobFileValue.offset
    size, start = (int.from_bytes(blobs[offset + i : offset + i + 8], "little") for i in (8, 16))
    record = blobs[offset : offset + 16] + blobs[offset + 24 : offset + 32]
    return value.type, value.blobFileValue.fileName, record, blobs[start : start + size]


def operations(path, block):
    def bound(argument):
        return argument.name or stored(path, argument.value)

    return {
        op.outputs[0].name: {
            "type": op.type,
            "outputs": list(op.outputs),
            **{f"input {key}": list(map(bound, each.arguments)) for key, each in op.inputs.items()},
            **{f"attribute {key}": stored(path, each) for key, each in op.attributes.items()},
        }
        for op in block.operations
    }


def assert_same(*paths):
    specs, written = [read_package(path).spec for path in paths], []
    for path, spec in zip(paths, specs, strict=True):
        written.append({})
        for name, function in spec.mlProgram.functions.items():
            block = function.block_specializations[function.opset]
            written[-1] |= {(name, output): op for output, op in operations(path, block).items()}
            block.ClearField("operations")
        spec.description.ClearField("metadata")
        spec.mlProgram.ClearField("attributes")  # the converter's version
    ours, apples = written
    assert ours.keys() == apples.keys()
    for output, operation in ours.items():
        assert operation == apples[output]
    assert specs[0] == specs[1]


@pytest.mark.parametrize(("opset", "fp16"), [(7, False), (8, True)])
@pytest.mark.parametrize("name", SAMPLES)
def test_the_converter_writes_what_we_write(name, opset, fp16, tmp_path):
    path = tmp_path / "ours.mlpackage"
    legal = _core.legalise(SAMPLES[name], opset, fp16, for_export=True)
    write_package(path, legal, opset=opset, draw_noise=True)
    assert_same(path, converted(path, tmp_path / "apples.mlpackage"))


@pytest.mark.parametrize("target", ["macOS14", "macOS15"])
def test_edges_and_constants_of_each_type(target, tmp_path):
    types = {"float16": np.float16, "int64": np.int64, "int16": np.int16, "uint8": np.uint8, "bool": np.bool_}
    tables = {f"k_{name}": np.arange(12).astype(dtype) for name, dtype in types.items()}
    inputs, outputs = (", ".join(f"{name}[12] {edge}_{name}" for name in types) for edge in "xy")
    body = "  ".join(f"y_{name} = Where(x_bool, x_{name}, k_{name})" for name in types if name != "bool")
    model = make_model(
        f"({inputs}) => ({outputs}) {{ {body}  y_bool = Xor(x_bool, k_bool) }}", initializers=tables
    )
    path = Path(coreml.export(model, tmp_path / "ours.mlpackage", target=target).path)
    assert_same(path, converted(path, tmp_path / "apples.mlpackage"))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    random = np.random.default_rng(0)
    weights = {f"w{i}": random.standard_normal((64, 64), np.float32) / 8 for i in range(4)}
    layers = (f"p{i} = MatMul(x{i}, w{i})  q{i} = Transpose(p{i})  x{i + 1} = Elu(q{i})" for i in range(4))
    body = "  ".join(layers)
    model = make_model(f"(float[64,64] x0) => (float[64,64] x4) {{ {body} }}", initializers=weights)
    path = coreml.export(model, tmp_path_factory.mktemp("export") / "a.mlpackage", precision="Float32").path
    feeds = {"x0": random.standard_normal((64, 64), np.float32)}
    return str(path), feeds, open_reference(model).run(None, feeds)[0]


def test_apples_tools_can_quantise_an_export(exported, tmp_path):
    import coremltools as ct
    from coremltools.optimize import coreml as optimize

    source, feeds, expected = exported
    config = optimize.OptimizationConfig(optimize.OpLinearQuantizerConfig())
    smaller = optimize.linear_quantize_weights(ct.models.MLModel(source, skip_model_load=True), config)
    smaller.save(str(path := tmp_path / "smaller.mlpackage"))
    assert sum(op.kind.startswith("constexpr_") for op in read_package(path).function().operations) == 4
    np.testing.assert_allclose(Simulator(path).predict(feeds)["x4"], expected, atol=0.1)


def test_apples_tools_can_merge_exports(exported, tmp_path):
    from coremltools import utils

    source, feeds, expected = exported
    functions = utils.MultiFunctionDescriptor()
    for name in "fg":
        functions.add_function(source, "main", name)
    functions.default_function_name = "f"
    utils.save_multifunction(functions, str(path := tmp_path / "merged.mlpackage"))
    for name in "fg":
        np.testing.assert_allclose(Simulator(path, name).predict(feeds)["x4"], expected, atol=1e-4)


def test_several_functions_are_described_as_apple_describes_them(tmp_path):
    from coremltools import utils

    programs = {name: _core.legalise(SAMPLES[name], 8, for_export=True) for name in ("products", "windows")}
    functions = utils.MultiFunctionDescriptor()
    for name, program in programs.items():
        write_package(path := tmp_path / f"{name}.mlpackage", program, opset=8)
        functions.add_function(str(path), "main", name)
    functions.default_function_name = "products"
    utils.save_multifunction(functions, str(apples := tmp_path / "apples.mlpackage"))
    write_package(ours := tmp_path / "ours.mlpackage", programs, opset=8)
    assert_same(ours, apples)
