"""What the provider made of a model: the ops of its program, and the kernels that ran."""

from harness.models import make_feeds, make_model
from harness.sessions import assert_placed, open_session, session_options
from onnxruntime_ep_coreml._provider.session import core_session
from onnxruntime_ep_coreml._tools.profile import profile


def _opened(model, **arguments):
    model = make_model(model, **arguments)
    session = open_session(model, session_options(optimize=False))
    assert_placed(session)
    return session, make_feeds(model)


def ops_of(model, **arguments):
    """The names of the MIL ops, without reshapes."""
    session, feeds = _opened(model, **arguments)
    program = core_session(session).program(0, {name: array.shape for name, array in feeds.items()})
    return [op.name for op in program.ops if op.name != "reshape"]


def kernels_of(model, **arguments):
    return [step.kernel for step in profile(*_opened(model, **arguments))]
