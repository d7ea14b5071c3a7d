"""One call switches sessions that other code creates."""

import gc
import weakref

import onnx
import onnxruntime as ort
import pytest
from onnxruntime import InferenceSession as ImportedEarly

import onnxruntime_ep_coreml as coreml
from harness import assert_placed, session_options
from harness.serving import Layer, finish_script, start_script

LAYER = Layer()
MODEL = LAYER.model.SerializeToString()
OURS, BUILT_IN, CPU = coreml.get_ep_name(), "CoreMLExecutionProvider", "CPUExecutionProvider"

pytestmark = pytest.mark.filterwarnings("error::onnxruntime_ep_coreml.CoreMLWarning", "error::UserWarning")


class Subclass(ort.InferenceSession):
    def __init__(self, model, settings, **keywords):
        super().__init__(path_or_bytes=model, sess_options=settings, **keywords)


def options_of(*arguments, **keywords):
    session = ort.InferenceSession(MODEL, session_options(), *arguments, **keywords)
    assert_placed(session)
    return coreml.report(session).options


@pytest.mark.parametrize("open_session", [ImportedEarly, Subclass])
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"providers": []},
        {"providers": [CPU]},
        {"providers": (BUILT_IN, CPU)},
        {"providers": [CPU, OURS]},
        {"providers": [(CPU, {"arena_extend_strategy": "kSameAsRequested"})]},
        {"providers": [CPU], "provider_options": [{}]},
    ],
)
def test_the_provider_goes_first_however_the_session_is_opened(open_session, keywords):
    with coreml.prefer() as preference:
        session = open_session(MODEL, session_options(), **keywords)
    assert session.get_providers() == [OURS, CPU] and preference.sessions == [session]
    assert_placed(session)
    LAYER.assert_right(session)
    assert coreml.report(session).partitions[0].counts.runs == 1


def test_it_ends_with_the_block_or_on_cancel_and_changes_no_argument():
    settings, providers = session_options(), [CPU]
    preference = coreml.prefer(precision="Float32")
    with pytest.raises(KeyError), coreml.prefer(target="iOS17") as inner:
        assert options_of() == {"Target": "iOS17"}
        raise KeyError
    assert coreml.report(ort.InferenceSession(MODEL, settings, providers)).options == {"Precision": "Float32"}
    preference.cancel()
    preference.cancel()
    assert ort.InferenceSession(MODEL, settings, providers).get_providers() == providers == [CPU]
    assert (len(preference.sessions), len(inner.sessions)) == (2, 1)


@pytest.mark.parametrize("name", [OURS, BUILT_IN])
def test_a_sessions_own_options_win(name):
    with coreml.prefer(ml_compute_units="CPUOnly", precision="Float32"):
        expected = {"MLComputeUnits": "CPUAndGPU", "Precision": "Float32"}
        assert options_of([(name, {"MLComputeUnits": "cpuandgpu"})]) == expected
        assert options_of([name], [{"MLComputeUnits": "CPUAndGPU"}]) == expected


def test_an_unknown_option_of_the_built_in_provider_does_not_stop_the_application():
    with coreml.prefer(), pytest.warns(coreml.CoreMLWarning, match='left out. Unknown option "flags"'):
        assert options_of([(BUILT_IN, {"flags": "1", "MLComputeUnits": "ALL"})]) == {"MLComputeUnits": "ALL"}


def test_a_wrong_option_raises_and_switches_nothing():
    with pytest.raises(ValueError, match='Did you mean "FastPrediction"'):
        coreml.prefer(specialization_strategy="Fast")
    assert ort.InferenceSession(MODEL, providers=[CPU]).get_providers() == [CPU]


def test_sessions_that_chose_devices_or_save_their_model_are_left_alone(tmp_path):
    chosen, saving = session_options(), session_options(optimize=False)
    chosen.add_provider_for_devices([each for each in ort.get_ep_devices() if each.ep_name == CPU], {})
    saving.optimized_model_filepath = str(tmp_path / "saved.onnx")
    with coreml.prefer() as preference:
        assert ort.InferenceSession(MODEL, chosen).get_providers() == [CPU]
        with pytest.warns(coreml.CoreMLWarning, match="saves its optimised model"):
            ort.InferenceSession(MODEL, saving, [CPU])
    assert preference.sessions == [] and len(onnx.load(tmp_path / "saved.onnx").graph.node) == 2


def test_explain_keeps_its_own_options():
    with coreml.prefer(require_static_input_shapes=True) as preference:
        assert len(coreml.explain(MODEL).partitions) == 1
    assert preference.sessions == []


def test_workers_that_start_meanwhile_prefer_it_too(tmp_path):
    script = """
        import multiprocessing, sys

        def work(label, *methods):
            import numpy as np, onnxruntime as ort
            import onnxruntime_ep_coreml as coreml

            session = ort.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
            session.run(None, {"x": np.ones((2, 16), np.float32)})
            found = coreml.get_ep_name() in session.get_providers() and coreml.report(session)
            print(label, found and (found.options, found.partitions[0].counts.runs), flush=True)
            for method in methods:
                start(method, "nested")

        def start(method, *arguments):
            worker = multiprocessing.get_context(method).Process(target=work, args=arguments)
            worker.start()
            worker.join()

        if __name__ == "__main__":
            import onnxruntime_ep_coreml as coreml

            start("forkserver", "before")
            with coreml.prefer(backend="CPU"):
                start("spawn", "spawned", "spawn")
                start("forkserver", "served")
            start("spawn", "after")
    """
    onnx.save(LAYER.model, tmp_path / "model.onnx")
    lines = finish_script(start_script(tmp_path, script, tmp_path / "model.onnx")).splitlines()
    preferring = [f"{label} ({{'Backend': 'CPU'}}, 1)" for label in ("spawned", "nested", "served")]
    assert lines == ["before False", *preferring, "after False"]


def test_a_session_per_call_does_not_pile_up():
    with coreml.prefer() as preference:
        held = ort.InferenceSession(MODEL, session_options(threads=1))
        opened = [weakref.ref(ort.InferenceSession(MODEL, session_options(threads=1))) for _ in range(20)]
    assert preference.sessions == [held, *(reference() for reference in opened[4:])]
    del preference
    gc.collect()
    assert not any(reference() for reference in opened)
