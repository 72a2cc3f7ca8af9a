"""The blocking client."""

import inspect
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent import futures
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Literal

from typing_extensions import Self

from offmap.client.address import DEFAULT_URL
from offmap.client.base import BaseMonitor
from offmap.client.latch import Latch, Stop
from offmap.client.options import DEFAULT_MAX_GAP, Hook, Options, Store
from offmap.client.shared_latch import Transport
from offmap.client.websocket import WebSocketTransport
from offmap.errors import InputError
from offmap.protocol.attempts import DEFAULT_MAX_FAILURES
from offmap.protocol.finding import Finding
from offmap.protocol.halt import Cause
from offmap.protocol.verdict import Verdict


class Monitor(BaseMonitor):
    """Has one agent's steps scored. Use it from one thread at a time."""

    def __init__(self, transport: Transport, options: Options) -> None:
        for name, hook in options.hooks.items():
            if inspect.iscoroutinefunction(hook):
                raise InputError(f"{name} is a coroutine function, which only connect_async can await")
        super().__init__(transport, options)
        try:
            futures.wait([self._opened], options.connect_timeout)
        except BaseException:
            self._close()
            raise
        self._settle_opening()

    def reset(
        self, observation: Any, h: Any = None, *, time: float | None = None, task: str | int | None = None
    ) -> Verdict:
        """Start an episode, which is one attempt at `task`. An agent that passes its own `h` here always passes it."""
        self._end_episode()
        self._send_reset(observation, h, time, task)
        return self._finish(0)

    def step(
        self, action: Any, observation: Any, h: Any = None, *, time: float | None = None, paused: bool = False
    ) -> Verdict:
        """Score `observation`, which followed `action`, and which the sensor took at `time` (in seconds).

        `paused` says that the loop stood still on purpose since the last step, so that this is no gap.
        """
        self._send_step(action, observation, h, time, paused)
        return self._finish(self._options.max_lag)

    def check(self, action: Any = None) -> Verdict:
        """Call this just before acting, and act only if it is not `halted`. A wild `action` is a halt."""
        self._check_usable()
        if self._latch.held is None:
            self._get_up_to_date()
        verdict = self._latest if action is None else self._check_action(action)
        return verdict if self._shared.update(Latch.check) else self._stop(self._held_verdict())

    def rearm(self) -> Verdict:
        """Call this before moving to a start pose, and move only if it is not `halted`. It ends the episode."""
        self._end_episode()
        self.idle()
        self._shared.update(Latch.rearm)
        return self._stop(self._held_verdict())

    def halt(self, reason: str, cause: Cause = "operator", finding: Finding | None = None) -> Verdict:
        """Halt this agent for a fault that its own program has found, such as a silent sensor."""
        self._halt_on_request(reason, cause, finding)
        return self._stop(self._held_verdict())

    @property
    def taken_over(self) -> str | None:
        """Ask this before each of a person's commands, as you call `check` before each of the policy's."""
        self.check()
        if (operator := super().taken_over) is None:
            self.check()  # If the take-over has just ended, `on_halt` is due again.
        return operator

    def wait_until_cleared(self, timeout: float | None = None) -> bool:
        """Block until no halt stands, and return True; or return False after `timeout` seconds."""
        if self.halted:
            self._stop(self._held_verdict())
        return self._shared.wait_for(lambda: not self._latch.standing, timeout)

    def close(self) -> None:
        try:
            self._prepare_to_close()
        finally:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._halt_for_crash(error)
        self.close()

    def _prepare_to_close(self) -> None:
        if self._process == os.getpid() and not self._shared.closed:
            # Wrappers, and loops that close in `finally`, pass no error on.
            self._halt_for_crash(sys.exc_info()[1])
            self.idle()
            wait_for_verdicts([self], 0)
            if self._options.on_halt is not None:
                self._stop(self._held_verdict())
            self._tell_news()

    def _get_up_to_date(self) -> None:
        # After Ctrl-C in `step`, its verdict is still to come.
        if len(self._latch.awaited) > self._options.max_lag and threading.get_ident() == self._loop_thread:
            wait_for_verdicts([self], self._options.max_lag)
        super()._get_up_to_date()

    def _end_episode(self) -> None:
        self._check_usable()
        wait_for_verdicts([self], 0)
        self._forget_episode()
        if self.halted:
            self._stop(self._held_verdict())
        self._tell_news()

    def _finish(self, lag: int) -> Verdict:
        if len(self._latch.awaited) > lag:
            wait_for_verdicts([self], lag)
        return self._deliver()

    def _deliver(self) -> Verdict:
        if self._latch.held is None:
            super()._get_up_to_date()
        verdict = self._stop(self._collect())
        self._tell_news()
        return verdict

    def _tell_news(self) -> None:
        for hook, verdict in self._take_news():
            hook(verdict)

    def _stop(self, verdict: Verdict) -> Verdict:
        """Return once `on_halt` has ended, in whichever thread it runs."""
        if not verdict.halted:
            return verdict
        if self._is_stopping_elsewhere() and self._stopping_thread == threading.get_ident():
            self._end_stop(Stop.DUE)  # Ctrl-C came just before or after `on_halt`.
        if self._begin_stop():
            with self._stopping():
                self._call_on_halt(verdict)
        elif self._is_stopping_elsewhere():
            self._shared.wait_for(lambda: not self._is_stopping_elsewhere())
        self._raise_unheard_error()
        return verdict

    def _stop_unattended(self) -> None:
        if self._options.on_halt is not None and self._begin_stop():
            with self._stopping(unattended=True):
                self._call_on_halt(self._held_verdict())

    def _call_on_halt(self, verdict: Verdict) -> None:
        if self._options.on_halt is not None:
            self._options.on_halt(verdict)


