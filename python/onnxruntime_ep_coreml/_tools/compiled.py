"""What compiling ahead gives, and the session that checks it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from onnxruntime_ep_coreml._provider.registration import get_ep_name
from onnxruntime_ep_coreml._provider.session import Model
from onnxruntime_ep_coreml.coreml.status import ProgramStatus

if TYPE_CHECKING:
    import onnxruntime


@dataclass(frozen=True)
class CompiledProgram:
    """One partition at one shape or in one size class. It failed or was refused if `status.cause` is set."""

    partition: int
    shapes: dict[str, tuple[int, ...]]
    status: ProgramStatus
    sizes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of each range, those that it is for


def open_blocking(model: Model, options: Mapping[str, str]) -> "onnxruntime.InferenceSession":
    """The provider must be registered."""
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4  # errors arrive as exceptions
    source = model if isinstance(model, str | os.PathLike | bytes) else model.SerializeToString()
    providers = [(get_ep_name(), {**options, "CompileMode": "Blocking"}), "CPUExecutionProvider"]
    return onnxruntime.InferenceSession(source, settings, providers=providers, enable_fallback=0)
