"""What every monitor does around a step, whichever transport scores it and however it waits."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from offmap.client.latch import Latch
from offmap.client.options import Options
from offmap.errors import InputError, NotFinite, OffmapError
from offmap.protocol.halt import MAX_REASON, Cause, Halt
from offmap.protocol.messages import Source, Step, Welcome
from offmap.protocol.verdict import Verdict, under, verdict_for

log = logging.getLogger("offmap")

# A running loop picks up a halt in its next step, where `on_halt` cannot race with an action.
# Only a loop that takes longer than this is stopped from another thread.
_GRACE_SECONDS = 0.05


class Transport(Protocol):
    """Carries steps to a judge and halts to the latch. No method blocks, except `close`."""

    welcome: Welcome | None
    problem: str
    """Why the judge could last not be reached."""
    reachable: bool
    """False from `abandon` until contact is made again."""

    def open(self, latch: Latch) -> Future[None]:
        """Done once `welcome` is set, or failed with the refusal."""

    def submit(self, step: Step, wanted: bool) -> Future[Verdict]:
        """Gives any halt to the latch before the verdict. If not `wanted`, nobody waits for it."""

    def abandon(self) -> None:
        """The deadline has passed."""

    def sync(self) -> None:
        """The latch has a halt of the client's own making, or `on_halt` has ended."""

    def close(self) -> None: ...


class Pending(NamedTuple):
    """A step on its way. Without a future there is nothing to wait for."""

    step: int
    deadline: float
    future: Future[Verdict] | None

    @property
    def seconds_left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())


class BaseMonitor(ABC):
    def __init__(self, transport: Transport, options: Options) -> None:
        self._transport = transport
        self._options = options
        self._latch = Latch(self._start_grace)
        self._closed = threading.Event()
        self._step: int | None = None
        self._source: Source = "model"
        self._quiet_since: float | None = None
        self._warned: set[str] = set()
        self._opened = transport.open(self._latch)
        if options.max_gap is not None:
            threading.Thread(target=self._watch_gaps, args=[options.max_gap], daemon=True).start()

    @property
    def halted(self) -> bool:
        """Whether the agent may not act: true from a halt until the first reset after its clearing."""
        return self._latch.held is not None

    def idle(self) -> None:
        """Say that the machine is at rest, so that `max_gap` does not count until the next step."""
        self._quiet_since = None

    @abstractmethod
    def _stop_unattended(self) -> None:
        """Call `on_halt` on behalf of a loop that is not in a step."""

    def _settle_opening(self) -> None:
        if not self._opened.done():
            self._lose_contact(0, f"no connection within {self._options.connect_timeout:g} s")
        elif error := self._opened.exception():
            self._close()
            raise error

    def _close(self) -> None:
        self._closed.set()
        self._transport.close()

    def _begin_reset(self, observation: Any, h: Any) -> Pending:
        self._latch.rearm()
        self._step = None
        self._source = "model" if h is None else "agent"
        return self._begin(0, observation, None, h)

    def _begin_step(self, action: Any, observation: Any, h: Any) -> Pending:
        if self._step is None and not self.halted:
            raise InputError("step before reset: an episode starts with reset")
        if self._step is None:
            return Pending(0, 0.0, None)
        return self._begin(self._step + 1, observation, action, h)

    def _begin(self, step: int, observation: Any, action: Any, h: Any) -> Pending:
        if self._closed.is_set():
            raise OffmapError("the monitor is closed")
        self._quiet_since = None
        deadline = time.monotonic() + self._options.timeout
        welcome = self._transport.welcome
        if welcome is None:
            self._step = step
            return Pending(step, deadline, None)
        try:
            data = self._pack(welcome, step, observation, action, h)
        except InputError as error:
            self._refuse(step, error)
            return Pending(step, deadline, None)
        self._step = step
        # A known outage must not slow every step of an agent that carries on, or has stopped already.
        wanted = self._transport.reachable or not (self.halted or self._options.on_unreachable == "continue")
        future = self._transport.submit(Step(step, self._source, data), wanted)
        return Pending(step, deadline, future if wanted else None)

    def _pack(self, welcome: Welcome, step: int, observation: Any, action: Any, h: Any) -> bytes:
        terms, taker = welcome.terms.get(self._source), f"model {welcome.model}"
        if terms is None:
            raise InputError(welcome.refused[self._source])
        if step and action is None:
            raise InputError("the action is missing")
        if h is not None and self._source == "model":
            raise InputError("h was not given at reset: an agent sends its own h in every step or in none")
        if terms.rule is None:
            self._warn_once(f"{taker} is not calibrated: steps are scored, but no novelty halts this agent")
        if terms.longest_episode is not None and step == terms.longest_episode + 1:
            self._warn_once(
                f"this episode outlasts the {terms.longest_episode} steps that {taker} was calibrated on, "
                "so false halts are likelier than its budget says"
            )
        return welcome.spaces.pack(observation, action, h, h_size=terms.h_size, taker=taker).tobytes()

    def _settle(self, pending: Pending) -> Verdict:
        """The verdict, once the future is done or the deadline has passed."""
        verdict, future = Verdict(step=pending.step), pending.future
        if future is not None and future.done():
            try:
                verdict = future.result()
            except InputError as error:
                self._refuse(pending.step, error)
        elif future is not None:
            self._lose_contact(pending.step, f"no verdict within {self._options.timeout:g} s")
        self._quiet_since = time.monotonic()
        return under(self._latch.held, verdict)

    def _held_verdict(self) -> Verdict:
        halt = self._latch.held
        return Verdict(step=self._step or 0) if halt is None else verdict_for(halt, self._step or 0)

    def _refuse(self, step: int, error: InputError) -> None:
        if step == 0 and not isinstance(error, NotFinite):
            self._step = None
            raise error
        self._halt("invalid", str(error), step)

    def _lose_contact(self, step: int, what: str) -> None:
        reason = f"{what}: {self._transport.problem}"
        self._transport.abandon()
        if self._options.on_unreachable == "halt":
            self._halt("unreachable", reason, step)
        else:
            log.warning("agent %r goes on unmonitored: %s", self._options.agent, reason)

    def _halt(self, cause: Cause, reason: str, step: int | None) -> None:
        if not self.halted:
            agent = self._options.agent
            self._latch.learn(Halt(agent=agent, cause=cause, reason=reason[:MAX_REASON], by=agent, step=step))
            self._transport.sync()

    @contextmanager
    def _confirming(self, verdict: Verdict) -> Iterator[None]:
        """Surrounds the call of `on_halt`, whose return confirms the stop."""
        stopped = False
        try:
            yield
            stopped = True
        finally:
            self._latch.attend(stopped)
            self._transport.sync()
            log.warning("agent %r is halted (%s): %r", self._options.agent, verdict.halt_id, verdict.reason)

    def _start_grace(self) -> None:
        if self._options.on_halt is not None:
            timer = threading.Timer(_GRACE_SECONDS, self._end_grace)
            timer.daemon = True
            timer.start()

    def _end_grace(self) -> None:
        try:
            if self.halted and not self._closed.is_set():
                self._stop_unattended()
        except Exception:
            log.exception("on_halt of agent %r failed, so its stop is unconfirmed", self._options.agent)

    def _watch_gaps(self, max_gap: float) -> None:
        wait = max_gap
        while not self._closed.wait(wait):
            since = self._quiet_since
            wait = max_gap if since is None else since + max_gap - time.monotonic()
            if wait <= 0:
                self._quiet_since, wait = None, max_gap
                self._halt("unreachable", f"the agent sent no step for {max_gap:g} s", self._step)

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("agent %r: %s", self._options.agent, message)
