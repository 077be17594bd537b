"""Runs clang-tidy on the batches that the build compiles: tidy.py BUILD JOBS."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# The usual build has neither, and clang-tidy borrows a neighbour's flags for them.
UNBUILT = ["src/cuda/absent.cpp", "tests/cpp/fuzz/entry.cpp"]
FLAGS = ["--quiet", "--extra-arg=-Wno-unknown-warning-option", "--extra-arg=-fno-caret-diagnostics"]


def main(build: str, jobs: str) -> int:
    commands = json.loads(Path(build, "compile_commands.json").read_text())
    files = {command["file"] for command in commands} | {str(ROOT / name) for name in UNBUILT}
    ours = sorted(
        name for name in files if name[-4:] in (".cpp", ".cxx") and "site-pack" not in name
    )

    def check(name: str) -> int:
        config = f"--config-file={ROOT / '.clang-tidy'}"
        return subprocess.call(["clang-tidy-22", "-p", build, config, *FLAGS, name])

    with ThreadPoolExecutor(int(jobs)) as pool:
        return int(any(list(pool.map(check, ours))))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
