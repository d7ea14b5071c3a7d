"""Plays streams of varying sizes on the Simulator. With no flags, it rewrites docs/varying-sizes.md.

Each stream has a process of its own, default options and an empty cache.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np
import onnxruntime as ort
from rich.console import Console
from rich.markdown import Markdown

import onnxruntime_ep_coreml as coreml
from benchmarks.engines import onnx_runtime, open_ours
from benchmarks.manual import table, write
from benchmarks.streams import STREAMS, Feeds, Stream
from benchmarks.zoo import MODELS
from benchmarks.zoo.inputs import Array, Feed

PAGE = Path(__file__).parents[1] / "docs" / "varying-sizes.md"
ALL_CORES = 0


@dataclass(frozen=True)
class Outcome:
    """The shares are of the runs after the warm-up. The packages include the warm-up's."""

    stream: Stream
    served: float
    packages: int
    class_packages: int
    padding: float  # of the class programs' arithmetic
    error: float  # the largest
    mismatches: list[str]


def play(session: ort.InferenceSession, feeds: Feeds) -> Iterator[tuple[Feed, Sequence[Array]]]:
    feed = next(feeds)
    while True:
        outputs = session.run(None, feed)
        yield feed, outputs
        feed = feeds.send(outputs)


def totals(result: coreml.Report) -> Array:
    """So far: the partitions' runs, those that were accelerated, the classes' arithmetic, and its padding."""
    counts = [partition.counts for partition in result.partitions]
    classes = [each for partition in result.partitions for each in partition.size_classes]
    return np.array(
        [
            sum(each.runs for each in counts),
            sum(each.accelerated_runs for each in counts),
            sum(each.flops * each.program.runs for each in classes),
            sum(each.flops * each.program.runs * each.padding for each in classes),
        ],
        np.float64,
    )


def load_in_coremltools(package: Path) -> None:
    """Apple's loader infers every type again, and raises if it disagrees."""
    from coremltools.converters.mil.frontend.milproto.load import load
    from coremltools.proto.Model_pb2 import Model

    folder = package / "Data" / "com.apple.CoreML"
    spec = Model.FromString(next(folder.glob("*.mlmodel")).read_bytes())
    load(spec, spec.specificationVersion, str(folder / "weights"))


def measure(stream: Stream, seconds: float, runs: int) -> Outcome:
    model = MODELS[stream.model]
    reference = onnx_runtime(model.path(), {}, ALL_CORES)
    next(stream.feeds(Random(0)))  # fetches its files before the clock starts
    with tempfile.TemporaryDirectory() as cache:
        session = open_ours(model.path(), ALL_CORES, Backend="Simulator", ModelCacheDirectory=cache)
        warm_up, end = play(session, stream.feeds(Random(0))), time.monotonic() + seconds
        while time.monotonic() < end:
            next(warm_up)
        before = totals(coreml.report(session))

        fresh, errors, mismatches = play(session, stream.feeds(Random(1))), [], []
        for _ in range(runs):
            feed, outputs = next(fresh)
            wanted = reference(feed)
            try:
                model.compare(outputs, wanted)
            except AssertionError as error:
                mismatches.append(f"At {[array.shape for array in feed.values()][:4]}: {error}")
            errors += [
                model.error(*pair)
                for pair in zip(outputs, wanted, strict=True)
                if pair[0].shape == pair[1].shape
            ]
        coreml.wait_for_compiles(session)
        result = coreml.report(session)
        ran, served, flops, padding = totals(result) - before

        programs = [each.program for partition in result.partitions for each in partition.size_classes]
        of_classes = {Path(program.package) for program in programs if program.package}
        for package in of_classes:
            load_in_coremltools(package)
        packages = len(of_classes | set(Path(cache).rglob("*.mlpackage")))
    worst = max(errors, default=0)
    return Outcome(stream, served / ran, packages, len(of_classes), padding / (flops or 1), worst, mismatches)


def section(outcomes: Sequence[Outcome], seconds: float) -> str:
    header = ["Stream", "Runs served", "Packages", "Of them for classes", "Padding", "Largest error"]
    rows = [
        [
            each.stream.title,
            f"{each.served:.1%}",
            str(each.packages),
            str(each.class_packages),
            f"{each.padding:.0%}",
            f"{each.error:.0e}" + (f"; over tolerance in {len(each.mismatches)}" if each.mismatches else ""),
        ]
        for each in outcomes
    ]
    return (
        f"On the Simulator with default options, {seconds:g} s after starting with an empty cache:\n\n"
        + table(header, rows)
    )


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.traffic", description=__doc__)
    parser.add_argument("--streams", nargs="+", choices=STREAMS, default=list(STREAMS))
    parser.add_argument("--seconds", type=float, default=40, help="of warm-up for each stream")
    parser.add_argument("--runs", type=int, help="after the warm-up; each stream has a default")
    asked = parser.parse_args()
    console = Console()
    outcomes = []
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as processes:
        for stream in (STREAMS[name] for name in asked.streams):
            with console.status(stream.title):
                outcome = processes.submit(measure, stream, asked.seconds, asked.runs or stream.runs).result()
            outcomes.append(outcome)
            console.print(
                f"{stream.title}: {outcome.served:.1%} served", *outcome.mismatches, sep="\n", markup=False
            )
    text = section(outcomes, asked.seconds)
    console.print(Markdown(text))
    if asked == parser.parse_args([]):
        write(PAGE, "make bench-traffic", [text])
        console.print(f"Wrote {PAGE}")
    return any(each.mismatches for each in outcomes)


if __name__ == "__main__":
    raise SystemExit(main())
