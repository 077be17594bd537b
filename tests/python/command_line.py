"""Runs the `burnish` command that is installed beside the package."""

import json
import shlex
import subprocess
from pathlib import Path

import burnish

PREFIX = Path(burnish.__file__).parents[4]
COMMAND = PREFIX / "bin" / "burnish"
TEST_LIBRARIES = PREFIX / "lib" / "burnish-tests"
BRIEFLY = "--warmup 0 --seconds 0 --iterations 20"


def call(line, status=0, program=COMMAND, **options):
    """`status` may be a tuple of those that are right."""
    words = shlex.split(line)
    result = subprocess.run([program, *words], capture_output=True, text=True, **options)
    assert result.returncode in (status if isinstance(status, tuple) else (status,)), (
        result.stderr + result.stdout
    )
    return result


def json_of(line, **options):
    return json.loads(call(f"{line} --json", **options).stdout)
