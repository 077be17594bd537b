"""Contexts that set how much the logger "burnish" says, as in `with burnish.logging.debug():`."""

import contextlib
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager

__all__ = ["debug", "errors", "graphs", "info", "internal_errors", "warnings"]


@contextlib.contextmanager
def _at(level: int) -> Iterator[None]:
    """If the program has set up no logging, the messages go to standard error."""
    logger, handler = logging.getLogger("burnish"), logging.StreamHandler()
    before = logger.level
    logger.setLevel(level)
    if not logger.hasHandlers():
        logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before)


def debug() -> AbstractContextManager[None]:
    return _at(logging.DEBUG)


def info() -> AbstractContextManager[None]:
    return _at(logging.INFO)


def warnings() -> AbstractContextManager[None]:
    return _at(logging.WARNING)


def errors() -> AbstractContextManager[None]:
    return _at(logging.ERROR)


# Torch-TensorRT's names for its most and least talkative levels.
graphs = debug
internal_errors = errors
