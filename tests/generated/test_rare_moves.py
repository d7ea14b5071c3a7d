"""Random forms of the operators that test_generated_graphs.py leaves to long runs."""

import collections
import contextlib

import pytest

from generated.growing import Graph, Unfit
from generated.trials import RARE, Trial, judge


@pytest.mark.parametrize("move", dict.fromkeys(RARE), ids=lambda move: move.__name__)
def test_random_forms_match_onnx_runtime(move):
    totals = collections.Counter()
    for seed in range(25):
        graph = Graph()
        graph.reseed(seed)
        with contextlib.suppress(Unfit):
            move(graph)
        if graph.results:
            case = graph.finish()
            trial = Trial(case.model, [case.feeds], max(each.tolerance for each in case.results))
            assert judge(trial, totals) is None, trial
    if not totals:
        pytest.skip("ONNX Runtime cannot run the operator here")
    assert totals["graphs on the CPU"] > 12
    assert not [name for name in totals if name.startswith("left")]
