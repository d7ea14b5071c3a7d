"""Reads a model's graph and the types of its inputs, or says what is wrong with its files."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from .flags import listed
from .terminal import BadInputError

_LFS_POINTER = b"version https://git-lfs"
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint or an .npz",
    b"\x1f\x8b": "a gzip archive",
    b"<": "a web page; download the raw file instead",
}
_LARGEST_PROTOBUF = 2**31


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


def bodies(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """The graphs inside an If, Loop or Scan, at every depth."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
            for inner in attribute.g.node:
                yield from bodies(inner)


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)


def refuse_lfs_pointer(path: Path) -> None:
    if _start_of(path).startswith(_LFS_POINTER):
        raise BadInputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


def _check_is_file(path: Path) -> None:
    if path.suffix in (".mlpackage", ".mlmodelc", ".mlmodel"):
        raise BadInputError(f"{path} is a Core ML model. Give the .onnx file that it was made from.")
    if path.is_dir():
        inside = sorted(str(each) for pattern in ("*.onnx", "*/*.onnx") for each in path.glob(pattern))
        advice = f"Give one of: {listed(inside)}." if inside else "Give an .onnx file."
        raise BadInputError(f"{path} is a folder, not a model. {advice}")
    if not path.exists():
        raise BadInputError(f"The model {path} does not exist.")
    if not path.is_file():
        raise BadInputError(f"{path} is not a regular file. Save the model to one first.")
    if path.stat().st_size == 0:
        raise BadInputError(f"{path} is empty. Download or export it again.")
    refuse_lfs_pointer(path)
    if path.stat().st_size >= _LARGEST_PROTOBUF:
        raise BadInputError(f"{path} is not an ONNX model: those are under 2 GiB, with the rest beside them.")


def _parse(path: Path) -> onnx.ModelProto:
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        proto = onnx.ModelProto()
    if proto.HasField("graph") and proto.opset_import:
        return proto
    for magic, kind in _OTHER_FORMATS.items():
        if _start_of(path).lstrip().startswith(magic):
            raise BadInputError(f"{path} is not an ONNX model. It looks like {kind}.")
    raise BadInputError(f"{path} is truncated, or is not an ONNX model. Download or export it again.")


def _check_external_data(path: Path, graph: onnx.GraphProto) -> None:
    needed: dict[Path, int] = {}
    for each in (graph, *(body for node in graph.node for body in bodies(node))):
        for tensor in filter(onnx.external_data_helper.uses_external_data, each.initializer):
            where = onnx.external_data_helper.ExternalDataInfo(tensor)
            file = path.parent / where.location
            needed[file] = max(needed.get(file, 0), (where.offset or 0) + (where.length or 0))
    for file, size in needed.items():
        if not file.is_file():
            raise BadInputError(f"{path} keeps its weights in {file}, which is missing. Copy it there.")
        refuse_lfs_pointer(file)
        if (found := file.stat().st_size) < size:
            raise BadInputError(f"{file} is truncated: it has {found:,} bytes, and {path} needs {size:,}.")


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
        _check_is_file(path)
        proto = _parse(path)
        _check_external_data(path, proto.graph)
    except OSError as error:
        raise BadInputError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    defaults = {tensor.name for tensor in proto.graph.initializer}
    inputs = {value.name: _describe(value, value.name in defaults) for value in proto.graph.input}
    return ModelFile(path, proto, inputs)
