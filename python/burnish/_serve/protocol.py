"""The Open Inference Protocol's bodies over HTTP, with Triton's extension for binary tensors."""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from burnish._errors import UnsupportedError
from burnish._frameworks import numpy_dtype
from burnish._records import TensorInfo
from burnish._serve.batching import Arrays

JSON_LENGTH = "inference-header-content-length"

_DATATYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"{u}int{bits}": f"{u}int{bits}".upper() for u in ("", "u") for bits in (8, 16, 32, 64)},
}
_UNSUPPORTED_PARAMETERS = ("shared_memory_region", "classification")
_JSON_NAMES = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}


class RefusalError(Exception):
    """An answer other than 200."""

    def __init__(self, status: int, cause: str) -> None:
        super().__init__(status, cause)
        self.status, self.cause = status, cause


def _malformed(cause: str) -> RefusalError:
    return RefusalError(400, cause)


def too_large(limit: int) -> RefusalError:
    return RefusalError(
        413,
        f"the request is over the limit of {limit} bytes; send less, or raise the limit",
    )


def describe(tensors: Sequence[TensorInfo]) -> list[dict[str, Any]]:
    for info in tensors:
        if info.dtype not in _DATATYPES:
            raise UnsupportedError(
                f'"{info.name}" is {info.dtype}, which the protocol lacks; build with an I/O format'
            )
    return [{"name": t.name, "datatype": _DATATYPES[t.dtype], "shape": t.shape} for t in tensors]


def decompressed(body: bytes, encoding: str, limit: int) -> bytes:
    if encoding in ("", "identity"):
        return body
    if encoding not in ("gzip", "deflate"):
        raise RefusalError(415, f"the encoding {encoding!r} is unknown; use gzip, deflate or none")
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # Takes either header.
    try:
        plain = stream.decompress(body, limit + 1)
    except zlib.error as error:
        raise _malformed(f"the body is not valid {encoding}: {error}") from None
    if len(plain) > limit:
        raise too_large(limit)
    if not stream.eof:
        raise _malformed(f"the {encoding} body is truncated")
    return plain


def _field(owner: Mapping[str, Any], name: str, kind: type, where: str, default: Any = None) -> Any:
    value = default if owner.get(name) is None else owner[name]
    if type(value) is not kind:
        raise _malformed(f'{where} needs "{name}", as {_JSON_NAMES[kind]}')
    return value


def _entries(
    header: Mapping[str, Any], side: str, known: Sequence[TensorInfo], default: Any = None
) -> dict[str, dict[str, Any]]:
    names, entries = [info.name for info in known], {}
    for entry in _field(header, f"{side}s", list, "the request", default):
        if not isinstance(entry, dict):
            raise _malformed(f"each {side} must be an object")
        name = _field(entry, "name", str, f"each {side}")
        if name not in names:
            raise _malformed(f"the model has no {side} {name[:200]!r}; its {side}s are {names}")
        if name in entries:
            raise _malformed(f'{side} "{name}" is given twice')
        parameters = _field(entry, "parameters", dict, f'{side} "{name}"', {})
        for parameter in _UNSUPPORTED_PARAMETERS:
            if parameters.get(parameter):
                raise _malformed(f'{side} "{name}": "{parameter}" is not supported; leave it out')
        entries[name] = {**entry, "parameters": parameters}
    return entries


def _from_json(data: list[Any], dtype: np.dtype[Any], where: str) -> np.ndarray[Any, Any]:
    while data and all(type(item) is list for item in data):
        data = [value for row in data for value in row]
    exact_types: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}}
    allowed = exact_types.get(dtype.kind, {int, float})
    if wrong := set(map(type, data)) - allowed:
        raise _malformed(f'{where} is {dtype}, but its "data" holds a {wrong.pop().__name__}')
    try:
        with np.errstate(over="raise"):
            exact = np.array(data, np.float64 if float in allowed else dtype)
            return exact.astype(dtype)
    except (OverflowError, FloatingPointError):
        raise _malformed(f"{where} holds a value that does not fit {dtype}") from None


