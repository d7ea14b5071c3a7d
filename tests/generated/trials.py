"""One seed's trials: a grown graph and its variations, each on the provider against ONNX Runtime."""

import contextlib
import functools
import random
import re
import tempfile
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper

from generated import (
    contrib_moves,
    form_moves,
    fusion_moves,
    gate_moves,
    layer_moves,
    layout_moves,
    pattern_moves,
    quantized_moves,
    tensor_moves,
)
from generated.arbitration import first_fault, forbidden_operator
from generated.enclosing import CONTROL_FLOW
from generated.growing import TOLERANCE, Case, Graph, Tensor, Unfit, is_near
from generated.non_finite import is_spoilt
from generated.unrolling import unrolled
from generated.variations import NEAR_MISSES, Draft, resized_feeds
from harness import open_reference, open_session, placement, session_options
from harness.checking import STRICT
from harness.releases import released_before
from onnxruntime_ep_coreml import _core
from onnxruntime_ep_coreml._provider.session import core_session

FUSED = pattern_moves.MOVES + quantized_moves.MOVES + fusion_moves.MOVES
RARE = contrib_moves.MOVES + form_moves.MOVES + gate_moves.MOVES + layout_moves.MOVES
MOVES = tensor_moves.MOVES + layer_moves.MOVES + 2 * FUSED + RARE
PASSES = sorted(_core.optional_passes())
CHANGES = NEAR_MISSES + ([] if released_before(1, 27) else CONTROL_FLOW)
VARIATIONS = 60  # attempts for each grown graph
LEVELS = [ort.GraphOptimizationLevel.ORT_ENABLE_BASIC, ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED]
OPTIMISED = 0.06  # of the graphs
SIMULATED = 50  # one graph in this many runs on the Simulator too, which takes ten times as long
# ONNX Runtime does not check these, and goes past its buffers, which can crash whatever runs next.
OVERRUNS = ["(Inverse): the matrices must be square", "(WordConvEmbedding): its weight has no channel"]
GUARDED = re.compile("the Simulator cannot serve this run: .*NaN or infinity")
PLAIN = session_options(optimize=False, threads=1)
PLAIN.enable_cpu_mem_arena = PLAIN.enable_mem_pattern = False  # they pay only over many runs


@dataclass
class Trial:
    model: onnx.ModelProto
    runs: list[dict[str, np.ndarray]]  # the feeds for one session, in turn
    tolerance: float
    backend: str = "CPU"
    threads: int = 1
    disabled: str = ""  # passes
    changes: list[str] = field(default_factory=list)

    def open(self, model, cache):
        options = STRICT | {"ModelCacheDirectory": cache} if self.backend == "Simulator" else {}
        settings = session_options(optimize=False, threads=self.threads)
        settings.enable_cpu_mem_arena = settings.enable_mem_pattern = False
        return open_session(model, settings, Backend=self.backend, **options)

    def __repr__(self):
        shapes = [{name: array.shape for name, array in feeds.items()} for feeds in self.runs]
        how = f"{self.backend}, threads={self.threads}, without [{self.disabled}]"
        return f"{onnx.printer.to_text(self.model)}\non {how}, with inputs of shapes {shapes}"


def attempt(function):
    """Its result and None, or None and what it raised. ONNX Runtime's exceptions share no base."""
    try:
        return function(), None
    except Exception as error:
        return None, f"{type(error).__name__}: {error}"


def reference_of(model):
    return open_reference(model, PLAIN)


def case_of(trial, feeds):
    """With ONNX Runtime's result for every value."""
    model = onnx.ModelProto()
    model.CopyFrom(trial.model)
    names = [name for node in model.graph.node for name in node.output if name]
    names += [each.name for each in model.graph.output if each.name not in names]  # folded by the optimiser
    model.graph.ClearField("output")
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    arrays = reference_of(model).run(None, feeds)
    results = {name: Tensor(name, x, (x, x), trial.tolerance) for name, x in zip(names, arrays, strict=True)}
    return Case(
        trial.model, feeds, [results[each.name] for each in trial.model.graph.output], list(results.values())
    )


def unrolled_case_of(trial, feeds):
    model = unrolled(trial.model, lambda model: case_of(replace(trial, model=model), feeds).values)
    return case_of(replace(trial, model=model), feeds)


@contextlib.contextmanager
def environment_of(trial):
    """Gives the folder for packages."""
    with contextlib.ExitStack() as stack:
        if trial.disabled:
            stack.enter_context(pytest.MonkeyPatch.context()).setenv(
                "ORT_COREML_DISABLE_PASSES", trial.disabled
            )
        yield stack.enter_context(tempfile.TemporaryDirectory()) if trial.backend == "Simulator" else None


def difference(trial, feeds, actual, expected, cache, totals):
    """What is wrong with the results of one run, or None."""
    totals["runs"] += 1
    if all(is_near(a, e, trial.tolerance) for a, e in zip(actual, expected, strict=True)):
        return None
    open_alike = functools.partial(trial.open, cache=cache)
    fault, error = attempt(lambda: first_fault(unrolled_case_of(trial, feeds), actual, open_alike))
    totals["runs that rounding explains"] += not (fault or error)
    return f"The results differ, and could not be judged: {error}" if error else fault


