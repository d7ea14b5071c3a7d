"""Runs ONNX's own node tests through the provider and says how each ended."""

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
from onnxruntime_ep_coreml._provider.session import core_session


class Verdict(enum.Enum):
    PASSED = "Passes, with every node on the provider"
    SHARED = "Passes, with some nodes left to ONNX Runtime"
    LEFT = "The provider takes no node, or ONNX Runtime cannot load or feed the model"
    RANDOM = "Expects NumPy's random numbers; the types and shapes are right"
    DECLINED = "Ends with an error that an integer is beyond Core ML's int32"
    DISPUTED = "Disputed: matches ONNX Runtime, but not the case"
    WRONG = "Wrong"


# Cases whose expected outputs cannot be met, by name. They do not count, and must match ONNX Runtime.
DISPUTES = {
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "It counts the overhang of `ceil_mode` as padding."
    ),
    r"dft_inverse(_opset19)?": "It expects, to 1e-7, rounding noise that only double precision reproduces.",
    r"hammingwindow(_symmetric)?": "Its coefficients are those of an opset that ONNX Runtime cannot load.",
    r"logsoftmax_small_log_probability_float.*_expanded.*": "The graph rounds a sum just above 1 to 1.",
    r"attention_4d_causal_fp16(_expanded)?": "Rounding each step to fp16 moves an element two places.",
}


@dataclass(frozen=True)
class Outcome:
    name: str
    operator: str | None  # None for a function's body, which tests several at once
    verdict: Verdict
    detail: str = ""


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
    if isinstance(expected, list):
        for ours, theirs in zip(actual, expected, strict=True):
            compare(ours, as_array(theirs), case)
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if draws_random_numbers(case):
        return
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=case.rtol, atol=case.atol)
    else:
        np.testing.assert_array_equal(actual, expected)


def run(session, case, inputs):
    names = [value.name for value in case.model.graph.input]
    return session.run(None, {name: as_array(value) for name, value in zip(names, inputs, strict=True)})


def run_and_compare(session, case):
    for inputs, outputs in case.data_sets:
        compare(run(session, case, inputs), list(outputs), case)


def compare_with_runtime(session, case):
    reference = open_reference(case.model)
    for inputs, _ in case.data_sets:
        for ours, theirs in zip(run(session, case, inputs), run(reference, case, inputs), strict=True):
            assert_close(ours, theirs, atol=None if ours.dtype == np.float16 else 1e-6 * abs(theirs).max())


def failure_of(function):
    """The text of what `function` raises, if anything. ONNX Runtime's exceptions share no base."""
    try:
        function()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def judge(case, backend):
    settings = session_options(optimize=False, threads=1)
    try:
        session = open_session(case.model, settings, Backend=backend, **(STRICT if backend != "CPU" else {}))
    except Exception as error:
        # It is not our failure if ONNX Runtime lacks the operator, or a kernel for a node that we left.
        cannot_load = failure_of(lambda: open_reference(case.model, session_options(optimize=False)))
        ours = not cannot_load or coreml.get_ep_name() in str(error)
        return (Verdict.WRONG if ours else Verdict.LEFT), str(error)
    found = placement(session)
    reasons = "; ".join(sorted({refusal["reason"] for refusal in core_session(session).refusals()}))
    if not found.partitions:
        return Verdict.LEFT, reasons
    failure = failure_of(lambda: run_and_compare(session, case))
    if not failure:
        if draws_random_numbers(case):
            return Verdict.RANDOM, ""
        return (Verdict.SHARED if found.left else Verdict.PASSED), reasons
    if "can't be converted to MLDataType" in failure:  # Python cannot feed bfloat16
        return Verdict.LEFT, failure
    if backend != "CPU" and "has a value beyond int32" in failure:
        return Verdict.DECLINED, failure
    for pattern, reason in DISPUTES.items():
        if re.fullmatch(f"test_{pattern}", case.name):
            failure = failure_of(lambda: compare_with_runtime(session, case))
            return (Verdict.WRONG, failure) if failure else (Verdict.DISPUTED, reason)
    return Verdict.WRONG, failure


def run_case(case, backend):
    nodes = case.model.graph.node
    operator = nodes[0].op_type if len(nodes) == 1 and "expanded" not in case.name else None
    return Outcome(case.name, operator, *judge(case, backend))
