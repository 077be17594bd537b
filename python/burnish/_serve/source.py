"""What a worker opens, and on what."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from burnish import _arguments as check
from burnish._build import build, load
from burnish._engine import Engine
from burnish._errors import InputError
from burnish._network import load_plugin

_ENGINE_MAGIC = b"BURNISH\x01"


def positive(name: str, value: object) -> int:
    count = check.count(name, value, bits=63)
    if count < 1:
        raise InputError(f"{name} is {count}; use 1 or more")
    return count


def is_engine(path: Path) -> bool:
    if path.suffix == ".engine":
        return True
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return file.read(len(_ENGINE_MAGIC)) == _ENGINE_MAGIC


@dataclass(frozen=True)
class Source:
    """An engine or an ONNX model, at a path that every worker can read."""

    path: Path
    device: str = "cpu"
    threads: int = 1
    plugins: tuple[Path, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)

    def require_file(self) -> None:
        if not self.path.exists():
            raise InputError(
                f"{self.path}: there is no such file on {os.uname().nodename}; check the path, "
                "which on a cluster every node must be able to read"
            )

    def open(self) -> Engine:
        self.require_file()
        for library in self.plugins:
            load_plugin(library)
        options = {"progress": False, **self.options}
        opener = load if is_engine(self.path) else build
        engine = opener(self.path, device=self.device, threads=self.threads, **options)
        assert isinstance(engine, Engine)
        return engine
