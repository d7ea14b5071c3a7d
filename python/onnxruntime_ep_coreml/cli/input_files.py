"""Reads real inputs from NumPy's files and from ONNX's test-data folders."""

from __future__ import annotations

import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from .._model_file import is_lfs_pointer
from .flags import match_name
from .model_file import ModelFile
from .terminal import BadInputError

Array = NDArray[Any]

# What np.savez, np.save and ONNX's test data call an array that has no name of its own.
_NUMBERED = re.compile(r"(?:arr|input)_(\d+)")
_DAMAGE = (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error, DecodeError)


def _read_tensor(path: Path) -> tuple[str, Array]:
    tensor = onnx.load_tensor(path, format="protobuf")
    return tensor.name, onnx.numpy_helper.to_array(tensor, str(path.parent))


def _read_file(path: Path, model: ModelFile) -> dict[str, Array]:
    if is_lfs_pointer(path):
        raise BadInputError(f"{path} is a Git LFS pointer. Run `git lfs pull`.")
    try:
        if path.suffix.lower() == ".pb":
            name, array = _read_tensor(path)
            return {name if name in model.inputs else path.stem: array}
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return {"arr_0" if len(model.required) == 1 else path.stem: loaded}
            return {name: array for name, array in loaded.items() if isinstance(array, np.ndarray)}
    except _DAMAGE as error:
        raise BadInputError(
            f"{path} is damaged, or does not hold plain arrays. Save the inputs with "
            "numpy.savez(path, **feeds)."
        ) from error


def _read_folder(folder: Path, model: ModelFile) -> dict[str, Array]:
    for each in (folder, *sorted(folder.glob("test_data_set_*"))):
        if files := sorted(each.glob("input_*.pb")):
            return {name: array for file in files for name, array in _read_file(file, model).items()}
    raise BadInputError(f"{folder} has no input_0.pb, so it is not an ONNX test-data folder.")


def _input_named(name: str, model: ModelFile, path: Path) -> str:
    numbered = _NUMBERED.fullmatch(name)
    if name not in model.inputs and numbered and int(numbered[1]) < len(model.required):
        return model.required[int(numbered[1])].name
    return match_name(name, model.inputs, "input", str(path))


def read_inputs(path: Path, model: ModelFile) -> dict[str, Array]:
    """The arrays by input, as they were saved."""
    path = path.expanduser()
    try:
        arrays = _read_folder(path, model) if path.is_dir() else _read_file(path, model)
    except OSError as error:
        raise BadInputError(f"Cannot read the inputs {error.filename or path}: {error.strerror}.") from error
    if not arrays:
        raise BadInputError(f"{path} holds no arrays. Save the inputs with numpy.savez(path, **feeds).")
    return {_input_named(name, model, path): array for name, array in arrays.items()}
