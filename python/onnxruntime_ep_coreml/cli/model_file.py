"""A model's graph, and what it declares about its inputs."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from .._model_file import load_graph
from .terminal import BadInputError


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype[Any] | None  # None for a sequence, map or optional
    sizes: tuple[int | str | None, ...] | None  # numbers, names and unknowns; None if the rank is unknown
    has_default: bool

    @property
    def is_fixed(self) -> bool:
        return self.sizes is not None and all(isinstance(size, int) for size in self.sizes)

    @property
    def declared(self) -> str:
        return f"[{', '.join('?' if size is None else str(size) for size in self.sizes or ())}]"


@dataclass(frozen=True)
class ModelFile:
    path: Path
    proto: onnx.ModelProto  # without its external data
    inputs: dict[str, Input]

    @property
    def required(self) -> list[Input]:
        return [each for each in self.inputs.values() if not each.has_default]


def _size_of(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    return dim.dim_param if dim.dim_param not in ("", "?") else None


def _describe(value: onnx.ValueInfoProto, has_default: bool) -> Input:
    tensor = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
    sizes = tuple(map(_size_of, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Input(value.name, dtype, sizes, has_default)


def read_model(path: Path) -> ModelFile:
    path = path.expanduser()
    try:
        proto = load_graph(path)
    except ValueError as error:
        raise BadInputError(str(error)) from error
    defaults = {tensor.name for tensor in proto.graph.initializer}
    inputs = {value.name: _describe(value, value.name in defaults) for value in proto.graph.input}
    return ModelFile(path, proto, inputs)
