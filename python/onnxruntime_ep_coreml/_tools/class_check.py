"""Finds out, without a run, whether a partition can be padded to size classes.

A session learns from its runs which sizes vary. Here, programs that are built at other sizes tell that.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from onnxruntime_ep_coreml import _core
from onnxruntime_ep_coreml._tools.partition import ClassCheck, Node, Port
from onnxruntime_ep_coreml._tools.survey import signature_of_run
from onnxruntime_ep_coreml.coreml.size_classes.choice import Chooser, Label, RefusedError
from onnxruntime_ep_coreml.coreml.size_classes.ladder import read_ladders
from onnxruntime_ep_coreml.coreml.size_classes.traffic import Sizes, Traffic

# These halve five times, as an image's sides must. None is a class's own size.
_GUESSES = (160, 1120)
_SHORT = 10  # for a model with a short position table
_MAX_COMPUTED = 2  # with more guesses at sizes that the model computes, a refusal may be the guess's fault
_MAX_RANK = 8  # a computed size this small is likelier to be a rank, as in NonZero's output, than a length
_BATCHES = (3, 1)
_GROWTH = (2, 32)
_MAX_PAIRS = 32


def _changed(sizes: Sizes, changes: Mapping[int, float]) -> Sizes:
    return tuple(changes.get(index, size) for index, size in enumerate(sizes))


class _Trial:
    def __init__(
        self, signature: _core.Signature, inputs: Sequence[Port], model_inputs: Collection[str]
    ) -> None:
        self._model_inputs = model_inputs
        self._signature, self.labels = signature, Label.of(signature)
        ports = {port.name: port for port in inputs}
        # The indices of the open sizes, by name. Those without one may differ from each other.
        self.groups: defaultdict[str, list[int]] = defaultdict(list)
        for index, label in enumerate(self.labels):
            port = ports[label.input]
            if label.axis is None:
                self.groups[label.input].append(index)
            elif not port.decides_shape and (port.shape is None or port.shape[label.axis] is None):
                self.groups[label.name or f"{label.input}[{label.axis}]"].append(index)

    def builds(self, sizes: Sizes) -> bool:
        with contextlib.suppress(RuntimeError):
            return bool(self._signature.build(sizes))
        return False

    def count_computed(self, settled: Collection[str]) -> int:
        """The open sizes that depend on the rest of the model."""
        inputs = ({self.labels[index].input for index in group} for group in self.groups.values())
        return sum(each.isdisjoint({*settled, *self._model_inputs}) for each in inputs)

    def bases(self, settled: Collection[str]) -> Iterator[Sizes]:
        """Sizes that the program takes. A second can pad where the first shrank to 1 inside the model."""
        found = []
        for size in _GUESSES:
            base = next(filter(self.builds, self._guesses(size, settled)), None)
            if base and base not in found:
                found.append(base)
                yield base
        if not found:
            yield from itertools.islice(filter(self.builds, self._guesses(_SHORT, settled)), 1)

    def varying(self, traffic: Traffic) -> tuple[str, ...]:
        columns = list(zip(*traffic.points, strict=True))
        return tuple(name for name, group in self.groups.items() if len(set(columns[group[0]])) > 1)

    def _guesses(self, size: int, settled: Collection[str]) -> Iterator[Sizes]:
        """Equal sizes suit most models. A decoder's mask, the sum of two others, is twice as long."""
        own = tuple(self._signature.sizes())
        groups = [[i for i in group if self.labels[i].input not in settled] for group in self.groups.values()]
        for batch in _BATCHES:
            equal = _changed(own, {i: batch if self._is_batch(i) else size for i in itertools.chain(*groups)})
            yield equal
            yield from (_changed(equal, {i: 2 * equal[i] for i in group}) for group in groups if group)

    def traffic_around(self, base: Sizes) -> Traffic:
        """Sizes grow alone, with all that equal them, or in pairs, as a cache does with its mask."""
        traffic, equal = Traffic([base]), defaultdict(list)
        groups = [group for group in self.groups.values() if any(self._may_vary(i, base[i]) for i in group)]
        for index in itertools.chain(*groups):
            equal[base[index]].append(index)
        pairs = itertools.islice(itertools.combinations(groups, 2), _MAX_PAIRS)
        for indices in (*groups, *equal.values(), *(a + b for a, b in pairs)):
            for growth in _GROWTH:
                sizes = _changed(base, {index: base[index] + growth for index in indices})
                if not Traffic(traffic.points).observe(sizes):
                    break
                if self.builds(sizes):
                    traffic.observe(sizes)
                    break
        return traffic

    def refusal(self, traffic: Traffic, option: str) -> str | None:
        """Each size is tried before and after it grows, since one of the two may need no padding."""
        chooser = Chooser(self.labels, read_ladders(option))
        base = traffic.points[0]
        grown = tuple(sum(each) - (len(each) - 1) * each[0] for each in zip(*traffic.points, strict=True))
        for sizes in (base, grown) if self.builds(grown) else traffic.points:
            try:
                if size_class := chooser.choose(self._signature, sizes, traffic.variables(sizes)):
                    size_class.pad(self._signature.build(sizes))
            except RefusedError as refusal:
                return str(refusal)
        return None

    def _may_vary(self, index: int, size: float) -> bool:
        return size > _MAX_RANK or self.labels[index].input in self._model_inputs

    def _is_batch(self, index: int) -> bool:
        label = self.labels[index]
        return label.axis == 0 and any(each.input == label.input and each.axis for each in self.labels)


