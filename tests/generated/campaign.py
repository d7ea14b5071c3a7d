"""A long run of generated graphs, which can be interrupted and continued.

    python -m generated.campaign FOLDER --graphs 200000

FOLDER keeps a line of counts for each seed, and the smallest form of each graph that failed. A new folder
starts at a random seed. The graphs run in a child process, so that a crash is one more finding.
"""

import argparse
import collections
import importlib
import json
import mmap
import multiprocessing
import pickle
import random
import resource
import signal
import sys
from pathlib import Path

from generated.shrinking import shrunk
from generated.trials import MOVES, judge, trials_of

COUNTED = "graphs on the CPU"
MEMORY = 4 << 30  # a varied shape can ask for billions of elements, which would look like a hang
PATIENCE = 20  # seconds, after which a hang ends the child and counts as a crash


class Ledger:
    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.path = folder, folder / "seeds.jsonl"

    def entries(self):
        lines = self.path.read_text("utf-8").splitlines() if self.path.exists() else []
        return [json.loads(line) for line in lines]

    def totals(self):
        totals = collections.Counter()
        for entry in self.entries():
            totals.update(entry["counts"])
        return totals

    def add(self, seed, counts, faults):
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"seed": seed, "counts": counts, "faults": faults}) + "\n")

    def keep(self, name, trial):
        fault = judge(trial, collections.Counter())
        (self.folder / f"{name}.txt").write_text(f"{fault}\n{trial}\n", "utf-8")
        (self.folder / f"{name}.pickle").write_bytes(pickle.dumps(trial))


def work(ledger, seed, graphs, moves, status):
    def announce(who):
        status[:] = f"{seed} {number} {who}".encode().ljust(len(status))
        signal.alarm(PATIENCE)

    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    while graphs > 0:
        counts, faults, number = collections.Counter(), [], 0
        announce("ONNX Runtime")
        for number, trial in enumerate(trials_of(seed, moves)):
            fault = judge(trial, counts, announce)
            announce("ONNX Runtime")  # whose optimiser may make the next trial
            if fault:
                if not faults:  # the others of this seed are most likely the same
                    signal.alarm(0)
                    ledger.keep(f"{seed}-{number}", shrunk(trial))
                faults.append(f"{seed}-{number}: {fault}")
        ledger.add(seed, counts, faults)
        seed, graphs = seed + 1, graphs - counts[COUNTED]


def run(ledger, graphs, first_seed, moves=MOVES):
    status = mmap.mmap(-1, 64)  # the child's seed, trial and runtime
    while (remaining := graphs - ledger.totals()[COUNTED]) > 0:
        seed = max((entry["seed"] + 1 for entry in ledger.entries()), default=first_seed)
        child = multiprocessing.get_context("fork").Process(
            target=work, args=(ledger, seed, remaining, moves, status), daemon=True
        )
        child.start()
        child.join()
        if child.exitcode > 0:
            sys.exit("The generator itself failed.")
        if child.exitcode < 0:
            seed, number, who = status[:].decode().strip().split(" ", 2)
            faults = [f"{seed}-{number}: signal {-child.exitcode}"] if who == "the provider" else []
            ledger.add(int(seed), {f"crashes of {who}": 1}, faults)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--graphs", type=int, default=20_000, help="in all, with those that the folder has")
    parser.add_argument("--first-seed", type=int, default=random.randrange(2**40))
    parser.add_argument("--moves", metavar="MODULE", help="only those of one file, such as layer_moves")
    arguments = parser.parse_args()
    ledger = Ledger(arguments.folder)
    moves = importlib.import_module(f"generated.{arguments.moves}").MOVES if arguments.moves else MOVES
    run(ledger, arguments.graphs, arguments.first_seed, moves)
    entries = ledger.entries()
    faults = [fault for entry in entries for fault in entry["faults"]]
    for name, count in sorted(ledger.totals().items()):
        print(f"{count:9,} {name}")
    print(*faults, f"{len(faults)} faults in {len(entries):,} seeds", sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
