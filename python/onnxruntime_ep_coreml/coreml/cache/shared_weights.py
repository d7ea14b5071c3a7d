"""Writes a package into the cache, linked to one weight file with the partition's other packages."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator
from pathlib import Path

from onnxruntime_ep_coreml import _core
from onnxruntime_ep_coreml.coreml.cache import storage
from onnxruntime_ep_coreml.coreml.cache.folder import BLOB_COUNT_BYTES, KEY_LENGTH, WEIGHT_FILE, Cache
from onnxruntime_ep_coreml.coreml.package.weights import WeightFile, belongs_in_file
from onnxruntime_ep_coreml.coreml.package.writer import write_package

_INDEX = "index.rec"
# Compiling copies the whole file, so one that is mostly other programs' constants is left to them.
_MAX_GROWTH = 2
_SLACK_BYTES = 1 << 20


def _key(constant: _core.Value) -> str:
    return f"{constant.dtype}:{math.prod(constant.shape)}:{_core.constant_digest(constant)}"


def _stored_constants(program: _core.Program, opset: int) -> Iterator[_core.Value]:
    for op in program.ops:
        for operand in op.operands.values():
            for value in operand if isinstance(operand, list) else [operand]:
                if value.identity is not None and belongs_in_file(value.dtype, value.shape, opset):
                    yield value


def _bytes(constant: _core.Value) -> int:
    bits = int("".join(filter(str.isdigit, constant.dtype)))
    return math.prod(constant.shape) * bits // 8


def write_shared(
    cache: Cache, package: Path, program: _core.Program, opset: int, family: str | None
) -> tuple[str, int]:
    """Returns the family, which names the weight file, and that file's present size.

    Without a family, the largest constant gives one: other processes will find the same. Constants are
    stored by digest, so a wrong guess costs space but never a result.
    """
    constants = {value.identity: value for value in _stored_constants(program, opset)}.values()
    if family is None:
        largest = max(constants, key=_bytes, default=None)
        name = package.name if largest is None else _key(largest)
        family = hashlib.sha256(name.encode()).hexdigest()[:KEY_LENGTH]
    folder = cache.weights_folder(family)
    path = folder / WEIGHT_FILE
    kept = storage.keep(folder)
    try:
        with storage.writing(folder):
            index = storage.read_record(folder / _INDEX)
            limit = _MAX_GROWTH * sum(map(_bytes, constants)) + _SLACK_BYTES
            if not index or index["bytes"] > limit or _state(path) != (index["bytes"], index["checksum"]):
                path.unlink(missing_ok=True)  # the packages that link to it keep it
                index = {"offsets": {}}
            (folder / _INDEX).unlink(missing_ok=True)
            weights = WeightFile(path, index["offsets"], _key)
            write_package(package, program, opset=opset, weights=weights)
            size, checksum = _state(path)
            storage.write_record(
                folder / _INDEX, {"offsets": weights.offsets, "bytes": size, "checksum": checksum}
            )
    finally:
        kept.release()
    return family, size


def _state(path: Path) -> tuple[int, int | None]:
    size = path.stat().st_size if path.exists() else 0
    return size, storage.checksum(path, BLOB_COUNT_BYTES, size)
