"""The blocking client."""

import inspect
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Literal, Self

from offmap.client.address import DEFAULT_URL
from offmap.client.base import BaseMonitor, Pending, Transport
from offmap.client.options import Options
from offmap.errors import InputError
from offmap.protocol.verdict import Verdict


class Monitor(BaseMonitor):
    """Judges one agent's steps. Use it from one thread at a time."""

    def __init__(self, transport: Transport, options: Options) -> None:
        if inspect.iscoroutinefunction(options.on_halt):
            raise InputError("on_halt is a coroutine function, which only connect_async can await")
        self._stopping = threading.RLock()
        super().__init__(transport, options)
        _wait(self._opened, options.connect_timeout)
        self._settle_opening()

    def reset(self, observation: Any, h: Any = None) -> Verdict:
        """Start an episode. An agent that passes its own `h` here passes it in every step."""
        return self._finish(self._begin_reset(observation, h))

    def step(self, action: Any, observation: Any, h: Any = None) -> Verdict:
        """Judge `observation`, which followed `action`."""
        return self._finish(self._begin_step(action, observation, h))

    def wait_until_cleared(self, timeout: float | None = None) -> bool:
        """Block until no halt stands, and return True; or return False after `timeout` seconds."""
        self._stop(self._held_verdict())
        return self._latch.wait_until_cleared(timeout)

    def close(self) -> None:
        try:
            if self._options.on_halt is not None:
                self._stop(self._held_verdict())
        finally:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _finish(self, pending: Pending) -> Verdict:
        if pending.future is not None:
            _wait(pending.future, pending.seconds_left)
        return self._stop(self._settle(pending))

    def _stop(self, verdict: Verdict) -> Verdict:
        if verdict.halted:
            with self._stopping:
                if self._latch.claim():
                    with self._confirming(verdict):
                        if self._options.on_halt is not None:
                            self._options.on_halt(verdict)
        return verdict

    def _stop_unattended(self) -> None:
        self._stop(self._held_verdict())


def _wait(future: Future[Any], seconds: float) -> None:
    with suppress(TimeoutError):
        future.exception(seconds)


def connect(
    url: str = DEFAULT_URL,
    *,
    agent: str,
    on_halt: Callable[[Verdict], object] | None = None,
    model: str | None = None,
    token: str | None = None,
    timeout: float = 1.0,
    connect_timeout: float = 5.0,
    on_unreachable: Literal["halt", "continue"] = "halt",
    shadow: bool = False,
    labels: Mapping[str, str] | None = None,
    max_gap: float | None = None,
) -> Monitor:
    """Put an agent under the service at `url`.

    Args:
        agent: The id under which it is halted and cleared. One live agent may use it at a time.
        on_halt: Stops the machine and flushes queued actions. It is called once for each stop, from
            another thread if the halt comes while the loop is busy.
        model: Which of the service's models judges it, if there are several.
        token: The agent token; by default `OFFMAP_TOKEN`.
        timeout: Seconds to wait for each verdict.
        connect_timeout: Seconds to wait for the first connection.
        on_unreachable: Whether a missed deadline halts the agent or leaves the step unscored.
        shadow: Report novelty as `would_halt` and do not halt for it.
        labels: Names and values by which operators group its halts.
        max_gap: Halt if the loop lets this many seconds pass without a step.

    Raises:
        InputError: An argument is unusable, or the service refuses the agent.
    """
    from offmap.client.websocket import WebSocketTransport  # Here, because asyncio and websockets are slow to import.

    options = Options(
        agent=agent,
        on_halt=on_halt,
        model=model,
        token=token,
        timeout=timeout,
        connect_timeout=connect_timeout,
        on_unreachable=on_unreachable,
        shadow=shadow,
        labels=labels,
        max_gap=max_gap,
    )
    return Monitor(WebSocketTransport(url, options), options)
