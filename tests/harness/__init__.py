"""What the tests share: models from text, sessions that cannot fall back unseen, and the comparison."""

from harness.checking import assert_close, check, reference_outputs
from harness.models import make_feeds, make_model
from harness.processes import run_python
from harness.sessions import (
    assert_placed,
    open_reference,
    open_session,
    open_whole,
    placement,
    session_options,
)

__all__ = [
    "assert_close",
    "assert_placed",
    "check",
    "make_feeds",
    "make_model",
    "open_reference",
    "open_session",
    "open_whole",
    "placement",
    "reference_outputs",
    "run_python",
    "session_options",
]