def _tensor(
    entry: Mapping[str, Any], info: TensorInfo, tail: memoryview
) -> tuple[np.ndarray[Any, Any], memoryview]:
    """Also returns what is left of the binary data."""
    where, wanted = f'input "{info.name}"', _DATATYPES[info.dtype]
    if (datatype := _field(entry, "datatype", str, where)) != wanted:
        raise _malformed(f"{where} is {datatype[:20]}, but the model takes {wanted}; convert it")
    shape = _field(entry, "shape", list, where)
    if len(shape) != len(info.shape) or not all(type(n) is int and 0 <= n < 2**31 for n in shape):
        raise _malformed(
            f"{where} has the shape {str(shape)[:200]}, but the model takes {list(info.shape)}, "
            "with -1 for a size that varies"
        )
    dtype, count = numpy_dtype(info.dtype), math.prod(shape)
    size = entry["parameters"].get("binary_data_size")
    if size is None:
        values = _from_json(_field(entry, "data", list, where), dtype, where)
    elif type(size) is not int or size != count * dtype.itemsize or size > len(tail):
        raise _malformed(
            f"{where} needs {count * dtype.itemsize} bytes for its shape {shape}, but its "
            f"binary_data_size is {str(size)[:20]} and {len(tail)} bytes are left in the body"
        )
    else:
        values, tail = np.frombuffer(tail[:size], dtype), tail[size:]
    if values.size != count:
        raise _malformed(f"{where} has {values.size} values, but its shape {shape} needs {count}")
    try:
        return values.reshape(shape), tail
    except ValueError:
        raise _malformed(f"{where} has the shape {shape}, which no memory holds") from None


@dataclass(frozen=True)
class Query:
    id: str
    inputs: Arrays
    # By name of each wanted output: whether it goes back as bytes.
    outputs: dict[str, bool]


def parse_query(
    body: bytes,
    json_length: str | None,
    inputs: Sequence[TensorInfo],
    outputs: Sequence[TensorInfo],
) -> Query:
    length = len(body)
    if json_length is not None:
        is_number = json_length.isascii() and json_length.isdigit() and len(json_length) < 20
        if not is_number or int(json_length) > length:
            raise _malformed(f"{JSON_LENGTH} must be a number from 0 to the body's {length} bytes")
        length = int(json_length)
    try:
        header = json.loads(body[:length])
    except (ValueError, RecursionError) as error:
        raise _malformed(
            f"the body is not JSON ({error}); if binary data follows it, set {JSON_LENGTH}"
        ) from None
    if not isinstance(header, dict):
        raise _malformed('the body must be a JSON object with "inputs"')

    given = _entries(header, "input", inputs)
    if missing := [info.name for info in inputs if info.name not in given]:
        raise _malformed(f"the inputs {missing} are missing")
    infos, arrays, tail = {info.name: info for info in inputs}, {}, memoryview(body)[length:]
    for name, entry in given.items():
        arrays[name], tail = _tensor(entry, infos[name], tail)
    if len(tail):
        raise _malformed(f"{len(tail)} bytes at the end of the body belong to no input")

    parameters = _field(header, "parameters", dict, "the request", {})
    binary = _field(parameters, "binary_data_output", bool, "the request", False)
    wanted = {
        name: _field(entry["parameters"], "binary_data", bool, f'output "{name}"', binary)
        for name, entry in _entries(header, "output", outputs, []).items()
    }
    everything = {info.name: binary for info in outputs}
    return Query(_field(header, "id", str, "the request", ""), arrays, wanted or everything)


def encode_answer(
    query: Query, outputs: Arrays, header: Mapping[str, Any]
) -> tuple[bytes, dict[str, str]]:
    """Returns the body and its HTTP headers. `header` has the answer's other fields."""
    entries, tails = [], []
    for name, is_binary in query.outputs.items():
        array = outputs[name]
        entry = {"name": name, "datatype": _DATATYPES[array.dtype.name], "shape": array.shape}
        if is_binary:
            tails.append(array.tobytes())
            entry["parameters"] = {"binary_data_size": array.nbytes}
        else:
            entry["data"] = array.ravel().tolist()
        entries.append(entry)
    text = json.dumps({**header, **({"id": query.id} if query.id else {}), "outputs": entries})
    if not tails:
        return text.encode(), {"content-type": "application/json"}
    headers = {"content-type": "application/octet-stream", JSON_LENGTH: str(len(text))}
    return b"".join([text.encode(), *tails]), headers
