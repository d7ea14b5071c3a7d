"""Runs clang-tidy in parallel over the sources of a build: `python tools/tidy.py [BUILD_FOLDER]`.

Kernels are compiled once per instruction set, but are checked only once.
"""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def passes(database: str, source: str) -> bool:
    result = subprocess.run(["clang-tidy", "--quiet", "-p", database, source], capture_output=True, text=True)
    if result.returncode:
        print(result.stdout + result.stderr, flush=True)
    return not result.returncode


def main(build: str = f"build/{sys.implementation.cache_tag}") -> int:
    commands = {
        entry["file"]: entry for entry in json.loads(Path(build, "compile_commands.json").read_bytes())
    }
    with tempfile.TemporaryDirectory() as database, ThreadPoolExecutor(os.cpu_count()) as pool:
        Path(database, "compile_commands.json").write_text(json.dumps(list(commands.values())))
        passed = sum(pool.map(lambda source: passes(database, source), commands))
    print(f"clang-tidy: {passed} of {len(commands)} files pass")
    return int(passed < len(commands))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
