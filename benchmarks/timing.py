"""Times several calls in turns, so that a change in the machine's speed meets them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping

TURN_SECONDS = 0.05
PAUSE_SECONDS = 0.005  # lets the last engine's threads go to sleep
LEAST_ROUNDS = 3


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def take_turns(calls: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """Each call's median time, over rounds that last about `seconds` for each call in all."""
    turns: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.perf_counter() + seconds * len(calls)
    while time.perf_counter() < deadline or min(map(len, turns.values())) < LEAST_ROUNDS:
        for name, call in calls.items():
            time.sleep(PAUSE_SECONDS)
            times = [seconds_of(call)]
            while sum(times) < TURN_SECONDS:
                times.append(seconds_of(call))
            turns[name].append(statistics.median(times))
    return {name: statistics.median(times) for name, times in turns.items()}
