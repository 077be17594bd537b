"""The two Ray Serve deployments: a gateway that speaks HTTP, and the replicas behind it.

They are apart so that a request whose replica dies can go to another.
"""

from __future__ import annotations

import asyncio
import os
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

from ray import serve
from ray.exceptions import RayActorError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from burnish import _core
from burnish._errors import Error, InputError
from burnish._records import TensorInfo
from burnish._serve import protocol
from burnish._serve.batching import Arrays, Batcher
from burnish._serve.cluster import keep_replica_on_loopback, place
from burnish._serve.protocol import RefusalError
from burnish._serve.source import Source, positive
from burnish._serve.worker import Worker

_VERSION = "1"
_MODEL_ROUTE = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(/ready|/infer)?")
# A request that itself kills replicas must not go round for ever.
_ATTEMPTS = 3
_READY_SECONDS = 2
_REPLICA_SECONDS = 60
# Room beside a full queue, for health checks and refusals.
_SPARE_REQUESTS = 64

Ports = tuple[list[TensorInfo], list[TensorInfo]]


class Replica:
    def __init__(
        self, source: Source, max_batch: int, wait_seconds: float, pad: Mapping[str, float]
    ) -> None:
        keep_replica_on_loopback()
        engine = source.open()
        self._ports = engine.inputs, engine.outputs
        protocol.describe([*engine.inputs, *engine.outputs])
        self._worker = Worker(Batcher(engine, max_batch, pad), wait_seconds)
        self._name = serve.get_replica_context().replica_id.unique_id

    async def ports(self) -> Ports:
        return self._ports

    async def infer(
        self, inputs: Arrays, wanted: Sequence[str]
    ) -> tuple[Arrays, dict[str, Any]] | RefusalError:
        """A refusal is returned, since Ray would log a raised one with its traceback."""
        try:
            outputs, rows = await self._worker.run(inputs)
        except Error as error:
            return RefusalError(400 if isinstance(error, InputError) else 500, str(error))
        return {name: outputs[name] for name in wanted}, {"batch_size": rows, "replica": self._name}

    async def check_health(self) -> None:
        if self._worker.fault is not None:
            raise self._worker.fault


