"""Options as a plain dictionary, in a session that may fall back to ONNX Runtime's CPU provider."""

import numpy as np
import onnxruntime as ort
import pytest

import onnxruntime_ep_coreml as coreml
from harness import assert_placed, make_model, open_session, session_options

RELU = "(float[N] x) => (float[N] y) { y = Relu(x) }"
CPU = "CPUExecutionProvider"


def open_plainly(text, options, before=()):
    coreml.register()
    providers = [*before, (coreml.get_ep_name(), options)]
    return ort.InferenceSession(make_model(text).SerializeToString(), session_options(), providers)


@pytest.mark.parametrize(
    "text",
    [
        RELU,
        "(string[N] x) => (string[N] y) { y = StringConcat(x, x) }",
        """(float[2] x, bool c) => (float[2] y) { y = If(c) <
            then_branch = t () => (float[2] a) { a = Abs(x) },
            else_branch = e () => (float[2] n) { n = Neg(x) }> }""",
    ],
    ids=["taken", "refused", "branches"],
)
@pytest.mark.parametrize(
    ("options", "meant"), [({"Precison": "Float16"}, "Precision"), ({"Precision": "Flaot16"}, "Float16")]
)
def test_a_misspelling_is_an_error(text, options, meant):
    with pytest.raises(Exception, match=f'Did you mean "{meant}"'):
        open_plainly(text, options)


def test_a_misspelling_behind_a_provider_that_takes_everything_is_an_error():
    with pytest.raises(Exception, match='Did you mean "Precision"'):
        open_plainly(RELU, {"Precison": "Float16"}, before=[CPU]).run(None, {"x": np.float32([1])})


def test_a_misspelling_in_set_providers_is_an_error():
    session = open_plainly(RELU, {"Backend": "CPU"})
    assert_placed(session)
    with pytest.raises(Exception, match='Did you mean "Backend"'):
        session.set_providers([(coreml.get_ep_name(), {"Backnd": "CPU"})])


def test_options_that_contradict_each_other_are_an_error():
    with pytest.raises(Exception, match="BFloat16 is for the CPU back end"):
        open_plainly(RELU, {"Backend": "Simulator", "Precision": "BFloat16"})


def test_requiring_static_shapes_warns_once_if_nothing_is_left():
    with pytest.warns(
        coreml.CoreMLWarning, match="RequireStaticInputShapes=1 leaves the whole model"
    ) as seen:
        session = open_session(RELU, RequireStaticInputShapes=1)
    assert len(seen) == 1
    assert_placed(session, partitions=0, left=["Relu"])


def test_requiring_static_shapes_is_quiet_if_a_node_is_taken(recwarn):
    text = "(float[N] x, float[4,4] z) => (float[N] y, float[4,4] t) { y = Relu(x)  t = MatMul(z, z) }"
    assert_placed(open_session(text, RequireStaticInputShapes=1), left=["Relu"])
    assert not recwarn
