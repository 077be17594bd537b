"""`burnish serve`."""

from __future__ import annotations

import argparse
import logging
import re
import signal
import socket
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from burnish._errors import Error, InputError
from burnish._serve import protocol
from burnish._serve.batching import Batcher
from burnish._serve.source import Source, is_engine

_BAD_INPUT, _OTHER_FAILURE = 2, 3
_PASSED_ON = (
    "replicas device threads gpu_share max_batch batch_wait_ms max_queue max_request_bytes gateways"
)


def _pad(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    try:
        if name:
            return name, int(value) if re.fullmatch(r"-?\d+", value) else float(value)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not NAME=NUMBER, as in input_ids=0")


def _range(text: str) -> tuple[str, Any]:
    match = re.fullmatch(r"(.+)=(\d+(?:x\d+)*(?:(?::\d+(?:x\d+)*){2})?)", text)
    if match is None:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not NAME=MIN:OPT:MAX, as in x=1x8:4x64:8x128"
        )
    shapes = tuple(tuple(map(int, shape.split("x"))) for shape in match[2].split(":"))
    return match[1], shapes if len(shapes) == 3 else shapes[0]


def _bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+) ?(?:([KMG])i?)?B?", text, re.IGNORECASE)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, as in 64MiB")
    return int(match[1]) << 10 * " KMG".index((match[2] or " ").upper())


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "burnish serve",
        description="Serve a model over the Open Inference Protocol, on Ray.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("model", type=Path, help="an engine or an ONNX model")
    add("--name", help="the model's name in routes (the file's, without its ending)")
    add("--host", default="127.0.0.1", help="the address to listen on (%(default)s)")
    add("--port", type=_positive, default=8000, help="(%(default)s)")
    add("--route-prefix", default="/", help="what routes start with, to share a cluster (/)")
    add("--address", help="a Ray cluster to join; without it, a local Ray is started")
    add("--replicas", type=_positive, default=1, help="processes that run the engine (1)")
    add("--gateways", type=_positive, default=1, help="processes that parse requests (1)")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto")
    add("--threads", type=_positive, help="CPU threads of a replica (its share of the cores)")
    add("--gpu-share", type=float, help="the part of a GPU that Ray reserves for a replica")
    add("--max-batch", type=_positive, default=32, help="rows in one run (%(default)s)")
    add(
        "--batch-wait-ms", type=float, default=0, help="how long an idle replica waits for more (0)"
    )
    add("--pad", type=_pad, action="append", metavar="NAME=VALUE", help="what to pad an input with")
    add("--max-queue", type=_positive, default=256, help="requests that a gateway holds (256)")
    add("--max-request-bytes", type=_bytes, default=64 << 20, metavar="SIZE", help="(64MiB)")
    add("--plugin", type=Path, action="append", default=[], metavar="LIBRARY")
    add("--timing-cache", type=Path, metavar="FILE")
    add("--precision", help="for an ONNX model: fp32, tf32, fp16 or bf16")
    add("--shape", type=_range, action="append", metavar="NAME=MIN:OPT:MAX", help="the same")
    return parser


def _require_free_port(host: str, port: int) -> None:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if port != address[1]:
            raise OverflowError("a port is at most 65535")
        socket.create_server(address, family=family).close()
    except (OSError, OverflowError) as error:
        raise InputError(
            f"cannot listen on {host}:{port}: {error}; choose another --host or --port"
        ) from None


def _engine_options(args: argparse.Namespace) -> dict[str, Any]:
    given = {"precision": args.precision, "shapes": args.shape and dict(args.shape)}
    if any(given.values()) and is_engine(args.model):
        raise InputError(f"{args.model} is an engine, so --precision and --shape cannot apply")
    given["timing_cache"] = args.timing_cache and args.timing_cache.absolute()
    return {name: value for name, value in given.items() if value}


def _tune_once(args: argparse.Namespace, source: Source, folder: Path) -> Path:
    """Replicas that tuned side by side would spoil each other's timings."""
    engine = source.open()
    protocol.describe([*engine.inputs, *engine.outputs])
    Batcher(engine, args.max_batch, dict(args.pad or ()))
    if is_engine(args.model) and not engine.stats.tactics_timed:
        return source.path
    engine.save(folder / "model.engine")
    return folder / "model.engine"


def _serve(args: argparse.Namespace, folder: Path) -> None:
    options, model = _engine_options(args), args.model
    if args.address is None:
        _require_free_port(args.host, args.port)
        Source(model).require_file()
    import burnish.ray  # noqa: I001 - It says what to install.
    import ray
    from ray import serve
    from ray.exceptions import RayError

    from burnish._serve.cluster import place

    if args.address is None:
        options["progress"] = True
        placement = args.replicas, args.device, args.threads, args.gpu_share
        source, _ = place(model, *placement, args.plugin, options)
        model, options = _tune_once(args, source, folder), {}
    name = args.name or args.model.stem
    prefix = f"/{args.route_prefix.strip('/')}".rstrip("/")
    # On a shared cluster, other applications stay as they are.
    title = f"burnish-{name}"
    burnish.ray.start(args.address, logging_level=logging.WARNING)
    try:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        settings = {key: getattr(args, key) for key in _PASSED_ON.split()} | options
        app = burnish.ray.application(
            model, name=name, pad=dict(args.pad or ()), plugins=args.plugin, **settings
        )
        quiet = {"log_level": "WARNING", "enable_access_log": False}
        serve.start(http_options={"host": args.host, "port": args.port}, logging_config=quiet)
        try:
            serve.run(app, name=title, route_prefix=prefix or "/")
            host = f"[{args.host}]" if ":" in args.host else args.host
            print(f"serving http://{host}:{args.port}{prefix}/v2/models/{name}", flush=True)
            while True:
                signal.pause()
        finally:
            serve.delete(title)  # Requests in flight are answered first.
    except RayError as error:
        raise RuntimeError(
            f"Ray failed: {error}\nIts logs are in ray/session_latest/logs in the temporary folder"
        ) from None
    finally:
        ray.shutdown()


def main(words: Sequence[str]) -> int:
    args = _parser().parse_args(words)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="burnish-") as folder:
            _serve(args, Path(folder))
    except KeyboardInterrupt:
        pass
    except (Error, ImportError, ConnectionError, RuntimeError) as error:
        print(f"error: {error}", file=sys.stderr)
        return _BAD_INPUT if isinstance(error, InputError) else _OTHER_FAILURE
    return 0