def _signature(
    native: _core.Session, index: int, inputs: Sequence[Port], known: Mapping[str, tuple[int, ...]]
) -> _core.Signature:
    """With 1 for each size and value that is unknown. Raises ValueError if a rank is."""
    shapes = {
        port.name: [1 if size is None else size for size in port.shape]
        for port in inputs
        if port.shape is not None
    }
    shapes |= {name: list(shape) for name, shape in known.items()}
    # The elements of a longer list, such as a Reshape's target, cannot be guessed.
    values = {name: np.ones(shape) for name, shape in shapes.items() if set(shape) <= {1}}
    return native.signature(index, shapes, values)


def check_classes(
    native: _core.Session,
    index: int,
    nodes: Sequence[Node],
    inputs: Sequence[Port],
    model_inputs: Collection[str],
    known: dict[str, tuple[int, ...]],
) -> ClassCheck | None:
    """None if no size is open. It starts from the last run's shapes, or else from `known` or guessed ones.

    It adds the partition's outputs to `known`, whose ranks a later partition may not declare.
    """
    if not any(port.decides_shape or port.shape is None or None in port.shape for port in inputs):
        return None
    option = native.options().get("SizeClasses", "Auto")
    if option == "Off":
        return ClassCheck("off")
    runs = native.activity(index)["shapes"]
    try:
        if runs:
            signature = signature_of_run(native, index, [port.name for port in inputs], runs[0])
        else:
            signature = _signature(native, index, inputs, known)
    except ValueError:
        return ClassCheck("unknown")
    trial = _Trial(signature, inputs, model_inputs)
    settled = [port.name for port in inputs if runs or (port.name in known and not port.decides_shape)]
    is_wild_guess = trial.count_computed(settled) > _MAX_COMPUTED
    first = None
    for base in trial.bases(settled):
        known |= {port.name: port.value.shape for port in signature.build(base).program.outputs}
        traffic = trial.traffic_around(base)
        if not (varying := trial.varying(traffic)):
            continue
        if not (refusal := trial.refusal(traffic, option)):
            return ClassCheck("padded", varying)
        if is_wild_guess:
            break
        names = (each.name for each in nodes if refusal.startswith(f"{each.name}: "))
        node = max(names, key=len, default=None)
        first = first or ClassCheck("refused", varying, node, refusal.removeprefix(f"{node}: "))
    return first or ClassCheck("unknown")
