"""The `burnish` command: `serve` runs here, and the rest in the native program."""

from __future__ import annotations

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def _native_program() -> Path:
    package = Path(__file__).resolve().parent
    in_wheel = package / "bin" / "burnish"
    return in_wheel if in_wheel.exists() else package.parents[3] / "bin" / "burnish"


def main() -> NoReturn:
    name, *words = sys.argv
    is_trtexec = Path(name).name == "trtexec"
    if words[:1] == ["serve"] and not is_trtexec:
        from burnish._serve import command

        sys.exit(command.main(words[1:]))
    # Python ignores these, and a program inherits that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(_native_program(), [name if is_trtexec else "burnish", *words])


if __name__ == "__main__":
    main()
