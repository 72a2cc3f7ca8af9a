"""What every monitor does around a step, whichever transport scores it and however it waits."""

import asyncio
import atexit
import logging
import os
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent import futures
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from time import monotonic
from typing import Any, get_args

import numpy as np

from offmap.client.command_guard import wild_command
from offmap.client.forks import refuse_if_forked
from offmap.client.latch import Latch, Stop
from offmap.client.options import Hook, Options
from offmap.client.pace import Pace
from offmap.client.shared_latch import SharedLatch, Transport
from offmap.errors import InputError, NotFinite, OffmapError
from offmap.protocol import step_data
from offmap.protocol.finding import Finding
from offmap.protocol.halt import Cause
from offmap.protocol.messages import PAUSED, Source, Welcome, step_at
from offmap.protocol.verdict import Verdict, failing, under, verdict_for
from offmap.spaces import Spaces, numbers

log = logging.getLogger("offmap")

# A waiting loop shows this often within `max_gap` that it is awake, so that a pause of the whole process is noticed.
_SIGNS_OF_LIFE = 10
# A program that ends without `close` waits this long for an `on_halt` that is still running.
_EXIT_SECONDS = 30.0

_in_on_halt: ContextVar[tuple["BaseMonitor", ...]] = ContextVar("in_on_halt", default=())