class Gateway:
    def __init__(self, replicas: Any, name: str, max_queue: int, max_request_bytes: int) -> None:
        keep_replica_on_loopback()
        self._replicas, self._name = replicas, name
        self._max_queue, self._max_request_bytes = max_queue, max_request_bytes
        self._admitted = 0
        self._known_ports: Ports | None = None
        self._last_answer = -float("inf")

    async def __call__(self, request: Request) -> Response:
        try:
            return await self._route(request)
        except RefusalError as refusal:
            headers = {"retry-after": "1"} if refusal.status == 503 else {}
            # A cause may quote the request, which need not be valid Unicode.
            cause = refusal.cause.encode(errors="replace").decode()
            return JSONResponse({"error": cause}, refusal.status, headers)

    async def _route(self, request: Request) -> Response:
        prefix = request.scope.get("root_path", "").rstrip("/")
        path = request.scope["path"].removeprefix(prefix).rstrip("/")
        if match := _MODEL_ROUTE.fullmatch(path):
            name, version, action = match.groups()
            if name != self._name or version not in (None, _VERSION):
                raise RefusalError(404, f'the only model is "{self._name}", in version {_VERSION}')
            path = action or "/model"
        elif path not in ("/v2", "/v2/health/live", "/v2/health/ready"):
            raise RefusalError(
                404, f"there is no such route; post to /v2/models/{self._name}/infer"
            )
        method = "POST" if path == "/infer" else "GET"
        if request.method != method:
            raise RefusalError(405, f"this route takes {method}")

        if path == "/infer":
            return await self._infer(request)
        if path == "/v2":
            extensions = ["binary_tensor_data"]
            server = {"name": "burnish", "version": _core.version(), "extensions": extensions}
            return JSONResponse(server)
        if path == "/model":
            inputs, outputs = map(protocol.describe, await self._ports())
            about = {"name": self._name, "versions": [_VERSION], "platform": "burnish"}
            return JSONResponse({**about, "inputs": inputs, "outputs": outputs})
        if path.endswith("/ready"):
            await self._require_replica()
        return Response()

    async def _call(self, method: str, *arguments: Any) -> Any:
        for _ in range(_ATTEMPTS):
            try:
                answer = await getattr(self._replicas, method).remote(*arguments)
            except RayActorError:
                continue
            self._last_answer = time.monotonic()
            return answer
        raise RefusalError(503, f"{_ATTEMPTS} replicas in turn died on this request")

    async def _ask_ports(self, seconds: float, status: int) -> Ports:
        try:
            ports: Ports = await asyncio.wait_for(self._call("ports"), seconds)
        except TimeoutError:
            raise RefusalError(status, "no replica is ready; try again later") from None
        self._known_ports = ports
        return ports

    async def _ports(self) -> Ports:
        return self._known_ports or await self._ask_ports(_REPLICA_SECONDS, 503)

    async def _require_replica(self) -> None:
        # Busy replicas are ready, though a question would wait in their queues. The protocol has a
        # 4xx say "not ready".
        if time.monotonic() - self._last_answer > _READY_SECONDS:
            await self._ask_ports(_READY_SECONDS, 400)

    async def _body(self, request: Request) -> bytes:
        limit = self._max_request_bytes
        if int(request.headers.get("content-length", 0)) > limit:
            raise protocol.too_large(limit)
        parts, size = [], 0
        try:
            async for part in request.stream():
                if (size := size + len(part)) > limit:
                    raise protocol.too_large(limit)
                parts.append(part)
        except ClientDisconnect:
            raise RefusalError(400, "the body is incomplete") from None
        encoding = request.headers.get("content-encoding", "").lower()
        return protocol.decompressed(b"".join(parts), encoding, limit)

    async def _infer(self, request: Request) -> Response:
        if self._admitted >= self._max_queue:
            raise RefusalError(
                503, f"the queue of {self._max_queue} requests is full; try again later"
            )
        self._admitted += 1
        try:
            body, length = await self._body(request), request.headers.get(protocol.JSON_LENGTH)
            query = protocol.parse_query(body, length, *await self._ports())
            answer = await self._call("infer", query.inputs, list(query.outputs))
        finally:
            self._admitted -= 1
        if isinstance(answer, RefusalError):
            raise answer
        header = {"model_name": self._name, "model_version": _VERSION, "parameters": answer[1]}
        content, headers = protocol.encode_answer(query, answer[0], header)
        return Response(content, headers=headers)


def application(
    model: str | os.PathLike[str],
    *,
    name: str | None = None,
    replicas: int = 1,
    device: str = "auto",
    threads: int | None = None,
    gpu_share: float | None = None,
    max_batch: int = 32,
    batch_wait_ms: float = 0,
    pad: Mapping[str, float] | None = None,
    max_queue: int = 256,
    max_request_bytes: int = 64 << 20,
    gateways: int = 1,
    plugins: Sequence[str | os.PathLike[str]] = (),
    **options: Any,
) -> serve.Application:
    """Serves an engine or an ONNX model over the Open Inference Protocol. Pass it to `serve.run`.

    Every node must be able to read `model`. `options` are those of `burnish.load` or `build`.
    """
    source, resources = place(model, replicas, device, threads, gpu_share, plugins, options)
    name = source.path.stem if name is None else name
    if not name or "/" in name:
        raise InputError(f"the name {name!r} cannot be part of a route; choose another")
    if not 0 <= batch_wait_ms < float("inf"):
        raise InputError(f"batch_wait_ms is {batch_wait_ms}; use 0 or more")
    quiet = {"enable_access_log": False}
    workers = serve.deployment(
        Replica,
        num_replicas=replicas,
        ray_actor_options=resources,
        # Waiting requests are worth most in a replica, which picks those of like sizes.
        max_ongoing_requests=4 * max(positive("max_batch", max_batch), 32),
        health_check_period_s=2,
        max_constructor_retry_count=2,
        logging_config=quiet,
    ).bind(source, max_batch, batch_wait_ms / 1e3, dict(pad or {}))
    front: serve.Application = serve.deployment(
        Gateway,
        num_replicas=positive("gateways", gateways),
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=positive("max_queue", max_queue) + _SPARE_REQUESTS,
        max_queued_requests=max_queue + _SPARE_REQUESTS,
        logging_config=quiet,
    ).bind(workers, name, max_queue, positive("max_request_bytes", max_request_bytes))
    return front
