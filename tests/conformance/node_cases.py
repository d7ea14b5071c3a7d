"""Runs ONNX's own node tests through the provider with default session options, and says how each ended."""

import enum
import functools
import re
import warnings
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper

import onnxruntime_ep_coreml as coreml
from harness import assert_close, open_reference, open_session, placement, session_options
from harness.checking import STRICT
from harness.releases import newest_opset
from harness.stored_types import is_beyond_numpy, run_on_stored_types
from onnxruntime_ep_coreml._provider.session import core_session


class Verdict(enum.Enum):
    PASSED = "Passes, with every node on the provider"
    SHARED = "Passes, with some nodes left to ONNX Runtime"
    FOLDED = "ONNX Runtime folds every node away before the provider sees it"
    LEFT = "The provider takes no node"
    UNLOADABLE = "ONNX Runtime cannot load or run the model, with the provider or without"
    RANDOM = "Expects NumPy's random numbers; the types and shapes are right"
    DECLINED = "Ends with an error that an integer is beyond Core ML's int32"
    DISPUTED = "Disputed: matches ONNX Runtime, but not the case"
    WRONG = "Wrong"


# Cases whose expected outputs cannot be met, by name. They do not count, and must match ONNX Runtime.
DISPUTES = {
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "It counts the overhang of `ceil_mode` as padding."
    ),
    r"averagepool_1d_dilations_same_(upper|lower)": "ONNX Runtime pads as if there were no dilation.",
    r"dft_inverse(_opset19)?": "It expects, to 1e-7, rounding noise that only double precision reproduces.",
    r"hammingwindow(_symmetric)?": "Its coefficients are those of an opset that ONNX Runtime cannot load.",
    r"(logsoftmax|sce)_small_.*_expanded.*": "The graph rounds a sum just above 1 to 1.",
    r"cast(like)?_FLOAT(16)?_to_U?INT[24].*": "It expects 0 out of range, which is undefined.",
    r"attention_4d_causal_fp16(_expanded)?": "Rounding each step to fp16 moves an element two places.",
}


@dataclass(frozen=True)
class Outcome:
    name: str
    operator: str | None  # None for a function's body, which tests several at once
    verdict: Verdict
    detail: str
    runtime_passes: bool  # by itself


@functools.cache
def node_cases():
    """The cases, stamped with versions that this ONNX Runtime loads."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the cases overflow and divide by zero on purpose
        cases = collect_testcases(None)
    opset, ir_version = newest_versions()
    for case in cases:
        case.model.ir_version = min(case.model.ir_version, ir_version)
        for imported in case.model.opset_import:
            if not imported.domain:
                imported.version = min(imported.version, opset)
    return cases


def newest_versions():
    opset = newest_opset()
    return opset, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])


def as_array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def draws_random_numbers(case):
    return "bernoulli" in case.name or ("training_dropout" in case.name and "zero_ratio" not in case.name)


def compare(actual, expected, case):
    if expected is None:  # an empty optional
        assert actual is None
        return
    if isinstance(expected, list):
        for ours, theirs in zip(actual, expected, strict=True):
            compare(ours, as_array(theirs), case)
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if draws_random_numbers(case):
        return
    if expected.dtype.kind == "V" or expected.dtype.name.startswith("float8"):  # a type of ml_dtypes
        rtol = 2**-6 if expected.dtype.name == "bfloat16" else 0  # as ONNX's own runner has it
        np.testing.assert_allclose(np.float32(actual), np.float32(expected), rtol=rtol, atol=case.atol)
    elif expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=case.rtol, atol=case.atol)
    else:
        np.testing.assert_array_equal(actual, expected)


def run(session, case, inputs):
    graph = case.model.graph
    feeds = {declared.name: as_array(value) for declared, value in zip(graph.input, inputs, strict=True)}
    if any(map(is_beyond_numpy, [*graph.input, *graph.output])):
        return run_on_stored_types(session, feeds)
    return session.run(None, feeds)


def run_and_compare(session, case):
    for inputs, outputs in case.data_sets:
        compare(run(session, case, inputs), list(outputs), case)


def compare_with_runtime(session, case):
    reference = open_reference(case.model)
    for inputs, _ in case.data_sets:
        for ours, theirs in zip(run(session, case, inputs), run(reference, case, inputs), strict=True):
            is_single = ours.dtype in (np.float32, np.float64)
            assert_close(ours, theirs, atol=1e-6 * abs(theirs).max() if is_single else None)


def failure_of(function):
    """The text of what `function` raises, if anything. ONNX Runtime's exceptions share no base."""
    try:
        function()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def is_invalid(case):
    """Whether ONNX Runtime opens the model by itself, and then rejects its inputs."""
    if failure_of(lambda: open_reference(case.model)):
        return False
    return bool(failure_of(lambda: run(open_reference(case.model), case, case.data_sets[0][0])))


def judge(case, backend):
    settings = session_options(threads=1)
    try:
        session = open_session(case.model, settings, Backend=backend, **(STRICT if backend != "CPU" else {}))
    except Exception as error:
        # It is not our failure if ONNX Runtime lacks the operator, or a kernel for a node that we left.
        cannot_load = failure_of(lambda: open_reference(case.model))
        ours = not cannot_load or coreml.get_ep_name() in str(error)
        return (Verdict.WRONG if ours else Verdict.UNLOADABLE), str(error)
    found = placement(session)
    reasons = "; ".join(sorted({refusal["reason"] for refusal in core_session(session).refusals()}))
    if not found.partitions:
        return (Verdict.LEFT if found.left else Verdict.FOLDED), reasons
    failure = failure_of(lambda: run_and_compare(session, case))
    if not failure:
        if draws_random_numbers(case):
            return Verdict.RANDOM, ""
        return (Verdict.SHARED if found.left else Verdict.PASSED), reasons
    if failure.startswith("Fail:") and is_invalid(case):
        return Verdict.UNLOADABLE, failure
    if backend != "CPU" and "has a value beyond int32" in failure:
        return Verdict.DECLINED, failure
    for pattern, reason in DISPUTES.items():
        if re.fullmatch(f"test_{pattern}", case.name):
            failure = failure_of(lambda: compare_with_runtime(session, case))
            return (Verdict.WRONG, failure) if failure else (Verdict.DISPUTED, reason)
    return Verdict.WRONG, failure


@functools.cache
def runtime_passes(name):
    case = next(each for each in node_cases() if each.name == name)
    return not draws_random_numbers(case) and not failure_of(
        lambda: run_and_compare(open_reference(case.model), case)
    )


def run_case(case, backend):
    nodes = case.model.graph.node
    operator = nodes[0].op_type if len(nodes) == 1 and "expanded" not in case.name else None
    return Outcome(case.name, operator, *judge(case, backend), runtime_passes(case.name))
