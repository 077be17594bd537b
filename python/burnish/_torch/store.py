"""A compiled result as a folder: a versioned manifest, and whatever files the result adds.

A result's class has a `_stored_kind` that is in `KINDS`, a method `_write(folder)` that returns its
part of the manifest, and a class method `_read(folder, manifest, context)`. `save_model` makes
the write atomic.
"""

from __future__ import annotations

import importlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from burnish import _arguments as check
from burnish._errors import Error, InputError, UnsupportedError
from burnish._progress import reporting
from burnish._torch.options import resolve_device

MANIFEST = "burnish.json"
VERSION = 1
KINDS = {
    "module": "burnish._torch.module:CompiledModule",
    "pipeline": "burnish._torch.pipelines.assembly:StoredPipeline",
    "transformers": "burnish._torch.huggingface:CompiledTransformer",
}
_ENGINE_OPTIONS = ("tune", "threads", "timing_cache", "progress", "memory_budget")


@dataclass(frozen=True)
class LoadContext:
    """`engine_options` go to `burnish.load`. `extras` are for the kind that asks for them."""

    device: str | None = None
    engine_options: Mapping[str, Any] = field(default_factory=dict)
    extras: Mapping[str, Any] = field(default_factory=dict)

    def device_for(self, saved: str) -> torch.device:
        """By default the kind of device that it was built on, or the CPU if there is no GPU."""
        return resolve_device(self.device or ("cpu" if saved == "cpu" else "auto"))


def write(result: Any, folder: Path) -> None:
    """Writes into a new folder. One result writes the results within it so."""
    kind = getattr(result, "_stored_kind", None)
    if kind not in KINDS:
        raise InputError(f"cannot save a {type(result).__name__}; pass what Burnish returned")
    folder.mkdir(parents=True, exist_ok=True)
    manifest = {"version": VERSION, "kind": kind, "content": result._write(folder)}
    (folder / MANIFEST).write_text(json.dumps(manifest))


def read(folder: Path, context: LoadContext) -> Any:
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
        version, kind = manifest["version"], manifest["kind"]
        if version > VERSION or kind not in KINDS:
            raise UnsupportedError(
                f'{folder} holds a "{kind}" in format {version}, and this release reads '
                f"{list(KINDS)} up to format {VERSION}; upgrade Burnish"
            )
        module, _, name = KINDS[kind].partition(":")
        cls = getattr(importlib.import_module(module), name)
        return cls._read(folder, manifest["content"], context)
    except Error:
        raise
    except OSError as error:
        raise InputError(
            f"cannot read {error.filename or folder}: {error.strerror}; pass a folder that "
            "Burnish saved"
        ) from None
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{folder} is damaged ({error!r}); save it again") from error


def load(folder: check.Path, device: Any = None, **options: Any) -> Any:
    """`options` are those of `burnish.load`, and any that the stored kind needs."""
    engine_options = {name: options.pop(name) for name in _ENGINE_OPTIONS if name in options}
    with reporting(engine_options.get("progress", True)) as progress:
        place = None if device is None else str(resolve_device(device))
        context = LoadContext(place, engine_options | {"progress": progress}, options)
        return read(Path(check.path("the folder", folder)), context)