def wait_for_verdicts(monitors: Sequence[BaseMonitor], lag: int) -> None:
    """Until none of them has more than `lag` outstanding. A verdict that misses its deadline is given up."""
    waiting = [monitor for monitor in monitors if len(monitor._latch.awaited) > lag]
    if not waiting:
        return
    wakes: SimpleQueue[None] = SimpleQueue()
    try:
        # Verdicts mostly come in order, so the last one alone wakes the loop.
        while seconds := {each: left for each in monitors if (left := each._seconds_to_wait(lag)) is not None}:
            last = next(reversed(seconds))
            last._shared.wake = partial(wakes.put, None)
            if len(last._latch.awaited) > lag:
                with suppress(Empty):
                    wakes.get(timeout=min(seconds.values()))
    finally:
        for monitor in waiting:
            monitor._shared.wake = None


def connect(
    url: str = DEFAULT_URL,
    *,
    agent: str,
    on_halt: Hook | None = None,
    on_warning: Hook | None = None,
    on_failure: Hook | None = None,
    model: str | None = None,
    token: str | None = None,
    timeout: float = 1.0,
    connect_timeout: float = 5.0,
    on_unreachable: Literal["halt", "continue"] = "halt",
    shadow: bool = False,
    labels: Mapping[str, str] | None = None,
    max_gap: float | None = DEFAULT_MAX_GAP,
    max_lag: int = 0,
    max_failures: int | None = DEFAULT_MAX_FAILURES,
    store: Store = None,
) -> Monitor:
    """Put an agent under the service at `url`.

    Args:
        agent: The id under which it is halted and cleared. One live agent may use it at a time.
        on_halt: Stops the machine and flushes queued actions. It is called once for each stop, from
            another thread if the halt comes while the loop is busy.
        on_warning: Called in the loop's thread each time the warning level is crossed, so the agent can slow down.
        on_failure: Called in the loop's thread, once for each attempt at the task that fails.
        model: Which of the service's models scores it, if there are several.
        token: The agent token; by default `OFFMAP_TOKEN`.
        timeout: Seconds to wait for each verdict.
        connect_timeout: Seconds to wait for the first connection.
        on_unreachable: Whether a missed deadline halts the agent or leaves the step unscored.
        shadow: Report novelty as `would_halt` and do not halt for it.
        labels: Names and values by which operators group its halts.
        max_gap: Halt if the loop lets this many seconds pass without a step. None turns this off.
        max_lag: Let `step` return with a verdict up to this many steps old, and not wait for its own.
        max_failures: Halt when this many attempts in a row have failed. None turns this off.
        store: The file that keeps its halts for its next process: by default one in the user's state folder,
            and none if False.

    Raises:
        InputError: An argument is unusable, halts cannot be kept on disk, or the service refuses the agent.
    """
    options = Options(
        agent=agent,
        on_halt=on_halt,
        on_warning=on_warning,
        on_failure=on_failure,
        model=model,
        token=token,
        timeout=timeout,
        connect_timeout=connect_timeout,
        on_unreachable=on_unreachable,
        shadow=shadow,
        labels=labels,
        max_gap=max_gap,
        max_lag=max_lag,
        max_failures=max_failures,
        store=store,
    )
    return Monitor(WebSocketTransport(url, options), options)