class BaseMonitor(ABC):
    def __init__(self, transport: Transport, options: Options) -> None:
        self._transport = transport
        self._options = options
        self._process = os.getpid()
        self._loop_thread: int | None = None
        self._stopping_thread: int | None = None
        self._source: Source = "model"
        self._attempted = 0
        """The number of the latest step that the loop handed over, usable or not."""
        self._acting = False
        """Whether a wrapper has run an action whose observation has not been handed over."""
        self._latest = Verdict(step=0)
        """The latest verdict that came from the detector."""
        self._unheard_warning: Verdict | None = None
        self._unheard_error: BaseException | None = None
        """Raised by `on_halt` in the watchdog's thread."""
        self._handled_error = sys.exc_info()[1]
        """What the loop was handling at its latest step. It went on, so that error did not end it."""
        self._checked: tuple[int, list[float]] | None = None
        """The latest command that was checked, and the number of the step before it."""
        self._pace = Pace()
        self._logged: set[str] = set()
        self._shared = SharedLatch(transport, options, self._stop_unattended)
        self._latch = self._shared.state
        self._opened = transport.open(self._shared)
        # A script that ends on `Halted` still owes the service its confirmation and evidence.
        atexit.register(self._close_at_exit)

    @property
    def halted(self) -> bool:
        """Whether the agent may not act: true from a halt until the first reset after its clearing."""
        refuse_if_forked(self._process, "monitor")
        if self._latch.held is None and not self._shared.closed:
            self._get_up_to_date()
        return not self._shared.update(Latch.check)

    @property
    def spaces(self) -> Spaces | None:
        """What the model takes. None until the service has been reached."""
        welcome = self._transport.welcome
        return welcome.spaces if welcome else None

    @property
    def tasks(self) -> tuple[str, ...]:
        """The names that `reset` takes as its `task`."""
        welcome = self._transport.welcome
        terms = welcome.terms.get(self._source) if welcome else None
        return terms.tasks if terms else ()

    @property
    def taken_over(self) -> str | None:
        """Who has given this halted agent to a person, if a command of that person's may be sent now."""
        self._check_usable()
        self._get_up_to_date()
        take_over = self._shared.update(lambda latch, now: latch.take_over if latch.may_move(now) else None)
        return take_over.by if take_over else None

    def idle(self) -> None:
        """Say that the machine is at rest until the next step, so that neither `max_gap` nor a kill halts it."""
        refuse_if_forked(self._process, "monitor")
        self._shared.update(Latch.rest)

    @abstractmethod
    def _stop_unattended(self) -> None:
        """Call `on_halt` from the watchdog's thread."""

    def _get_up_to_date(self) -> None:
        """A paused process wakes its threads in any order, so a halt may still lie unread."""
        if reading := self._transport.catch_up():
            futures.wait([reading], self._options.timeout)
            self._settle_catch_up(reading)

    def _settle_catch_up(self, reading: futures.Future[None]) -> None:
        if not reading.done():
            what = f"the connection was not read for {self._options.timeout:g} s"
            self._shared.update(lambda latch, now: latch.lose_contact(what, now))

    def _settle_opening(self) -> None:
        if self._opened.done() and (error := self._opened.exception()):
            self._close()
            raise error
        self._shared.update(Latch.open)
        if not self._opened.done():
            what = f"no connection within {self._options.connect_timeout:g} s"
            self._shared.update(lambda latch, now: latch.lose_contact(what, now))

    def _check_usable(self) -> None:
        refuse_if_forked(self._process, "monitor")
        if self._shared.closed:
            raise OffmapError("the monitor is closed")

    def _begin_closing(self) -> None:
        if self._process == os.getpid():
            self._transport.begin_closing()

    def _close(self) -> None:
        if self._process == os.getpid():
            atexit.unregister(self._close_at_exit)
            self._shared.close()

    def _close_at_exit(self) -> None:
        if self._process != os.getpid():
            return
        # Python sets `last_value` for an error that ends the program, and for any error at a prompt.
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        self._halt_for_crash(error, "process")
        self._stop_unattended()
        self._shared.wait_for(lambda: not self._is_stopping_elsewhere(), _EXIT_SECONDS)
        self._shared.close()

    def _halt_for_crash(self, error: BaseException | None, what: str = "loop") -> None:
        """An error that ends the loop in mid-episode leaves the last command applied."""
        if error is None or error is self._handled_error or self._process != os.getpid():
            return
        if self._latch.in_episode:
            self._halt("unreachable", f"the agent's {what} ended with {type(error).__name__} in mid-episode")

    def _halt(self, cause: Cause, reason: str, step: int | None = None, finding: Finding | None = None) -> None:
        self._shared.update(lambda latch, now: latch.halt(cause, reason, now, step=step, finding=finding))

    def _halt_on_request(self, reason: str, cause: Cause, finding: Finding | None) -> None:
        self._check_usable()
        if cause not in get_args(Cause):
            raise InputError(f"a halt's cause must be one of {', '.join(get_args(Cause))}, not {cause!r}")
        if not (isinstance(reason, str) and reason.strip()):
            raise InputError("a halt needs a reason")
        self._halt(cause, reason, finding=finding)

    def _may_run(self, action: Any) -> bool:
        """Whether a wrapper may run `action` now. If it does, it sets `_acting`."""
        self._check_usable()
        if self._acting:
            step = (self._latch.step or 0) + 1
            self._halt("invalid", f"step {step} was interrupted before its observation could be scored", step)
        self._check_action(action)
        return not self.halted

    def _check_action(self, action: Any) -> Verdict:
        """Halt for an action that must not run. Returns the latest verdict, with what shadow mode has spared."""
        step = self._latch.step or 0
        try:
            wild = self._find_wild(self._usable(action), step)
        except InputError as error:
            self._halt("invalid", str(error), step + 1)
            return self._latest
        if wild is None:
            return self._latest
        finding, reason = replace(wild[0], first_step=step + 1), wild[1]
        if self._latch.shadow:
            self._log_once("shadow mode lets commands pass that are far from any nominal one")
        else:
            self._halt("invalid", reason, step + 1, finding)
        return replace(self._latest, would_halt=True, reason=reason, finding=finding)

    def _usable(self, action: Any) -> list[float]:
        """The action's values. Raises `InputError` for one that could not be scored once it had run."""
        given, welcome = numbers(action, "the action"), self._transport.welcome
        values: list[float] = given.ravel().tolist()
        if welcome is None:
            if not np.isfinite(given).all():
                raise NotFinite("the action")
        elif not (actions := welcome.spaces.actions).contains_one(values):
            given = actions.convert(given[None], f"model {welcome.model}")[0]
            if fault := actions.fault(given):
                raise fault
        return values

    def _find_wild(self, command: list[float], step: int) -> tuple[Finding, str] | None:
        welcome = self._transport.welcome
        terms = welcome.terms.get(self._source) if welcome else None
        if welcome is None or terms is None or terms.commands is None:
            return None
        checked, self._checked = self._checked, (step, command)
        before = checked[1] if checked and 0 <= step - checked[0] <= 1 else None
        return wild_command(command, before, terms.commands, welcome.spaces.actions.names)

    def _forget_episode(self) -> None:
        """Its verdicts must have arrived."""
        self._shared.answers.clear()
        self._acting, self._latest, self._checked = False, Verdict(step=0), None

    def _send_reset(self, observation: Any, h: Any, time: Any, task: str | int | None = None) -> None:
        """The earlier episode's verdicts must have been collected."""
        self._check_usable()
        self._shared.update(Latch.rearm)
        self._latest, self._checked = Verdict(step=0), None
        self._source = "model" if h is None else "agent"
        self._send(0, observation, None, h, time, task)

    def _send_step(self, action: Any, observation: Any, h: Any, time: Any, paused: bool = False) -> None:
        self._check_usable()
        if isinstance(time, float) and time == PAUSED:
            time = None  # A broken clock must not restart the scores at every step.
        if self._latch.step is not None:
            self._send(self._latch.step + 1, observation, action, h, PAUSED if paused else time)
        elif self._latch.held is None:
            raise InputError("step before reset: an episode starts with reset")

    def _send(self, step: int, observation: Any, action: Any, h: Any, time: Any, task: str | int | None = None) -> None:
        self._loop_thread, self._attempted, self._handled_error = threading.get_ident(), step, sys.exc_info()[1]
        welcome = self._transport.welcome
        if time is None and welcome and (rate := welcome.spaces.rate) and self._pace.stalled(step, monotonic(), rate):
            time = PAUSED
        try:
            name = self._known_task(task)
            data = None if welcome is None else self._pack(welcome, step, observation, action, h, time)
        except InputError as error:
            if step == 0 and not isinstance(error, NotFinite):
                self._shared.update(Latch.refuse_reset)
                raise
            self._halt("invalid", str(error), step)
        else:
            if data is None:
                self._shared.update(lambda latch, now: latch.send(step, now, awaited=False))
            else:
                self._shared.submit(step_at(name, step, self._source, data))
        self._acting = False

    def _known_task(self, task: str | int | None) -> str | None:
        """None if the model does not tell tasks apart."""
        if task is None or not (tasks := self.tasks):
            return None
        if str(task) not in tasks:
            raise InputError(f"the model has no task {task!r}; it knows {', '.join(map(repr, tasks)):.500}")
        return str(task)

    def _pack(self, welcome: Welcome, step: int, observation: Any, action: Any, h: Any, time: Any) -> bytes:
        terms, taker = welcome.terms.get(self._source), f"model {welcome.model}"
        if terms is None:
            raise InputError(welcome.refused[self._source])
        if step and action is None and welcome.spaces.actions.low:
            raise InputError("the action is missing")
        if h is not None and self._source == "model":
            raise InputError("h was not given at reset: an agent sends its own h in every step or in none")
        if terms.rule is None:
            self._log_once(f"{taker} is not calibrated: steps are scored, but no novelty halts this agent")
        if terms.longest_episode is not None and step == terms.longest_episode + 1:
            self._log_once(
                f"this episode outlasts the {terms.longest_episode} steps that {taker} was calibrated on, "
                "so false halts are likelier than its budget says"
            )
        data = welcome.spaces.pack_bytes(observation, action, h, time, terms.h_size, taker)
        return step_data.compress(welcome.spaces, terms.h_size, data)

    def _seconds_to_wait(self, lag: int) -> float | None:
        """How long to sleep before asking again, or None once at most `lag` verdicts are outstanding."""

        def wait(latch: Latch, now: float) -> float | None:
            latch.wait(now)
            if len(latch.awaited) <= lag:
                return None
            left, max_gap = latch.awaited[0].deadline - now, self._options.max_gap
            return left if max_gap is None else min(left, max_gap / _SIGNS_OF_LIFE)

        return self._shared.update(wait)

    def _collect(self) -> Verdict:
        """One verdict for those that have come since the last call: the first that fired, or else the latest."""
        answers, chosen = self._shared.answers, None
        while answers:
            verdict, before = answers.popleft(), self._latest
            if isinstance(verdict, InputError):
                self._shared.update(Latch.refuse_reset)
                raise verdict
            if verdict.would_halt and verdict.reason is None and before.would_halt:
                # Only the first step of a run that fires is explained.
                verdict = replace(verdict, finding=before.finding, reason=before.reason)
            if verdict.warning and not before.warning:
                self._unheard_warning = verdict
            if chosen is None or not (chosen.halted or (chosen.would_halt and not verdict.halted)):
                chosen = verdict
            self._latest = verdict
        held = self._latch.held
        if self._options.max_lag and held is not None and not (chosen and chosen.halted):
            return self._held_verdict()
        if chosen is None:
            pipelined = self._options.max_lag and self._transport.reachable
            chosen = self._latest if pipelined else Verdict(step=self._attempted)
        return under(held, chosen if chosen.failed else failing(self._latch.attempts.failure, chosen))

    def _held_verdict(self) -> Verdict:
        halt, step = self._latch.held, self._latch.step or 0
        return Verdict(step=step) if halt is None else failing(self._latch.attempts.failure, verdict_for(halt, step))

    def _take_news(self) -> Iterator[tuple[Hook, Verdict]]:
        """The calls of `on_warning` and `on_failure` that are due. Any `on_halt` comes before them."""
        warning, self._unheard_warning = self._unheard_warning, None
        if warning and self._latch.held is None and self._options.on_warning is not None:
            yield self._options.on_warning, warning
        if failure := self._shared.unheard_failure:
            self._shared.unheard_failure = None
            if self._options.on_failure is not None:
                yield self._options.on_failure, under(self._latch.held, failure)

    def _begin_stop(self) -> bool:
        def begin(latch: Latch, _: float) -> bool:
            if latch.stop is Stop.DUE:
                self._stopping_thread = threading.get_ident()
            return latch.begin_stop()

        return self._shared.update(begin)

    def _is_stopping_elsewhere(self) -> bool:
        return self._latch.stop is Stop.RUNNING and self not in _in_on_halt.get()

    @contextmanager
    def _stopping(self, unattended: bool = False) -> Iterator[None]:
        """Surrounds the call of `on_halt`, whose return confirms the stop."""
        outcome, outer = Stop.DUE, _in_on_halt.get()
        try:
            _in_on_halt.set((*outer, self))
            yield
            outcome = Stop.CONFIRMED
        except BaseException as error:
            # An interrupted stop is due again. In the watchdog's thread nothing interrupts.
            # GeneratorExit is what arrives here after Ctrl-C in the entry of the `with`.
            if unattended or not isinstance(error, KeyboardInterrupt | asyncio.CancelledError | GeneratorExit):
                outcome = Stop.FAILED
            if not unattended:
                raise
            self._unheard_error = error
            log.exception("on_halt of agent %r failed, so its stop is unconfirmed", self._options.agent)
        finally:
            _in_on_halt.set(outer)
            self._end_stop(outcome)

    def _end_stop(self, outcome: Stop) -> None:
        halt = self._latch.held
        self._shared.update(lambda latch, _: latch.end_stop(outcome))
        if halt is not None and outcome is not Stop.DUE:
            log.warning("agent %r is halted (%s): %r", self._options.agent, halt.id, halt.reason)

    def _raise_unheard_error(self) -> None:
        error, self._unheard_error = self._unheard_error, None
        if error is not None:
            raise error

    def _log_once(self, message: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            log.warning("agent %r: %s", self._options.agent, message)
