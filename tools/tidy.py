"""Runs clang-tidy in parallel over all C and C++ sources: `python tools/tidy.py [BUILD_FOLDER]`.

Kernels are compiled once per instruction set, but are checked only once. `csrc/cpu/xnnpack` is checked if
the build found XNNPACK.
"""

import json
import os
import re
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


def standalone_commands(build: Path) -> list[dict[str, object]]:
    """For the programs that are not part of the library's build."""
    (headers,) = re.findall(
        "^ORT_INCLUDE_DIR:[A-Z]+=(.*)", (build / "CMakeCache.txt").read_text(), re.MULTILINE
    )
    compilers = {".c": ["cc", '-DPLUGIN_PATH="plugin"'], ".cc": ["c++", "-std=c++20"]}
    return [
        {
            "directory": str(Path.cwd()),
            "file": str(source),
            "arguments": [*compilers[source.suffix], "-Icsrc", "-Iinclude", "-isystem", headers, str(source)],
        }
        for folder in ("benchmarks", "examples", "tests")
        for source in Path(folder).resolve().rglob("*")
        if source.suffix in compilers
    ]


def main(build: str = f"build/{sys.implementation.cache_tag}") -> int:
    built = json.loads(Path(build, "compile_commands.json").read_bytes())
    commands = {str(entry["file"]): entry for entry in [*standalone_commands(Path(build)), *built]}
    with tempfile.TemporaryDirectory() as database, ThreadPoolExecutor(os.cpu_count()) as pool:
        Path(database, "compile_commands.json").write_text(json.dumps(list(commands.values())))
        passed = sum(pool.map(lambda source: passes(database, source), commands))
    print(f"clang-tidy: {passed} of {len(commands)} files pass")
    return int(passed < len(commands))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
