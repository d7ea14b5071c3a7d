"""Sessions that record where their nodes went, since ONNX Runtime falls back to its CPU in silence."""

import os
from dataclasses import dataclass

import onnx
import onnxruntime as ort

import onnxruntime_ep_coreml as coreml
from harness.models import make_model
from onnxruntime_ep_coreml._provider.session import core_session


def session_options(*, optimize=True, threads=2):
    """With `optimize=False`, the provider sees the nodes as they were written."""
    settings = ort.SessionOptions()
    settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    settings.intra_op_num_threads = threads
    settings.log_severity_level = 4  # errors arrive as exceptions
    # ASan cannot see the edges of tensors that ONNX Runtime carves from larger blocks.
    settings.enable_cpu_mem_arena = settings.enable_mem_pattern = "ASAN_OPTIONS" not in os.environ
    if not optimize:
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return settings


def _source(model):
    if isinstance(model, str) and "=>" in model:
        model = make_model(model)
    return model.SerializeToString() if isinstance(model, onnx.ModelProto) else model


def open_session(model, settings=None, **options):
    """Open text, a ModelProto, bytes or a path on the provider. The back end is CPU unless one is given."""
    name, parsed = coreml.provider(**options)
    providers = [(name, {"Backend": "CPU"} | parsed), "CPUExecutionProvider"]
    return ort.InferenceSession(_source(model), settings or session_options(), providers, enable_fallback=0)


def open_reference(model, settings=None):
    """Open the same on ONNX Runtime's CPU provider."""
    return ort.InferenceSession(
        _source(model), settings or session_options(threads=1), ["CPUExecutionProvider"]
    )


@dataclass(frozen=True)
class Placement:
    partitions: list[list[str]]  # the operator types in each of ours
    left: list[str]  # the operator types that other providers have, sorted


def placement(session):
    """Where the nodes went, by ONNX Runtime's own record."""
    partitions, left = [], []
    for subgraph in session.get_provider_graph_assignment_info():
        op_types = [node.op_type for node in subgraph.get_nodes()]
        if subgraph.ep_name == coreml.get_ep_name():
            partitions.append(op_types)
        else:
            left += op_types
    return Placement(partitions, sorted(left))


def assert_placed(session, partitions=1, left=()):
    """Assert the number of partitions, and that only nodes of the types in `left` stay with ONNX Runtime.

    `partitions=None` asks for at least one.
    """
    found = placement(session)
    reasons = [f"{r['node']} ({r['op_type']}): {r['reason']}" for r in core_session(session).refusals()]
    assert set(found.left) <= set(left), f"Nodes stayed with ONNX Runtime: {reasons or found.left}"
    count = len(found.partitions)
    assert count > 0 if partitions is None else count == partitions, f"The partitions are {found.partitions}"


def open_whole(model, settings=None, **options):
    """A session whose every node is in the provider's one partition."""
    session = open_session(model, settings, **options)
    assert_placed(session)
    return session
