"""The live display of a long build."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

Report = Callable[[str, int, int], object]
Progress = bool | Report

_QUIET_SECONDS = 0.7
_TERMINAL_SECONDS = 0.2
_LOG_SECONDS = 0.8


class _Display:
    """A report only stores its numbers. A thread draws them, so a long step does not freeze it."""

    def __init__(self) -> None:
        self._stream = sys.stderr
        self._terminal = hasattr(self._stream, "isatty") and self._stream.isatty()
        self._start = time.monotonic()
        self._latest = ("starting", 0, 1)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._draw, name="burnish-progress", daemon=True)
        self._thread.start()

    def report(self, phase: str, done: int, total: int) -> None:
        self._latest = (phase, done, total)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _draw(self) -> None:
        if self._closed.wait(_QUIET_SECONDS):
            return
        # The cursor returns to the start of the line, so that other output overwrites it.
        end, pause = ("\x1b[K\r", _TERMINAL_SECONDS) if self._terminal else ("\n", _LOG_SECONDS)
        while True:
            phase, done, total = self._latest
            count = f" {done}/{total}" if total > 1 else ""
            self._write(f"{phase}{count} ({time.monotonic() - self._start:.0f} s){end}")
            if self._closed.wait(pause):
                break
        if self._terminal:
            self._write(end)

    def _write(self, text: str) -> None:
        with suppress(OSError, ValueError, AttributeError):  # The stream is closed, or None.
            self._stream.write(text)
            self._stream.flush()


def _ignore(phase: str, done: int, total: int) -> None:
    pass


@contextmanager
def reporting(progress: Progress) -> Iterator[Report]:
    """Gives the function to report to. Passing that on keeps nested work on one display."""
    if callable(progress):
        yield progress
    elif not progress:
        yield _ignore
    else:
        display = _Display()
        try:
            yield display.report
        finally:
            display.close()
