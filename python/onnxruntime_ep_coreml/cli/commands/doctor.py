"""`ort-coreml doctor`."""

import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime as ort

from onnxruntime_ep_coreml import _core
from onnxruntime_ep_coreml._provider.registration import get_library_path
from onnxruntime_ep_coreml._results import installed_version
from onnxruntime_ep_coreml._tools.report import report
from onnxruntime_ep_coreml.cli import flags
from onnxruntime_ep_coreml.cli.inputs.workload import (
    backend_of,
    open_session,
    session_settings,
    why_unavailable,
)
from onnxruntime_ep_coreml.cli.terminal import Status, byte_count, one_line, say, show_json, show_table
from onnxruntime_ep_coreml.coreml import settings
from onnxruntime_ep_coreml.coreml.cache.folder import Cache

_DISTRIBUTIONS = ("onnxruntime-ep-coreml", "onnx", "coremltools", "numpy")
_PROBE = '<ir_version: 8, opset_import: ["" : 17]> g (float[2,2] x) => (float[2,2] y) { y = MatMul(x, x) }'
_NOT_ON_CPU = "it is for Core ML, and Backend=Auto is the CPU back end here"
# The Core ML options that the Simulator obeys.
_SIMULATED = (
    "ModelCacheDirectory",
    "ModelCacheMaxBytes",
    "Target",
    "CompileMode",
    "VerifyFirstRun",
    "CPUFallback",
)


@dataclass(frozen=True)
class OptionSupport:
    key: str
    default: str
    values: list[str]  # empty for a path or a number
    unavailable: dict[str, str]  # the values that are errors here, and why
    no_effect: dict[str, str]  # the values that are accepted and do nothing here, and why


def _devices() -> list[str]:
    if not settings.has_core_ml():
        return []
    from coremltools.models.compute_device import MLComputeDevice

    kinds = (type(device).__name__ for device in MLComputeDevice.get_all_compute_devices())
    return [kind.removeprefix("ML").removesuffix("ComputeDevice") for kind in kinds]


def _option_support() -> Iterator[OptionSupport]:
    table = _core.option_table()
    defaults = {row["key"]: row["default"] for row in table}
    for row in table:
        key = row["key"]
        values = ["0", "1"] if row["kind"] == "flag" else list(row["choices"])
        unavailable = {value: why for value in values if (why := why_unavailable({key: value}))}
        no_effect = {}
        for value in (each for each in values or [""] if each not in unavailable):
            if not settings.has_core_ml():
                if row["core_ml_only"] or value == "Float16":
                    no_effect[value] = _NOT_ON_CPU
            elif value and (why := settings.resolve(defaults | {key: value}).ignored.get(key)):
                no_effect[value] = why
        yield OptionSupport(key, row["default"], values, unavailable, no_effect)


def _why_provider_fails() -> str | None:
    x = np.array([[1, 2], [3, 4]], np.float32)
    try:
        model = onnx.parser.parse_model(_PROBE).SerializeToString()
        session = open_session(model, {"Backend": "CPU"}, session_settings(1))
        right = np.array_equal(session.run(None, {"x": x})[0], x @ x)
        return None if right and report(session).partitions else "it did not compute a small product."
    except Exception as error:  # saying what is broken is the point
        return one_line(str(error))


def _cache_is_writable(cache: Cache) -> bool:
    nearest = next(each for each in (cache.directory, *cache.directory.parents) if each.exists())
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def _here(option: OptionSupport) -> str:
    if len(option.no_effect) == max(len(option.values), 1):
        return "only with Backend=Simulator" if option.key in _SIMULATED else "needs a Mac"
    limits = [f"no {value}" for value in option.unavailable]
    for value, why in option.no_effect.items():
        limits.append(f"{value} only with Backend=Simulator" if why == _NOT_ON_CPU else f"not {value}: {why}")
    return "; ".join(["works", *limits])


def doctor(as_json: flags.JsonFlag = False) -> Status:
    """Show versions, devices, the instruction set, and which options work here.

    Example: ort-coreml doctor --json
    """
    versions = {name: installed_version(name, "not installed") for name in _DISTRIBUTIONS}
    versions |= {"onnxruntime": ort.__version__, "python": platform.python_version()}
    cache, failure, options, devices = Cache(), _why_provider_fails(), list(_option_support()), _devices()
    writable = _cache_is_writable(cache)
    if as_json:
        show_json(
            {
                "versions": versions,
                "system": platform.platform(),
                "library": get_library_path(),
                "failure": failure,
                "instruction_set": _core.instruction_set(),
                "default_backend": backend_of({}),
                "core_ml_devices": devices,
                "cache": {"directory": cache.directory, "bytes": cache.size(), "writable": writable},
                "options": options,
            }
        )
    else:
        core_ml = ", ".join(devices) or f"none: {settings.why_no_core_ml()}"
        rows = [
            *versions.items(),
            ("System", platform.platform()),
            ("Library", get_library_path()),
            ("Instruction set", _core.instruction_set()),
            ("Default back end", backend_of({})),
            ("Core ML devices", core_ml),
            ("Cache", f"{cache.directory}, {byte_count(cache.size())}{'' if writable else ', not writable'}"),
        ]
        say("\n".join(f"{name:<23}{text}" for name, text in rows) + "\n")
        show_table(["Option", "Values", "Here"], [(o.key, ", ".join(o.values), _here(o)) for o in options])
        if failure:
            say(f"\nThe provider does not work: {failure}", "red")
        else:
            say("\nThe provider loads and computes.", "green")
    return Status.CHECK_FAILED if failure else Status.OK
