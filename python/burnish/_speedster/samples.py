"""Reads Speedster's forms of `input_data` as calls of the model."""

from __future__ import annotations

import hashlib
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from burnish import _arguments as check
from burnish._errors import InputError
from burnish._speedster import tensors

MOST_SAMPLES = 200
MOST_BYTES = 2 << 30
ENOUGH_TO_CHECK = 4

_FORMS = (
    "pass a list, generator or DataLoader of ((input, ...), label) pairs, of tokenizer outputs, "
    "or of strings with tokenizer="
)


@dataclass(frozen=True)
class Sample:
    """One call of the model, and the right answer if it is known."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    label: Any = None

    def mapped(self, change: Callable[[Any], Any]) -> Sample:
        """Changes each input array."""
        args, kwargs = tensors.mapped(change, (self.args, self.kwargs))
        return Sample(args, kwargs, self.label)

    @property
    def inputs(self) -> dict[str, Any]:
        """The arrays in order, under their positions and keywords."""
        return tensors.named({**dict(enumerate(self.args)), **self.kwargs})

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(tensor.shape) for tensor in self.inputs.values())

    @property
    def batch_size(self) -> int:
        return next((shape[0] for shape in self.shapes if shape), 1)


@dataclass(frozen=True)
class Samples:
    """The `example` is what a build sees. `held_out` holds it only if there is nothing else."""

    example: Sample
    held_out: list[Sample]
    notes: list[str]


def items_of(data: Any) -> Iterator[Any]:
    if isinstance(data, str | Mapping) or tensors.is_tensor(data):
        return iter([data])
    if hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, Iterable):
        return (data[index] for index in range(len(data)))
    try:
        items: Iterator[Any] = iter(data)
    except TypeError:
        raise InputError(f"input_data is a {type(data).__name__}; {_FORMS}") from None
    return items


def _keyword_sample(inputs: Mapping[str, Any], label: Any = None) -> Sample:
    # A tokenizer gives lists unless it is asked for tensors, and no batch axis for a lone string.
    kwargs = {
        name: np.atleast_2d(value) if _is_token_list(value) else value
        for name, value in inputs.items()
    }
    own = kwargs.pop("labels", kwargs.pop("label", None))
    return Sample((), kwargs, own if label is None else label)


def _is_token_list(value: object) -> bool:
    if not isinstance(value, list) or not value:
        return False
    if isinstance(value[0], list):
        return all(_is_token_list(row) and len(row) == len(value[0]) for row in value)
    return isinstance(value[0], int)


def _sample_of(item: Any, index: int) -> Sample:
    if isinstance(item, Mapping):
        return _keyword_sample(item)
    if tensors.is_tensor(item):
        return Sample((item,))
    if isinstance(item, tuple | list) and item:
        *inputs, label = item if len(item) > 1 else (*item, None)
        if len(inputs) == 1 and isinstance(inputs[0], Mapping):
            return _keyword_sample(inputs[0], label)
        if len(inputs) == 1 and isinstance(inputs[0], tuple | list):
            inputs = list(inputs[0])
        return Sample(tuple(inputs), {}, label)
    raise InputError(f"sample {index} of input_data is a {type(item).__name__}; {_FORMS}")


def _is_text(item: object) -> bool:
    return isinstance(item[0] if isinstance(item, tuple | list) and item else item, str)


def _tokenized(
    items: Iterator[Any], tokenizer: Any, arguments: object, batch_size: int
) -> Iterator[Sample]:
    if not callable(tokenizer):
        raise InputError("input_data holds strings; pass their tokenizer as tokenizer=")
    padding = {"padding": True} if batch_size > 1 else {}
    options = {**padding, **check.by_name("tokenizer_args", arguments), "return_tensors": "np"}
    while batch := list(itertools.islice(items, batch_size)):
        if not all(_is_text(item) for item in batch):
            raise InputError(f"input_data mixes strings with other samples; {_FORMS}")
        rows: list[Any] = [(item,) if isinstance(item, str) else item for item in batch]
        labels = [row[1] for row in rows if len(row) > 1]
        try:
            inputs = tokenizer([row[0] for row in rows], **options)
        except (TypeError, ValueError) as error:
            raise InputError(f"the tokenizer failed with {options}: {error}") from error
        yield _keyword_sample(inputs, np.array(labels) if labels else None)


def read(data: Any, tokenizer: Any, tokenizer_args: object, batch_size: int) -> Iterator[Sample]:
    items = items_of(data)
    head = list(itertools.islice(items, 1))
    items = itertools.chain(head, items)
    if head and _is_text(head[0]):
        return _tokenized(items, tokenizer, tokenizer_args, batch_size)
    return (_sample_of(item, index) for index, item in enumerate(items))


def _digest(sample: Sample) -> bytes:
    digest = hashlib.blake2b()
    for name, leaf in tensors.leaves((sample.args, sample.kwargs), ""):
        digest.update(repr((name, leaf.shape if tensors.is_tensor(leaf) else leaf)).encode())
        if tensors.is_torch(leaf):
            leaf = leaf.detach().cpu().contiguous().flatten().view(sys.modules["torch"].uint8)
        if tensors.is_tensor(leaf):
            digest.update(tensors.as_numpy(leaf).tobytes())
    return digest.digest()


def _describe(sample: Sample) -> dict[str, str]:
    return {
        name: f"{str(tensor.dtype).removeprefix('torch.')} of rank {tensor.ndim}"
        for name, tensor in sample.inputs.items()
    }


def _snapshot(sample: Sample) -> Sample:
    """A generator may write its next sample over the last one."""

    def copy(tensor: Any) -> Any:
        return tensor.detach().clone() if tensors.is_torch(tensor) else tensor.copy()

    return Sample(*tensors.mapped(copy, (sample.args, sample.kwargs, sample.label)))


def _check_alike(samples: Sequence[Sample]) -> None:
    first = _describe(samples[0])
    if not first:
        raise InputError(f"the first sample of input_data holds no tensor; {_FORMS}")
    for sample in samples[1:]:
        if list(_describe(sample).items()) != list(first.items()):
            raise InputError(
                f"the samples of input_data differ: the first has the inputs {first}, and a later "
                f"one has {_describe(sample)}"
            )


def split(samples: Iterable[Sample]) -> Samples:
    """Drops the repeats, and holds out all but the first. It reads only so many."""
    distinct: dict[bytes, Sample] = {}
    notes = []
    count = size = 0
    for sample in samples:
        if count == MOST_SAMPLES or (size > MOST_BYTES and len(distinct) > ENOUGH_TO_CHECK):
            notes.append(f"Only the first {count} samples of input_data were read.")
            break
        count += 1
        if (digest := _digest(sample)) not in distinct:
            distinct[digest] = _snapshot(sample)
            size += sum(tensor.nbytes for tensor in sample.inputs.values())
    if not distinct:
        raise InputError(f"input_data is empty; {_FORMS}")
    example, *others = distinct.values()
    _check_alike([example, *others])
    if not others:
        notes.append(
            f"Too few distinct samples: 1 among {count}. None can be held out, so the metric was "
            "checked on the sample that the engines were built from. Pass varied inputs."
        )
    elif len(others) < ENOUGH_TO_CHECK:
        notes.append(
            f"Too few distinct samples: {len(distinct)} among {count}. The metric rests on "
            f"{len(others)} held out, and may differ on other inputs."
        )
    return Samples(example, others or [example], notes)
