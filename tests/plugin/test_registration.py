import numpy as np
import onnxruntime as ort
import pytest

import onnxruntime_ep_coreml as coreml
from harness import assert_placed, make_model, open_reference, run_python, session_options

RELU = make_model("(float[2] x) => (float[2] y) { y = Relu(x) }").SerializeToString()


def assert_runs_here(session):
    assert_placed(session)
    np.testing.assert_array_equal(session.run(None, {"x": np.float32([-1, 2])})[0], [0, 2])


def devices():
    return [device for device in ort.get_ep_devices() if device.ep_name == coreml.get_ep_name()]


def test_registering_twice_gives_one_device():
    coreml.register()
    coreml.register()
    assert len(devices()) == 1


def test_a_plain_dictionary_reaches_the_provider():
    coreml.register()
    options = {"specializationstrategy": "fastprediction", "ProfileComputePlan": False, "Backend": "CPU"}
    session = ort.InferenceSession(RELU, session_options(), [(coreml.get_ep_name(), options)])
    assert_runs_here(session)
    assert coreml.report(session).options["SpecializationStrategy"] == "FastPrediction"


def test_a_wrong_dictionary_fails_the_session():
    coreml.register()
    with pytest.raises(Exception, match='Did you mean "Float16"'):
        providers = [(coreml.get_ep_name(), {"Precision": "Flot16"})]
        ort.InferenceSession(RELU, session_options(), providers, enable_fallback=0)


def test_selection_by_device():
    coreml.register()
    settings = session_options()
    settings.add_provider_for_devices(devices(), {"Backend": "Simulator"})
    session = ort.InferenceSession(RELU, settings)
    assert_runs_here(session)
    assert coreml.report(session).backend == "Simulator"


def test_off_a_mac_auto_is_the_cpu_and_core_ml_is_an_error(off_a_mac):
    assert coreml.report(ort.InferenceSession(RELU, providers=[coreml.provider()])).backend == "CPU"
    with pytest.raises(ValueError, match="Backend=CoreML .* macOS"):
        coreml.provider(backend="CoreML")


def test_an_older_runtime_is_told_to_upgrade(monkeypatch):
    monkeypatch.setattr(ort, "__version__", "1.25.1")
    with pytest.raises(RuntimeError, match=r"needs onnxruntime 1.26 or newer, but 1.25.1 is installed"):
        coreml.register()


def test_a_session_without_the_provider_has_no_report():
    with pytest.raises(ValueError, match="does not use CoreMLPluginExecutionProvider"):
        coreml.report(open_reference(RELU))


def test_the_cpu_back_end_does_not_import_coremltools():
    output = run_python(f"""
        import sys, numpy, onnxruntime, onnxruntime_ep_coreml as coreml
        session = onnxruntime.InferenceSession({RELU!r}, providers=[coreml.provider(backend="CPU")])
        session.run(None, dict(x=numpy.float32([-1, 2])))
        print(coreml.report(session).partitions[0].counts.runs, "coremltools" in sys.modules)
    """)
    assert output == "1 False"


def test_the_library_needs_none_of_the_python_package():
    output = run_python(f"""
        import numpy, onnxruntime as ort
        ort.register_execution_provider_library("any name", {coreml.get_library_path()!r})
        settings = ort.SessionOptions()
        settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        session = ort.InferenceSession({RELU!r}, settings, [{coreml.get_ep_name()!r}], enable_fallback=0)
        print(*session.run(None, dict(x=numpy.float32([-1, 2]))))
    """)
    assert output == "[0. 2.]"
