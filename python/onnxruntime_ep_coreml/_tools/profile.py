"""Times the steps that the CPU back end runs, under the names of their ONNX nodes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from onnxruntime_ep_coreml._provider.session import native_session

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


@dataclass(frozen=True)
class Profile:
    """The steps of one run, by partition and then in order."""

    steps: tuple[StepTime, ...]

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)


def profile(session: onnxruntime.InferenceSession, feeds: Mapping[str, Any], runs: int = 5) -> Profile:
    """Run the session `runs` times and return the fastest run's steps. Nobody else may be running it."""
    native = native_session(session)
    profiles = []
    for _ in range(max(runs, 1)):
        native.start_profile()
        try:
            session.run(None, dict(feeds))
        finally:
            steps = native.finish_profile()
        profiles.append(Profile(tuple(StepTime(**step) for step in steps)))
    return min(profiles, key=lambda each: each.seconds)
