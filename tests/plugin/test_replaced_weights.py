"""Weights that the user replaces through SessionOptions."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxruntime_ep_coreml as coreml
from harness import assert_close, assert_placed, make_model, open_reference, open_session, session_options

rng = np.random.default_rng(0)
X, OLD, NEW = rng.standard_normal((3, 32, 32), np.float32)
OLD_BIAS, NEW_BIAS = rng.standard_normal((2, 32), np.float32)
AFFINE = "(float[32,32] x) => (float[32,32] y) { h = MatMul(x, w)  s = Add(h, b)  y = Abs(s) }"


def affine():
    return make_model(AFFINE, initializers={"w": OLD, "b": OLD_BIAS})


def sharing(**arrays):
    """The settings, and the values that must outlive the session."""
    settings = session_options()
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()}
    for name, value in values.items():
        settings.add_initializer(name, value)
    return settings, values


def run(model, settings, backend, left=(), **feeds):
    session = open_session(model, settings, Backend=backend, CPUFallback=0)
    assert_placed(session, partitions=None, left=left)
    return session.run(None, {"x": X} | feeds)[0]


@pytest.mark.parametrize(
    "arrays", [{"w": NEW}, {"b": NEW_BIAS}, {"w": NEW, "b": NEW_BIAS}, {"unused": NEW}], ids="+".join
)
def test_add_initializer(backend, arrays):
    settings, _values = sharing(**arrays)
    expected = np.abs(X @ arrays.get("w", OLD) + arrays.get("b", OLD_BIAS))
    assert_close(run(affine(), settings, backend), expected)


def test_sessions_on_one_cache_keep_their_own_weights(backend):
    assert_close(run(affine(), session_options(), backend), np.abs(X @ OLD + OLD_BIAS))
    for weight in (NEW, -NEW):
        settings, _values = sharing(w=weight)
        assert_close(run(affine(), settings, backend), np.abs(X @ weight + OLD_BIAS))


def test_with_the_provider_added_to_the_settings_before_the_weight():
    name, options = coreml.provider(backend="CPU")
    settings, value = session_options(), ort.OrtValue.ortvalue_from_numpy(NEW)
    settings.add_provider_for_devices(
        [each for each in ort.get_ep_devices() if each.ep_name == name], options
    )
    settings.add_initializer("w", value)
    session = ort.InferenceSession(affine().SerializeToString(), settings)
    assert_placed(session)
    assert_close(session.run(None, {"x": X})[0], np.abs(X @ NEW + OLD_BIAS))


def test_a_replaced_value_that_decides_a_shape(backend):
    model = make_model(
        "(float[32,32] x) => (float[32,32] y) { r = Abs(x)  y = CumSum(r, axis) }",
        initializers={"axis": np.int64([0])},
    )
    settings, _values = sharing(axis=np.int64([1]))
    assert_close(run(model, settings, backend), np.abs(X).cumsum(1))


def test_a_replaced_filter_of_a_convolution(backend):
    old, new = rng.standard_normal((2, 16, 16, 3, 3), np.float32) / 8
    model = make_model(
        "(float[1,16,8,8] x) => (float[1,16,6,6] y) { y = Conv(x, w) }", initializers={"w": old}
    )
    settings, _values = sharing(w=new)
    x = X.reshape(1, 16, 8, 8)
    unchanged = make_model(
        "(float[1,16,8,8] x) => (float[1,16,6,6] y) { y = Conv(x, w) }", initializers={"w": new}
    )
    assert_close(run(model, settings, backend, x=x), open_reference(unchanged).run(None, {"x": x})[0])


@pytest.mark.parametrize("in_body", [False, True])
def test_a_replaced_weight_that_a_branch_reads(backend, in_body):
    model = make_model(
        """(float[32,32] x, bool c) => (float[32,32] y) { y = If(c) <
            then_branch = t () => (float[32,32] a) { a = MatMul(x, w) },
            else_branch = e () => (float[32,32] n) { n = MatMul(x, x) }> }""",
        initializers={"w": OLD},
    )
    if in_body:
        (branch,) = [each.g for each in model.graph.node[0].attribute if each.name == "then_branch"]
        branch.initializer.append(model.graph.initializer.pop())
    settings, _values = sharing(w=NEW)
    assert_close(run(model, settings, backend, left=["If"], c=np.array(True)), X @ NEW)


def test_a_replaced_default_of_an_input(backend):
    model = affine()
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, OLD.shape))
    settings, _values = sharing(w=NEW)
    assert_close(run(model, settings, backend), np.abs(X @ NEW + OLD_BIAS))
    assert_close(run(model, settings, backend, w=-NEW), np.abs(X @ -NEW + OLD_BIAS))


def test_add_external_initializers(backend, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(affine(), path, save_as_external_data=True, location="data", size_threshold=0)
    settings, values = session_options(), [ort.OrtValue.ortvalue_from_numpy(each) for each in (NEW, NEW_BIAS)]
    settings.add_external_initializers(["w", "b"], values)
    assert_close(run(path, settings, backend), np.abs(X @ NEW + NEW_BIAS))


def test_external_files_in_memory(backend, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(affine(), path, save_as_external_data=True, location="data", size_threshold=0)
    content = NEW.tobytes() + NEW_BIAS.tobytes()
    settings = session_options()
    settings.add_external_initializers_from_files_in_memory(["data"], [content], [len(content)])
    assert_close(run(path, settings, backend), np.abs(X @ NEW + NEW_BIAS))
