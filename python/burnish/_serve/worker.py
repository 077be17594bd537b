"""A replica's queue: requests gather while the engine is busy, and then run as a batch."""

from __future__ import annotations

import asyncio
from concurrent.futures import ThreadPoolExecutor

from burnish._errors import Error
from burnish._serve.batching import Arrays, Batcher, Request


class Worker:
    def __init__(self, batcher: Batcher, wait_seconds: float) -> None:
        self._batcher = batcher
        self._wait_seconds = wait_seconds
        self._thread = ThreadPoolExecutor(1, "burnish-engine")
        self._waiting: list[Request] = []
        self._done: dict[Request, asyncio.Event] = {}
        self._loop: asyncio.Task[None] | None = None
        # After this the device cannot be trusted, and the process should be replaced.
        self.fault: Exception | None = None

    async def run(self, inputs: Arrays) -> tuple[Arrays, int]:
        """Returns the outputs, and the rows of the batch that they were computed in."""
        request = self._batcher.admit(inputs)
        done = self._done[request] = asyncio.Event()
        self._waiting.append(request)
        if self._loop is None or self._loop.done():
            self._loop = asyncio.create_task(self._drain())
        try:
            await done.wait()
        finally:
            del self._done[request]
            if request in self._waiting:  # Its client has gone.
                self._waiting.remove(request)
        if isinstance(request.answer, dict):
            return request.answer, request.batch_rows
        raise request.answer or Error(f"the engine failed: {self.fault}")

    async def _drain(self) -> None:
        loop = asyncio.get_running_loop()
        if sum(request.rows for request in self._waiting) < self._batcher.max_batch:
            await asyncio.sleep(self._wait_seconds)
        while self._waiting:
            batch = self._batcher.take(self._waiting)
            try:
                await loop.run_in_executor(self._thread, self._batcher.run, batch)
            except Exception as error:
                self.fault = error
            for request in batch:
                if request in self._done:
                    self._done[request].set()
