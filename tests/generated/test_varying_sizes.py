"""Random graphs at every size of a size class: the class program, with poison in its padding, against the
exact program, and that against ONNX Runtime. Some also run as packages on the Simulator.

ORT_COREML_GRAPHS sets the number of graphs and draws fresh ones; `make fuzz-sizes` does that.
ORT_COREML_FIRST_GRAPH sets the first seed, to see a failure again.
"""

import collections
import contextlib
import functools
import itertools
import os
import random
import re
import tempfile

import numpy as np
import pytest

from generated import layer_moves, pattern_moves, quantized_moves, size_moves, tensor_moves
from generated.arbitration import first_fault
from generated.growing import Unfit, is_near
from generated.varying import VaryingGraph
from harness import assert_placed, open_session, session_options
from harness.checking import STRICT, load_with_coremltools, packages_of
from harness.padding import proving, statuses_of
from onnxruntime_ep_coreml import _core

# A class is of one partition, so no node may stay with ONNX Runtime.
MOVES = [move for move in tensor_moves.MOVES if move is not tensor_moves.refused]
MOVES += layer_moves.MOVES + quantized_moves.MOVES + pattern_moves.MOVES + size_moves.MOVES
LONG_RUN = int(os.getenv("ORT_COREML_GRAPHS", "0"))
FIRST = int(os.getenv("ORT_COREML_FIRST_GRAPH", random.randrange(2**40) if LONG_RUN else 0))
SIMULATED = 20  # one graph in this many


def grow(seed):
    """A case for each size, or None if nothing computes on a varying input."""
    graph = VaryingGraph(seed)
    for _ in range(graph.integer(2, 6)):
        with contextlib.suppress(Unfit):
            graph.one_of(*MOVES)(graph)
    return graph.finish() if graph.meets_padding() else None


def open_simulator(model, cache, **options):
    settings = session_options(optimize=False, threads=1)
    return open_session(model, settings, Backend="Simulator", ModelCacheDirectory=cache, **options)


class PoisonedSession:
    """Gives the exact program's outputs, or those of the class program on the CPU kernels."""

    def __init__(self, model, cases, cache, proof):
        self.session, self.proof = open_simulator(model, cache), proof
        self.names = [output.name for output in model.graph.output]
        proof.learning = True
        for case in (*cases[:2], cases[-1]):
            self.session.run(None, case.feeds)
        proof.learning = False

    def both(self, feeds):
        self.proof.latest.clear()
        exact = self.session.run(None, feeds)
        return exact, [self.proof.latest.get(*pair) for pair in zip(self.names, exact, strict=True)]

    def run(self, _, feeds):
        return self.both(feeds)[1]


def judge(case, actual, expected, open_alike, label, totals):
    """Outputs that differ are wrong, unless every node is right for the operands that it was given."""
    pairs = zip(actual, expected, case.outputs, strict=True)
    if not all(is_near(np.asarray(a), e, output.tolerance) for a, e, output in pairs):
        fault = first_fault(case, actual, open_alike)
        assert not fault, f"{label}: {fault}\n{case}"
        totals[f"runs of {label} that rounding explains"] += 1


def prove(cases, cache, totals):
    """Returns the proof, after checking every size."""
    with proving() as proof:
        poisoned = PoisonedSession(cases[0].model, cases, cache, proof)
        assert_placed(poisoned.session, partitions=None)
        results = [poisoned.both(case.feeds) for case in cases]
    for case, (exact, padded) in zip(cases, results, strict=True):
        expected = [output.array for output in case.outputs]
        judge(case, exact, expected, open_session, "the exact program", totals)
        with proving() as tracing:
            open_poisoned = functools.partial(PoisonedSession, cases=cases, cache=cache, proof=tracing)
            judge(case, padded, exact, open_poisoned, "the class program", totals)
    return proof


def simulate(cases, cache, totals):
    """The cache has noted how the sizes vary, so the first run has its class."""
    open_alike = functools.partial(open_simulator, cache=cache, **STRICT)
    session = open_alike(cases[0].model)
    for case in cases:
        expected = [output.array for output in case.outputs]
        actual = session.run(None, case.feeds)
        judge(case, actual, expected, open_alike, "the package", totals)
    for package in packages_of(session):
        load_with_coremltools(package)
    totals["simulated graphs"] += 1
    totals["runs of class packages"] += sum(bool(status["size_class"]) for status in statuses_of(session))


def reason_of(refusal):
    """Without its node, shapes and numbers."""
    return re.sub(r" ?\w*\[.*?\]|\b\d+\b", "", refusal.split(": ", 1)[-1])


def test_size_classes_are_exact_on_generated_graphs():
    count, totals, reasons, faults = LONG_RUN or 120, collections.Counter(), collections.defaultdict(list), []
    graphs = ((seed, cases) for seed in itertools.count(FIRST) if (cases := grow(seed)))
    for seed, cases in itertools.islice(graphs, count):
        with tempfile.TemporaryDirectory() as cache:
            try:
                proof = prove(cases, cache, totals)
                if seed % SIMULATED == 0:
                    simulate(cases, cache, totals)
            except Exception as error:
                faults.append(f"seed {seed}: {type(error).__name__}: {error}")
                continue
        totals["padded runs"] += proof.smaller
        if proof.refusals or not proof.smaller:
            reasons[reason_of(proof.refusals[0]) if proof.refusals else "nothing was padded"].append(seed)
        else:
            totals["paired"] += 1
            totals["with one program"] += len(proof.programs) == 1
    print(f"{count} graphs from seed {FIRST}, {len(faults)} faults: {dict(totals)}")
    for reason, seeds in sorted(reasons.items(), key=lambda item: -len(item[1])):
        print(f"{len(seeds):5} {reason}, as for seed {seeds[0]}")
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)
    assert totals["paired"] >= 0.9 * count and totals["runs of class packages"] > 0


def test_the_proof_notices_a_missing_mask(monkeypatch, tmp_path):
    graph = VaryingGraph(0)
    graph.add("ReduceSum", graph.pool[0])
    hidden = _core.Fit.hidden
    monkeypatch.setattr(_core.Fit, "hidden", lambda fit: [b"\1" * len(each) for each in hidden(fit)])
    with pytest.raises(AssertionError, match="the class program"):
        prove(graph.finish(), str(tmp_path), collections.Counter())
