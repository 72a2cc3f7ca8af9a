"""The asyncio client."""

import asyncio
import inspect
import time
from collections.abc import Generator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Self

from offmap.client.address import DEFAULT_URL
from offmap.client.base import BaseMonitor, Pending, Transport
from offmap.client.options import Options
from offmap.client.websocket import WebSocketTransport
from offmap.protocol.verdict import Verdict

_POLL_SECONDS = 0.02


class AsyncMonitor(BaseMonitor):
    """`Monitor` with awaitable methods. Awaiting it, or entering it with `async with`, waits for the connection."""

    def __init__(self, transport: Transport, options: Options) -> None:
        self._loop = asyncio.get_running_loop()
        self._entered = False
        super().__init__(transport, options)

    async def reset(self, observation: Any, h: Any = None) -> Verdict:
        await self
        return await self._finish(self._begin_reset(observation, h))

    async def step(self, action: Any, observation: Any, h: Any = None) -> Verdict:
        return await self._finish(self._begin_step(action, observation, h))

    async def wait_until_cleared(self, timeout: float | None = None) -> bool:  # noqa: ASYNC109
        await self
        await self._stop(self._held_verdict())
        start = time.monotonic()
        while self._latch.standing():
            if timeout is not None and time.monotonic() - start >= timeout:
                return False
            await asyncio.sleep(_POLL_SECONDS)
        return True

    async def close(self) -> None:
        try:
            if self._options.on_halt is not None:
                await self._stop(self._held_verdict())
        finally:
            await asyncio.to_thread(self._close)

    async def __aenter__(self) -> Self:
        if not self._entered:
            await _wait(self._opened, self._options.connect_timeout)
            self._entered = True
            self._settle_opening()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def _finish(self, pending: Pending) -> Verdict:
        if pending.future is not None:
            await _wait(pending.future, pending.seconds_left)
        return await self._stop(self._settle(pending))

    async def _stop(self, verdict: Verdict) -> Verdict:
        on_halt = self._options.on_halt
        if verdict.halted and self._latch.claim():
            with self._confirming(verdict):
                if on_halt is not None and inspect.isawaitable(stopping := on_halt(verdict)):
                    await stopping
        return verdict

    def _stop_unattended(self) -> None:
        verdict, on_halt = self._held_verdict(), self._options.on_halt
        if on_halt is not None and self._latch.claim():
            with self._confirming(verdict):
                # A plain function runs here, so that it stops the machine even if the event loop is stuck.
                if inspect.isawaitable(stopping := on_halt(verdict)):
                    asyncio.run_coroutine_threadsafe(asyncio.wait_for(stopping, None), self._loop).result()


async def _wait(future: Future[Any], seconds: float) -> None:
    loop, done = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # The loop has closed, so nobody waits any more.
            loop.call_soon_threadsafe(done.set)

    future.add_done_callback(wake)
    timer = loop.call_later(seconds, done.set)
    try:
        await done.wait()
    finally:
        timer.cancel()


def connect_async(url: str = DEFAULT_URL, **options: Any) -> AsyncMonitor:
    """`connect` for asyncio, with the same arguments. `on_halt` may be a coroutine function."""
    checked = Options(**options)
    return AsyncMonitor(WebSocketTransport(url, checked), checked)
