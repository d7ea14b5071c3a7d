"""Finds the node at which the provider's results leave ONNX Runtime's, by bisecting the graph.

Each probe cuts the model after one node. Making every value an output instead would undo the fusions and the
choices of precision that are under suspicion.
"""

import tempfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from onnxruntime_ep_coreml._model.file import bodies
from onnxruntime_ep_coreml.cli.inputs.workload import Workload
from onnxruntime_ep_coreml.cli.measure.agreement import error_of

_LARGEST_HALF = 65504
_MASKED = -5000  # exporters mask attention scores by adding -10000 or less


@dataclass(frozen=True)
class Divergence:
    """A node whose inputs are within the tolerance, and whose result is not."""

    node: str
    op_type: str
    error: float | None  # None if the provider failed
    failure: str | None
    input_error: float  # the largest among its inputs
    largest_value: float | None  # that ONNX Runtime reads or writes there

    @property
    def overflows_fp16(self) -> bool:
        return (self.largest_value or 0) > _LARGEST_HALF


@dataclass(frozen=True)
class _Probe:
    agrees: bool
    error: float | None = 0.0
    failure: str | None = None
    largest_value: float | None = None  # None unless the node gives floats


def _reads(node: onnx.NodeProto) -> set[str]:
    names = set(node.input)
    for body in bodies(node):
        names.update(name for inner in body.node for name in inner.input)
        names.update(output.name for output in body.output)
    return names - {""}


def _largest(values: list[Any]) -> float | None:
    floats = [value for value in values if isinstance(value, np.ndarray) and value.dtype.kind == "f"]
    return max((float(np.abs(each[np.isfinite(each)]).max(initial=0)) for each in floats), default=None)


def _unmasked_error(actual: Any, expected: Any) -> float:
    """Beside a masked score, any error in the others would look small."""
    if isinstance(expected, np.ndarray) and expected.dtype.kind == "f" and actual.shape == expected.shape:
        masked = (actual < _MASKED) & (expected < _MASKED)
        actual, expected = actual[~masked], expected[~masked]
    return error_of(actual, expected)


class _Search:
    def __init__(
        self, workload: Workload, options: Mapping[str, str], tolerance: float, show: Callable[[str], None]
    ) -> None:
        self._workload, self._options, self._tolerance, self._show = workload, options, tolerance, show
        self._nodes = list(workload.model.proto.graph.node)
        self._reads = [_reads(node) for node in self._nodes]
        self.producers = {name: i for i, node in enumerate(self._nodes) for name in node.output if name}
        self._probes: dict[int, _Probe] = {}
        # Most nodes of an export only compute shapes, and probing one of those rules out little.
        self._from_data: set[int] = set()
        for i, node in enumerate(self._nodes):
            reads_data = self._reads[i] & workload.feeds.keys() or self._from_data & set(self._parents(i))
            if reads_data and node.op_type not in ("Shape", "Size"):
                self._from_data.add(i)

    def _parents(self, index: int) -> list[int]:
        return sorted({self.producers[name] for name in self._reads[index] if name in self.producers})

    def _ancestors(self, index: int) -> set[int]:
        found: set[int] = set()
        pending = [index]
        while pending:
            new = set(self._parents(pending.pop())) - found
            found |= new
            pending += new
        return found

    def _name(self, index: int) -> str:
        node = self._nodes[index]
        return str(node.name or next(filter(None, node.output)))

    def _cut_after(self, index: int) -> onnx.ModelProto:
        whole = self._workload.model.proto
        kept = sorted(self._ancestors(index) | {index})
        read = set().union(*(self._reads[i] for i in kept))
        cut = onnx.ModelProto(
            ir_version=whole.ir_version, opset_import=whole.opset_import, functions=whole.functions
        )
        cut.graph.name = "cut"
        cut.graph.node.extend(self._nodes[i] for i in kept)
        cut.graph.input.extend(value for value in whole.graph.input if value.name in read)
        cut.graph.initializer.extend(tensor for tensor in whole.graph.initializer if tensor.name in read)
        cut.graph.sparse_initializer.extend(whole.graph.sparse_initializer)
        cut.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self._nodes[index].output if name)
        return cut

    def _compare(self, index: int) -> _Probe:
        model = self._cut_after(index)
        try:
            expected = self._workload.run_edited(model, None)
        except Exception:  # a value that cannot be an output, such as one of 4 bits
            return _Probe(agrees=True)
        try:
            with tempfile.TemporaryDirectory() as cache:  # probes must not evict the user's programs
                actual = self._workload.run_edited(model, {**self._options, "ModelCacheDirectory": cache})
        except Exception as failure:
            return _Probe(False, None, str(failure), _largest(expected))
        error = max(map(_unmasked_error, actual, expected))
        return _Probe(error <= self._tolerance, error, None, _largest(expected))

    def probe(self, index: int) -> _Probe:
        if index not in self._probes:
            self._show(f"Looking for the first node that diverges: {self._name(index)}")
            self._probes[index] = self._compare(index)
        return self._probes[index]

    def _bisect(self, bad: int) -> int:
        """Floats that agree are taken to clear all that leads to them. A shape that agrees clears nothing."""
        suspects = (self._ancestors(bad) & self._from_data) - self._probes.keys()
        while suspects:
            middle = sorted(suspects)[len(suspects) // 2]
            probe, before = self.probe(middle), self._ancestors(middle)
            if not probe.agrees:
                bad, suspects = middle, suspects & before
            elif probe.largest_value is not None:
                suspects -= before | {middle}
            else:
                suspects.remove(middle)
        return bad

    def origin(self, bad: int) -> Divergence:
        while True:
            bad = self._bisect(bad)
            parents = [i for i in self._parents(bad) if self._reads[i]]
            earlier = next((i for i in parents if not self.probe(i).agrees), None)
            if earlier is None:
                break
            bad = earlier
        own, inputs = self.probe(bad), [self.probe(i) for i in parents]
        fed = _largest([array for name, array in self._workload.feeds.items() if name in self._reads[bad]])
        values = [each for each in (fed, *(probe.largest_value for probe in (own, *inputs))) if each]
        return Divergence(
            node=self._name(bad),
            op_type=self._nodes[bad].op_type,
            error=own.error,
            failure=own.failure,
            input_error=max((probe.error or 0.0 for probe in inputs), default=0.0),
            largest_value=max(values, default=None),
        )


def find_divergence(
    workload: Workload,
    options: Mapping[str, str],
    outputs: Collection[str],
    tolerance: float,
    show: Callable[[str], None],
) -> Divergence | None:
    """Search what leads to `outputs`. None if each of them agrees when it is computed alone."""
    search = _Search(workload, options, tolerance, show)
    for index in sorted({search.producers[name] for name in outputs if name in search.producers}):
        if not search.probe(index).agrees:
            return search.origin(index)
    return None
