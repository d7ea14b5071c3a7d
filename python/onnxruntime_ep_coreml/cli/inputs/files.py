"""Reads real inputs from NumPy's files, JSON, CSV and ONNX's test-data folders."""

import csv
import json
import math
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from onnxruntime_ep_coreml._model.file import Input, ModelFile, is_lfs_pointer
from onnxruntime_ep_coreml.cli.flags import listed, match_name
from onnxruntime_ep_coreml.cli.inputs.tables import read_table
from onnxruntime_ep_coreml.cli.terminal import BadInputError

Array = NDArray[Any]

# What np.savez, np.save and ONNX's test data call an array that has no name of its own.
_NUMBERED = re.compile(r"(?:arr|input)_(\d+)")
_DAMAGE = (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error, DecodeError)


def _read_tensor(path: Path) -> tuple[str, Array]:
    tensor = onnx.load_tensor(path, format="protobuf")
    return tensor.name, onnx.numpy_helper.to_array(tensor, str(path.parent))


def _sole_name(path: Path, model: ModelFile) -> str:
    """For an array that has a file to itself."""
    if len(model.required) == 1:
        return model.required[0].name
    try:
        return match_name(path.stem, model.inputs, "input", str(path))
    except BadInputError:
        names = listed([each.name for each in model.required])
        raise BadInputError(
            f"{path} does not say which input it is for. Name the file, a key or a column after: {names}."
        ) from None


def _read_json(text: str, path: Path, model: ModelFile) -> dict[str, Array]:
    found = json.loads(text)
    arrays = {}
    for name, value in (found if isinstance(found, dict) else {_sole_name(path, model): found}).items():
        kinds = set(map(type, np.array(value, object).reshape(-1)))
        if not (kinds <= {bool, int, float} or kinds == {str}):
            raise ValueError(f'"{name}" must hold only numbers or only strings, in lists of equal length')
        arrays[name] = np.array(value)
    return arrays


def _shaped(table: Array, each: Input) -> Array:
    """A table has two axes. Other ranks take its elements in order, where that leaves no choice."""
    if each.sizes is None or (len(each.sizes) == 2 and not each.is_fixed):
        return table
    sizes = [size if isinstance(size, int) else -1 for size in each.sizes]
    if sizes[:1] == [-1] and table.shape[1] == math.prod(sizes[1:]):  # a row for each sample
        return table.reshape(sizes)
    fits = table.size == math.prod(sizes) and (
        1 in table.shape or table.shape[1] in (sizes[-1], math.prod(sizes[1:]))
    )
    if (each.is_fixed and fits) or (sizes == [-1] and len(table) == 1):
        return table.reshape(sizes)
    return table


def _read_csv(text: str, path: Path, model: ModelFile) -> dict[str, Array]:
    """With several inputs, a column is for the input that it is named after."""
    header, columns = read_table(text)
    inputs = {name.casefold() for name in model.inputs}
    if len(model.required) > 1 and any(name.casefold() in inputs for name in header):
        names = [match_name(name, model.inputs, "input", str(path)) for name in header]
    else:
        names = [_sole_name(path, model)] * len(columns)
    tables: dict[str, list[Array]] = {}
    for name, column in zip(names, columns, strict=True):
        tables.setdefault(name, []).append(column)
    return {name: _shaped(np.stack(each, axis=1), model.inputs[name]) for name, each in tables.items()}


def _read_text(path: Path, model: ModelFile) -> dict[str, Array]:
    data, is_json = path.read_bytes(), path.suffix.lower() == ".json"
    try:
        # A table's headings may be in any code page, and its numbers are the same in all of them.
        text = data.decode(json.detect_encoding(data), "strict" if is_json else "replace")
        return (_read_json if is_json else _read_csv)(text, path, model)
    except BadInputError:
        raise
    except (ValueError, RecursionError, csv.Error) as error:
        raise BadInputError(f"Cannot read {path} as {'JSON' if is_json else 'a table'}: {error}.") from error


def _read_file(path: Path, model: ModelFile) -> dict[str, Array]:
    if is_lfs_pointer(path):
        raise BadInputError(f"{path} is a Git LFS pointer. Run `git lfs pull`.")
    suffix = path.suffix.lower()
    if suffix in (".json", ".csv", ".tsv", ".txt"):
        return _read_text(path, model)
    try:
        if suffix == ".pb":
            name, array = _read_tensor(path)
            return {name if name in model.inputs else path.stem: array}
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return {"arr_0" if len(model.required) == 1 else path.stem: loaded}
            arrays = {name: array for name, array in loaded.items() if isinstance(array, np.ndarray)}
            if loaded and not arrays:
                raise TypeError("another kind of zip archive, such as a workbook")
    except _DAMAGE as error:
        cause = "is damaged, or does not hold plain arrays"
        if suffix not in (".npz", ".npy", ".pb"):
            cause = "is not an .npz, .npy, .json, .csv or .pb file, which are those that --inputs reads"
        raise BadInputError(f"{path} {cause}. Save the inputs with numpy.savez(path, **feeds).") from error
    return arrays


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
