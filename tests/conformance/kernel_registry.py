"""What ONNX Runtime's CPU provider has kernels for, and which of that the provider leaves to it."""

import collections
import functools
import re
from dataclasses import dataclass

from onnx import TensorProto
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

from conformance.sample_nodes import input_count, sampled_operators, schemas_of, types_of, usual_attributes
from onnxruntime_ep_coreml import _core

CONTRIB = "com.microsoft."
SIZED_BY_DATA = "The data decide the size of the output"
NO_BUILDER = "No builder yet"
RUNTIME_CODES = {"uint2": 24, "int2": 25, "float8e8m0": 26}  # where they are not ONNX's
# These are registered, but the kernel only raises an error.
NEVER_RUN = {"GRU": "double", "LSTM": "double", "com.microsoft.AttnLSTM": "double"}
# Why an operator has no builder, by a pattern of its name.
REASONS = {
    r"Compress|NonMaxSuppression|NonZero|(com.microsoft.)?Unique": SIZED_BY_DATA,
    r"com.microsoft.(.*Search|Sampling|BifurcationDetector|DynamicTimeWarping)": SIZED_BY_DATA,
    r"RegexFullMatch|String.*|com.microsoft.Tokenizer": "Strings",
    r"Optional.*": "Optionals",
    r"ai.onnx.ml..*": "`ai.onnx.ml`",
}


@dataclass(frozen=True)
class Kernel:
    name: str
    versions: range
    constraints: dict[str, list[str]]  # the element types for each of the schema's type variables

    @property
    def types(self):
        return {each for listed in self.constraints.values() for each in listed}


@functools.cache
def kernels():
    def elements(types):
        return [found[1] for each in types if (found := re.fullmatch(r"tensor\((\w+)\)", each))]

    return [
        Kernel(
            f"{each.domain}.{each.op_name}" if each.domain else each.op_name,
            range(each.version_range[0], each.version_range[1] + 1),
            {variable: elements(types) for variable, types in each.type_constraints.items()},
        )
        for each in get_all_opkernel_def()
        if each.provider == "CPUExecutionProvider"
    ]


def without_builder():
    """The operators that are left whole, by reason."""
    left = collections.defaultdict(list)
    for name in sorted({each.name for each in kernels()} - set(_core.operator_names())):
        reasons = (reason for pattern, reason in REASONS.items() if re.fullmatch(pattern, name))
        left[next(reasons, NO_BUILDER)].append(name)
    return left


def refusal_of(kernel, schema, variable, element):
    """For a node whose other type variables have the commonest type that the kernel allows."""

    code = RUNTIME_CODES.get(element) or TensorProto.DataType.Value(element.upper())

    def codes(parameters, count):
        listed = [*parameters, *parameters[-1:] * count][:count]
        return [
            code if each.typeStr == variable else usual
            for each, usual in zip(listed, types_of(parameters, count), strict=True)
        ]

    first = next((i for i, each in enumerate(schema.inputs) if each.typeStr == variable), -1)
    count = max(input_count(schema), first + 1)
    inputs, outputs = codes(schema.inputs, count), codes(schema.outputs, max(schema.min_output, 1))
    attributes = usual_attributes(schema)
    if "output_datatype" in attributes:
        attributes["output_datatype"] = outputs[0]
    if kernel.name == "BitCast":
        inputs[0] = outputs[0] = code
    return _core.refusal(schema.domain, schema.name, schema.since_version, inputs, outputs, attributes)


def in_general(reason):
    """Without the names of the sample."""
    reason = re.sub(r"\w+ is not supported for \w+", "the builder lacks the type", reason)
    return re.sub(r"its 4-bit input .* is not constant", "4-bit values that are not weights", reason)


def refused_types():
    """Of the operators that have a builder: for each reason, the operators and types that it refuses."""
    left = collections.defaultdict(lambda: collections.defaultdict(set))
    builders = set(sampled_operators())
    for kernel in (each for each in kernels() if each.name in builders):
        for schema in (each for each in schemas_of(kernel.name) if each.since_version in kernel.versions):
            for variable, elements in kernel.constraints.items():
                for element in set(elements) - {"string", NEVER_RUN.get(kernel.name)}:
                    if reason := refusal_of(kernel, schema, variable, element):
                        left[in_general(reason)][kernel.name].add(element)
    return left
