"""What reaches coremltools' native library, on each version of macOS."""

import sys

import pytest

import onnxruntime_ep_coreml as coreml
from harness.serving import Layer, program

pytestmark = pytest.mark.filterwarnings("error::onnxruntime_ep_coreml.CoreMLWarning")

LAYER = Layer(rows=2)
FAST = {"specialization_strategy": "FastPrediction"}
LOW = {"allow_low_precision_accumulation_on_gpu": True}


def served(**options):
    session = LAYER.open(**options)
    LAYER.assert_right(session, atol=0.05)
    assert (program(session).runs, program(session).fallbacks) == (1, {})
    return session


def ignored(session):
    return coreml.report(session).ignored_options


@pytest.mark.parametrize("version", [(15, 0), (15, 6, 1), (26,)])
@pytest.mark.parametrize(
    ("options", "hints"),
    [
        ({}, {}),
        ({"specialization_strategy": "Default", "allow_low_precision_accumulation_on_gpu": False}, {}),
        (FAST, {"specializationStrategy": "FastPrediction"}),
        (LOW, {"allowLowPrecisionAccumulationOnGPU": "True"}),
        (
            FAST | LOW,
            {"specializationStrategy": "FastPrediction", "allowLowPrecisionAccumulationOnGPU": "True"},
        ),
    ],
)
def test_hints_reach_every_load(mac, version, options, hints):
    mac.version = version
    assert ignored(served(**options)) == {}
    assert [load["hints"] for load in mac.calls("load")] == [hints, hints]


@pytest.mark.parametrize("version", [(14, 0), (14, 4), (14, 7, 2)])
def test_hints_warn_once_before_macos_15_and_the_model_runs(mac, version):
    mac.version = version
    with pytest.warns(coreml.CoreMLWarning) as caught:
        session = served(**FAST, **LOW)
        LAYER.assert_right(session)
    reason = f"has no effect: it needs macOS 15.0, and this is 14.{version[1]}."
    assert [str(warning.message) for warning in caught] == [
        f"SpecializationStrategy=FastPrediction {reason}",
        f"AllowLowPrecisionAccumulationOnGPU=1 {reason}",
    ]
    assert ignored(session).keys() == {"SpecializationStrategy", "AllowLowPrecisionAccumulationOnGPU"}
    assert [load["hints"] for load in mac.calls("load")] == [{}, {}]


@pytest.mark.parametrize(
    ("units", "name", "precision", "fp16"),
    [
        ("ALL", "ALL", "Auto", False),
        ("ALL", "ALL", "Float16", True),
        ("CPUOnly", "CPU_ONLY", "Auto", False),
        ("CPUAndGPU", "CPU_AND_GPU", "Auto", False),
        ("CPUAndNeuralEngine", "CPU_AND_NE", "Auto", True),
        ("CPUAndNeuralEngine", "CPU_AND_NE", "Float32", False),
    ],
)
def test_compute_units_and_the_precision_that_they_imply(mac, empty_cache, units, name, precision, fp16):
    served(ml_compute_units=units, precision=precision)
    assert {load["units"] for load in mac.calls("load")} == {name}
    assert ("fp16" in empty_cache.entries()[0].description) == fp16


@pytest.mark.parametrize(
    ("version", "target", "specification"),
    [((14, 0), None, 8), ((15, 0), None, 9), ((26, 1), None, 9), ((15, 0), "iOS17", 8)],
)
def test_the_target_follows_the_system(mac, version, target, specification):
    mac.version = version
    served(target=target)
    assert [call["specification"] for call in mac.calls("compile")] == [specification]


def test_a_target_newer_than_the_system_is_lowered(mac):
    mac.version = (14, 5)
    with pytest.warns(coreml.CoreMLWarning, match="Target=macOS15 has no effect"):
        served(target="macOS15")


@pytest.mark.parametrize(("version", "in_child"), [((14, 4), False), ((15, 0), True)])
def test_the_compute_plan_is_logged_and_reported_by_node(mac, monkeypatch, caplog, version, in_child):
    mac.version = version
    monkeypatch.setattr(sys, "frozen", not in_child)
    session = served(profile_compute_plan=True, ml_compute_units="CPUAndGPU")
    plan = program(session).compute_plan
    assert [(op.node, op.device, op.cost) for op in plan.ops] == [
        ("product", "GPU", 0.75),
        ("rectifier", "CPU", 0.25),
    ]
    assert plan.totals == {"GPU": 0.75, "CPU": 0.25}
    for text in (caplog.text, str(coreml.report(session))):
        assert "rectifier (relu)" in text and "Total: GPU 75.0%, CPU 25.0%" in text
    assert [call["units"] for call in mac.calls("plan")] == ["CPU_AND_GPU"]


def test_a_plan_is_read_only_on_request_and_needs_no_new_compile(mac):
    assert program(served()).compute_plan is None
    assert mac.calls("plan") == []
    status = program(served(profile_compute_plan=True))
    assert status.cached and status.compute_plan.ops


def test_there_is_no_plan_before_macos_14_4(mac):
    mac.version = (14, 3)
    with pytest.warns(coreml.CoreMLWarning, match="ProfileComputePlan=1 has no effect: it needs macOS 14.4"):
        plan = program(served(profile_compute_plan=True)).compute_plan
    assert plan.ops == () and "14.4" in plan.unavailable
    assert mac.calls("plan") == []


def test_a_plan_that_fails_costs_only_the_plan(mac):
    mac.spoil("plan", "fail")
    assert "Failed to plan" in program(served(profile_compute_plan=True)).compute_plan.unavailable


def test_the_simulator_invents_no_plan_and_lists_what_it_ignores(caplog):
    session = served(backend="Simulator", profile_compute_plan=True, ml_compute_units="CPUOnly", **FAST)
    assert program(session).compute_plan.ops == ()
    assert "No compute plan is available: the Simulator has no Apple devices" in caplog.text
    assert ignored(session).keys() == {"ProfileComputePlan", "MLComputeUnits", "SpecializationStrategy"}