def needless(error, trial, feeds, totals):
    """The provider's error, unless the graph deserves it. Such a graph is not counted."""
    if GUARDED.search(error) and any(map(is_spoilt, unrolled_case_of(trial, feeds).values.values())):
        totals["runs that the Simulator's guard declines"] += 1
        return None
    operator, _ = attempt(lambda: forbidden_operator(lambda: unrolled_case_of(trial, feeds), error))
    if not operator:
        return error
    totals[f"errors for a node that ONNX forbids: {operator}"] += 1
    return None


def judge(trial, totals, announce=lambda who: None):
    """What is wrong, or None. `announce` is told who runs next, in case that one crashes."""
    source = trial.model.SerializeToString()
    announce("ONNX Runtime")
    reference, _ = attempt(lambda: reference_of(source))
    if not reference:
        totals["invalid"] += 1
        return None
    valid = 0
    with environment_of(trial) as cache:
        announce("the provider")
        session, error = attempt(lambda: trial.open(source, cache))
        # Feeds that ONNX Runtime rejects may give any result or error, but must not crash or spoil the next.
        for feeds in trial.runs:
            announce("the provider")
            actual, error = (
                attempt(lambda feeds=feeds: session.run(None, feeds)) if session else (None, error)
            )
            if error and any(each in error for each in OVERRUNS):
                continue
            announce("ONNX Runtime")
            expected, _ = attempt(lambda feeds=feeds: reference.run(None, feeds))
            if expected is None:
                continue
            announce("the provider")
            valid += 1
            if error:
                return needless(error, trial, feeds, totals)
            if fault := difference(trial, feeds, actual, expected, cache, totals):
                return fault
    if not valid:
        totals["invalid"] += 1
    elif not (found := placement(session)).partitions:
        totals["left to ONNX Runtime"] += 1
    else:
        totals[f"graphs on the {trial.backend}"] += 1
        totals.update(f"with {change}" for change in set(trial.changes))
        totals["with other sizes"] += valid > 1
        if found.left:
            totals.update(
                {
                    f"left on the {trial.backend}: {each['op_type']}"
                    for each in core_session(session).refusals()
                    if each["cause"] == "unsupported"
                }
            )
    return None


def grow(seed, moves):
    graph = Graph()
    graph.reseed(seed)
    for _ in range(graph.integer(1, 4)):
        with contextlib.suppress(Unfit):
            graph.one_of(*moves)(graph)
    return graph.finish() if graph.results else None


def varied(case, seed):
    """A model, its feeds and the names of its changes."""
    draft, changes = Draft(case, seed), []
    wanted = draft.random.randint(1, 3)
    for change in draft.random.choices(CHANGES, k=8):
        with contextlib.suppress(Unfit):
            change(draft)
            changes.append(change.__name__)
        if len(changes) == wanted:
            break
    return *draft.finish(), changes


def optimised(model, level):
    """As ONNX Runtime rewrites it. A provider sees the basic level, unless a model was saved at the next."""
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        settings = session_options(threads=1)
        settings.graph_optimization_level, settings.optimized_model_filepath = level, file.name
        open_reference(model, settings)
        result = onnx.load(file.name)
    result.graph.ClearField("value_info")
    return result


def trials_of(seed, moves=MOVES):
    """No two have the same nodes, constants and outputs, unless they are for different back ends."""
    if not (case := grow(seed, moves)):
        return
    chance, known = random.Random(seed), set()
    half = any(array.dtype == np.float16 for array in case.values.values())
    for number in range(VARIATIONS + 1):
        model, feeds, changes = (
            varied(case, f"{seed} {number}") if number else (case.model, case.feeds, ["no change"])
        )
        if chance.random() < OPTIMISED and (
            rewritten := attempt(functools.partial(optimised, model, chance.choice(LEVELS)))[0]
        ):
            model, changes = rewritten, [*changes, "the optimiser"]
        graph = model.graph
        parts = (*graph.node, *(each for each in graph.initializer if each.name not in case.values))
        identity = hash(
            (*(each.SerializeToString() for each in parts), *(each.name for each in graph.output))
        )
        if identity in known:
            continue
        known.add(identity)
        is_free = not any(size.dim_value for each in graph.input for size in each.type.tensor_type.shape.dim)
        runs = [feeds, resized_feeds(feeds, chance)][:: chance.choice([1, -1])] if is_free else [feeds]
        how = {"tolerance": TOLERANCE[np.float16 if half else np.float32], "changes": changes}
        disabled = chance.choice(["all", *PASSES]) if chance.random() < 0.1 else ""
        yield Trial(
            model,
            runs,
            threads=1 + (chance.random() < 0.1),
            disabled=disabled,
            **how,
        )
        if chance.randrange(SIMULATED) == 0:
            yield Trial(model, runs, backend="Simulator", **how)
