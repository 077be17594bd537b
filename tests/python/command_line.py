"""Runs the `burnish` command that is installed beside the package."""

import json
import subprocess
from pathlib import Path

import burnish

COMMAND = Path(burnish.__file__).parents[4] / "bin" / "burnish"


def call(line, status=0, **options):
    result = subprocess.run([COMMAND, *line.split()], capture_output=True, text=True, **options)
    assert result.returncode == status, result.stderr
    return result


def json_of(line, **options):
    return json.loads(call(f"{line} --json", **options).stdout)
