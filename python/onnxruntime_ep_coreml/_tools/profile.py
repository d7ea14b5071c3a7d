"""Times the steps that the CPU back end runs, under the names of their ONNX nodes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from onnxruntime_ep_coreml._provider.session import core_session

if TYPE_CHECKING:
    import onnxruntime


@dataclass(frozen=True)
class StepTime:
    """One run of a step. A fused step goes by one of its nodes."""

    partition: int
    node: str
    op_type: str
    kernel: str
    output: str  # its type and shape
    flops: int
    start: float  # seconds since its partition began to run
    seconds: float


def profile(session: onnxruntime.InferenceSession, feeds: Mapping[str, Any]) -> list[StepTime]:
    """Run the session once and return its steps, by partition and in order. Nobody else may be running it."""
    core = core_session(session)
    core.start_profile()
    try:
        session.run(None, dict(feeds))
    finally:
        steps = core.finish_profile()
    return [StepTime(**step) for step in steps]
