"""Our packages, loaded by coremltools and computed by Apple's own op definitions instead of our kernels."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import onnxruntime_ep_coreml as coreml
from benchmarks.zoo import MODELS
from harness import open_reference
from harness.checking import load_with_coremltools
from onnxruntime_ep_coreml import _core
from onnxruntime_ep_coreml._selftest.programs import samples
from onnxruntime_ep_coreml.coreml.package.writer import write_package
from onnxruntime_ep_coreml.coreml.simulator.model import Simulator


def numpy_max(x, axis, keepdims):
    """coremltools 9.0 passes `keepdims` as a numpy.bool, which NumPy refuses."""
    return np.max(x, axis=axis, keepdims=bool(keepdims))


def fold(path, feeds):
    """Adds every op again over constant inputs, so that coremltools infers its value where it can."""
    from coremltools.converters.mil.mil import Builder, Function
    from coremltools.converters.mil.mil.ops.defs.iOS15.reduction import reduce_max

    loaded = load_with_coremltools(path).functions["main"]
    maximum = mock.patch.object(reduce_max, "get_operator", return_value=numpy_max)
    with maximum, Function({}, opset_version=loaded.opset_version):
        values = {var: Builder.const(val=feeds[name]) for name, var in loaded.inputs.items()}

        def operand(var):
            return tuple(map(operand, var)) if isinstance(var, tuple | list) else values.get(var, var.val)

        for op in loaded.operations:
            if op.op_type != "const":
                results = getattr(Builder, op.op_type)(
                    **{key: operand(var) for key, var in op.inputs.items()}
                )
                values.update(
                    zip(op.outputs, results if isinstance(results, tuple | list) else [results], strict=True)
                )
        return {var.name: values[var].val for var in loaded.outputs}


@pytest.mark.parametrize("name", ["unary", "binary", "movement", "products"])
def test_the_simulator_agrees_with_apples_definitions(name, tmp_path):
    sample = next(each for each in samples() if each.name == name)
    write_package(tmp_path / "a", _core.legalise(sample.program, 7, for_export=True), opset=7)
    feeds = {port.name: array for port, array in zip(sample.program.inputs, sample.inputs, strict=True)}
    expected = fold(tmp_path / "a", feeds)
    for output, actual in Simulator(tmp_path / "a").predict(feeds).items():
        np.testing.assert_allclose(actual, expected[output], rtol=1e-4, atol=1e-5, err_msg=output)


def test_minilm_folds_to_onnx_runtimes_embeddings(tmp_path):
    model = MODELS["minilm"]
    feeds = next(each for each in model.feeds() if not each["attention_mask"].all())
    result = coreml.export(model.path(), tmp_path / "minilm", {name: x.shape for name, x in feeds.items()})
    folded = fold(result.path, {name: x.astype(np.int32) for name, x in feeds.items()})
    model.compare([folded["last_hidden_state"]], open_reference(model.path()).run(None, feeds))


@pytest.mark.zoo
def test_resnet50_loads_with_its_weights(tmp_path):
    model = MODELS["resnet50"]
    feeds = model.feeds()[0]
    result = coreml.export(model.path(), tmp_path / "resnet", {name: x.shape for name, x in feeds.items()})
    convolutions = load_with_coremltools(result.path).find_ops(op_type="conv")
    assert len(convolutions) == 53
    assert all(op.weight.val is not None for op in convolutions)
    outputs = Simulator(Path(result.path)).predict(feeds)
    model.compare(list(outputs.values()), open_reference(model.path()).run(None, feeds))
