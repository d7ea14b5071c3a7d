"""The `ort-coreml` command."""

import os
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads it when it is imported
    from onnxruntime_ep_coreml.cli.app import dispatch

    return dispatch(arguments)
