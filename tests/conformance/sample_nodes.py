"""Nodes made from ONNX Runtime's schemas, to ask the builders what they take."""

import functools
import re

import onnx
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from onnxruntime_ep_coreml import _core

SCHEMAS = get_all_operator_schema()
OLDEST_OPSET = 7  # that ONNX Runtime guarantees to load
TYPES = {"float": 1, "int64": 7, "int32": 6, "uint8": 2, "int8": 3, "bool": 9, "int16": 5}
SAMPLES = {"INT": 1, "FLOAT": 1.0, "INTS": [1, 1], "FLOATS": [1.0, 1.0]}
# Where the default, or a sample of the right type, is not one that a builder takes.
VALUES = {
    "activation": "Relu",
    "block_size": 32,
    "do_rotary": 0,
    "equation": "i",
    "is_packed_batching": 0,
    "max_ngram_size": 2,
    "pads": [0, 0, 0, 0],
    "past_present_share_buffer": 0,
    "qkv_hidden_sizes": [1, 1, 1],
    "sampling_ratio": 1,
    "update_rule": "linear",
    ("Crop", "border"): [0, 0, 0, 0],
    ("TfIdfVectorizer", "mode"): "TF",
    ("TfIdfVectorizer", "ngram_counts"): [0],
    ("TfIdfVectorizer", "ngram_indexes"): [0, 1],
    ("TfIdfVectorizer", "pool_strings"): ["a"],
    ("DynamicQuantizeLSTM", "activations"): ["Sigmoid", "Tanh", "Tanh"],
    ("MatMulNBitsMlp", "activation"): "silu",
    ("BitShift", "direction"): "LEFT",
    ("CausalConvWithState", "activation"): "silu",
    ("VarlenCausalConvWithState", "activation"): "silu",
    ("GatedRMSNorm", "activation"): "silu",
    ("MRotaryEmbedding", "mrope_section"): [1, 1, 1],
    ("AttnLSTM", "activations"): ["Sigmoid", "Tanh", "Tanh"],
    ("GRU", "activations"): ["Sigmoid", "Tanh"],
    ("LSTM", "activations"): ["Sigmoid", "Tanh", "Tanh"],
}
# Attributes that a schema calls optional, and ONNX Runtime's kernel demands.
NEEDED = {
    "Crop": ["border"],
    "ImageScaler": ["bias"],
    "ParametricSoftplus": ["alpha", "beta"],
    "ScaledTanh": ["alpha", "beta"],
    "TfIdfVectorizer": ["pool_int64s"],
}
# Where the fewest inputs that the schema allows do not make a node.
INPUT_COUNTS = {"DecoderMaskedMultiHeadAttention": 3, "QLinearConcat": 5}
# These have no sample: they have bodies, sequences, sparse or constant inputs, or tensors as attributes.
WITHOUT_SAMPLE = r"If|Loop|Scan|(?!Reverse).*Sequence.*|Constant.*|com.microsoft.(Q?MoE|SparseToDenseMatMul)"


def sampled_operators():
    return sorted(name for name in _core.operator_names() if not re.fullmatch(WITHOUT_SAMPLE, name))


def full_name(schema):
    return f"{schema.domain}.{schema.name}" if schema.domain else schema.name


@functools.cache
def schemas_of(name):
    found = sorted((s for s in SCHEMAS if full_name(s) == name), key=lambda schema: schema.since_version)
    return [
        schema
        for schema, newer in zip(found, [*found[1:], None], strict=False)
        if not newer or newer.since_version > OLDEST_OPSET
    ]


def types_of(parameters, count):
    listed = [*parameters, *parameters[-1:] * count][:count]
    return [next(code for name, code in TYPES.items() if f"tensor({name})" in p.types) for p in listed]


def default_of(attribute):
    proto = onnx.AttributeProto.FromString(attribute._default_value)
    return onnx.helper.get_attribute_value(proto) if proto.type else None


def value_of(schema, attribute):
    candidates = [
        VALUES.get((schema.name, attribute.name)),
        VALUES.get(attribute.name),
        default_of(attribute),
        SAMPLES.get(attribute.type.name),
    ]
    return next(value for value in candidates if value is not None)


def usual_attributes(schema):
    """Those that every node has: the required ones, and those that ONNX Runtime fills in."""
    attributes = schema.attributes.values()
    needed = NEEDED.get(schema.name, ())
    return {
        a.name: value_of(schema, a)
        for a in attributes
        if a.required or a.name in needed or default_of(a) is not None
    }


def input_count(schema):
    return INPUT_COUNTS.get(schema.name, schema.min_input)
