"""Runs a package as Core ML would, on the CPU back end: from its files, with fp16 rounding, as strictly.

It says nothing about the speed or the faults of Apple's own library.
"""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onnxruntime_ep_coreml import _core
from onnxruntime_ep_coreml._core import Program, Value
from onnxruntime_ep_coreml.coreml.package.building import ProgramBuilder
from onnxruntime_ep_coreml.coreml.package.conventions import NOISE
from onnxruntime_ep_coreml.coreml.package.layout import Feature, PackageError
from onnxruntime_ep_coreml.coreml.package.reader import (
    Function,
    Operation,
    Tensor,
    VerificationError,
    read_package,
)
from onnxruntime_ep_coreml.coreml.package.tensors import Array
from onnxruntime_ep_coreml.coreml.simulator.import_ops import add_op

_ACCEPTED = (np.float16, np.float32, np.float64, np.int32)  # rules L6 and L7


class Simulator:
    """Stands where coremltools' CompiledMLModel would. Threads may predict at the same time."""

    def __init__(self, path: Path, function: str | None = None) -> None:
        package = read_package(path)
        self.interface = package.interface(function)
        program = _Rebuilder(package.function(function), self.interface.nodes).program()
        self._inputs = [(port.name, port.value.shape, port.noise) for port in program.inputs]
        self._outputs = [port.name for port in program.outputs]
        fed = [(port.name, port.value.shape) for port in program.inputs if not port.noise]
        if fed != [(feature.name, feature.shape) for feature in self.interface.inputs]:
            raise VerificationError("M2", f"the description of {path} does not list its program's inputs")
        self._plan = _core.Plan(program, as_written=True)

    def predict(self, data: Mapping[str, Any]) -> dict[str, Array]:
        features = {feature.name: feature for feature in self.interface.inputs}
        if data.keys() != features.keys():
            raise RuntimeError(f"The model takes the features {list(features)}, but got {list(data)}.")
        arrays = [
            draw_noise(np.random.default_rng(), noise, shape)
            if noise
            else _accept(features[name], data[name])
            for name, shape, noise in self._inputs
        ]
        results = (y.astype(np.float32) if y.dtype == np.float16 else y for y in self._plan.run(arrays))
        return dict(zip(self._outputs, results, strict=True))


@functools.cache
def simulated_ops() -> dict[str, tuple[list[str], bool]]:
    """Every MIL op that a package of ours can hold, with its tensor operands and whether they are a list."""
    definitions = _core.op_definitions().items()
    ops = {
        name: (operands, variadic) for name, (operands, variadic, composite) in definitions if not composite
    }
    return ops | {f"random_{distribution}": ([], False) for distribution in NOISE}


def draw_noise(generator: np.random.Generator, distribution: str, shape: tuple[int, ...]) -> Array:
    return (generator.standard_normal if distribution == "normal" else generator.random)(shape, np.float32)


def _accept(feature: Feature, array: Any) -> Array:
    if not (isinstance(array, np.ndarray) and array.dtype in _ACCEPTED):
        raise RuntimeError(f"{feature.name}: value type not convertible. Pass an array of floats or int32.")
    if not (array.flags.writeable and array.flags.c_contiguous):
        raise RuntimeError(f"{feature.name}: value type not convertible. Pass a writable, contiguous array.")
    if array.shape != feature.shape:
        raise RuntimeError(
            f"{feature.name} has the shape {array.shape}, but the model takes {feature.shape}."
        )
    with np.errstate(over="ignore"):
        return array.astype(feature.dtype, copy=False)


class _Rebuilder:
    def __init__(self, function: Function, nodes: Mapping[str, str]) -> None:
        self._function = function
        self._nodes = nodes
        self._builder = ProgramBuilder()
        self._values: dict[Tensor, Value] = {}

    def program(self) -> Program:
        for tensor in self._function.inputs:
            self._values[tensor] = self._builder.input(tensor.name, tensor.dtype, tensor.shape)
        for operation in self._function.operations:
            name = operation.outputs[0].name
            self._builder.set_node(self._nodes.get(name, name))
            try:
                self._add(operation)
            except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
                raise PackageError(f"Cannot simulate {operation.kind} {name}: {error}") from error
        for tensor in self._function.outputs:
            self._builder.output(tensor.name, self._value(tensor))
        return self._builder.finish()

    def _add(self, operation: Operation) -> None:
        if operation.kind not in simulated_ops():
            raise PackageError("the op is not one that this library writes")
        operands, variadic = simulated_ops()[operation.kind]
        arguments: dict[str, Any] = {}
        for key, tensors in operation.inputs.items():
            if key in operands:
                values = [self._value(tensor) for tensor in tensors]
                arguments[key] = values if variadic else values[0]
            elif tensors[0].origin == "const":
                arguments[key] = self._function.array(tensors[0]).tolist()
            else:
                raise PackageError(f"its {key} is computed")
        results = add_op(self._builder, operation.kind, arguments)
        declared = [(tensor.dtype, tensor.shape) for tensor in operation.outputs]
        inferred = [(value.dtype, value.shape) for value in results]
        if declared != inferred:
            raise PackageError(f"it is declared as {declared}, but gives {inferred}")
        self._values.update(zip(operation.outputs, results, strict=True))

    def _value(self, tensor: Tensor) -> Value:
        if tensor not in self._values:
            self._values[tensor] = self._builder.array(self._function.array(tensor), tensor.dtype)
        return self._values[tensor]
