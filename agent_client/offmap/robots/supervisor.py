"""What `offmap ros` decides: when steps are sent, when the robot is locked, and what its status is. It needs no ROS.

One thread calls the methods here, and never waits for a verdict: that would delay the messages' times. A second
thread alone uses the monitor.
"""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from offmap.client.monitor import Monitor
from offmap.errors import InputError, OffmapError
from offmap.protocol.finding import Finding
from offmap.protocol.halt import Cause
from offmap.protocol.verdict import Verdict
from offmap.robots.alignment import AlignedStep, Aligner, feature_names, open_topics, silence_reason
from offmap.robots.mapping import TopicMapping
from offmap.robots.topics import MessageType, Topic
from offmap.spaces import Array

log = logging.getLogger("offmap")

_CLOSING_POLL_SECONDS = 0.1
_ECHO_SECONDS = 0.1
_RATE_TOLERANCE = 0.05
_LONGEST_STEP_BACK = 1.0
UNDELIVERED = "the stop has not been delivered yet"

Connect = Callable[[Callable[[Verdict], None]], Monitor]
"""Opens the monitor, given its `on_halt`."""


class Status(NamedTuple):
    """The robot may move when `ready` (no command has come yet), `running`, and at a `warning`."""

    state: Literal["starting", "ready", "running", "warning", "halted"]
    text: str
    halt_id: str | None = None

    @property
    def locked(self) -> bool:
        return self.state in ("starting", "halted")


class Supervisor:
    """`wake` is called, from any thread, when the status must be published at once.

    Whoever stops the robot sets `stopped`, which confirms the halt. `max_lag` is how many seconds scoring may fall
    behind, and `start_timeout` how long the topics have to appear.
    """

    def __init__(
        self,
        mapping: TopicMapping,
        connect: Connect,
        wake: Callable[[], None],
        start_timeout: float = 10.0,
        max_lag: float = 1.0,
    ) -> None:
        self._mapping, self._wake, self._start_timeout = mapping, wake, start_timeout
        self.types: dict[str, MessageType] = {}
        """Filled by the caller, as it finds the topics."""
        self.missing: str | None = None
        """Something else that the caller has yet to find, such as the stop's service."""
        self.observed: list[Topic] = []
        self.stopped = threading.Event()
        self.doubt = UNDELIVERED
        """Why `stopped` is not set, during a halt."""
        self._halted: Status | None = None
        self._waiting_since: float | None = time.monotonic()
        self._waiting_for = "the service"
        self._aligner: Aligner | None = None
        self._expected: dict[str, tuple[str, ...]] = {}
        self._early: dict[str, tuple[float, Any]] = {}
        self._now = self._commands_from = 0.0
        self._new_episode = self._closing = False
        self.verdict: Verdict | None = None
        self._backlog = threading.Semaphore(max(2, round(max_lag * mapping.rate)))
        self._worker = ThreadPoolExecutor(1, "offmap-steps")
        self._connecting: Future[Monitor] = self._worker.submit(connect, self._on_halt)

    @property
    def status(self) -> Status:
        if halted := self._halted:
            return halted
        if self._waiting_since is not None:
            return Status("starting", f"waiting for {self._waiting_for}")
        if (verdict := self.verdict) is None:
            return Status("ready", f"waiting for a command on {', '.join(s.topic for s in self._mapping.actions)}")
        if verdict.would_halt or verdict.warning:
            return Status("warning", verdict.reason or ("would halt" if verdict.would_halt else "near its threshold"))
        if verdict.failed:
            return Status("warning", f"the attempt failed: {verdict.failure_reason}")
        return Status("running", "nominal")

    def receive(self, topic: str, now: float, message: Any) -> None:
        self.advance(now)
        # The stop command may be sent on the action's own topic, and is not the controller's.
        if now < self._commands_from and any(source.topic == topic for source in self._mapping.actions):
            return
        if self._aligner is None:
            self._early[topic] = (now, message)
            return
        try:
            self._aligner.receive(topic, now, message)
        except InputError as error:
            self._halt(str(error), "invalid")

    def advance(self, now: float) -> None:
        """Send the steps that are due. Raises `InputError` if the service refuses, or the model does not fit."""
        before, self._now = self._now, now
        if self._halted:
            self._commands_from = now + _ECHO_SECONDS
        if self._aligner is None:
            self._open_aligner()
        try:
            if self._aligner is not None:
                if now < before - _LONGEST_STEP_BACK:
                    self._aligner.restart(forget_observations=True)
                    self._halt(f"the clock went back by {before - now:.3g} s")
                self._run(self._aligner, now)
        except InputError as error:
            self._halt(str(error), "invalid")
        if self._waiting_since is not None and time.monotonic() - self._waiting_since > self._start_timeout:
            self._halt(f"nothing was heard of {self._waiting_for} within {self._start_timeout:g} s")

    def pause(self) -> None:
        """Call it again and again while a simulator's clock stands still: no step is due, and no topic can speak."""
        if self._waiting_since is not None:
            self._waiting_since = time.monotonic()
        elif not self._halted:
            self._submit(Monitor.idle)

    def restart(self) -> tuple[bool, str]:
        """Begin a new episode, unless a halt stands. Returns whether it did, and a sentence."""
        if not self._halted:
            self._new_episode = True
            return True, "a new episode begins"
        # Until then the other thread waits in `on_halt`.
        if not self.stopped.is_set():
            return False, self.doubt
        restarted, text = self._worker.submit(self._rearm).result()
        if restarted:
            self.stopped.clear()
        return restarted, text

    def wait(self) -> None:
        """Until every step so far has its verdict."""
        self._worker.submit(int).result()

    def close(self) -> None:
        self._closing = True
        self._worker.shutdown()
        if self._connecting.exception() is None:
            # After a crash this raises a halt, which stays unconfirmed.
            with suppress(OffmapError):
                self._connecting.result().close()

    def _open_aligner(self) -> None:
        if not self._connecting.done() or (spaces := self._connecting.result().spaces) is None:
            return
        mapping = self._mapping
        if missing := [key for key in spaces.observations if key not in mapping.observations]:
            raise InputError(f'the model needs the observation "{missing[0]}", which the mapping does not name')
        if spaces.rate and abs(mapping.rate / spaces.rate - 1) > _RATE_TOLERANCE:
            raise InputError(f"the mapping's rate is {mapping.rate:g} Hz, but the model's is {spaces.rate:.4g} Hz")
        if unseen := [name for name in (*mapping.topics, self.missing) if name and name not in self.types]:
            self._waiting_for = ", ".join(unseen)
            return
        self._expected = feature_names(spaces)
        topics = open_topics(mapping, self.types, self._expected)
        self._aligner = Aligner(mapping.rate, *topics, list(spaces.observations))
        self.observed = list(topics[0].values())
        for topic, (received, message) in sorted(self._early.items(), key=lambda item: item[1][0]):
            self._aligner.receive(topic, received, message)

    def _run(self, aligner: Aligner, now: float) -> None:
        if self._halted:
            aligner.restart()
            return
        if not aligner.running:
            if (silence := aligner.silence(now, actions=False)) is None:
                self._waiting_since = None
            elif self._waiting_since is None:
                self._halt(silence_reason(silence), finding=silence)
            else:
                self._waiting_for = f"{silence.feature} on {silence.key}" if silence.feature else str(silence.key)
            return
        self._waiting_since = None
        for event in aligner.steps_before(now):
            if isinstance(event, Finding):
                self._halt(silence_reason(event), finding=event)
                return
            step = self._in_model_order(event, aligner.names)
            if not self._backlog.acquire(blocking=False):
                self._halt(f"scoring cannot keep up with {self._mapping.rate:g} steps a second")
                return
            self._submit(self._send, step._replace(action=None) if self._new_episode else step)
            self._new_episode = False

    def _in_model_order(self, step: AlignedStep, names: dict[str, tuple[str, ...]]) -> AlignedStep:
        def ordered(key: str, values: Array) -> Array:
            given, wanted = names.get(key), self._expected.get(key)
            if not given or not wanted or given == wanted:
                return values
            if missing := [name for name in wanted if name not in given]:
                raise InputError(
                    f'the model needs "{missing[0]}" in {key}, but the mapping gives {", ".join(given):.200}'
                )
            return values[[given.index(name) for name in wanted]]

        observation = {key: ordered(key, values) for key, values in step.observation.items()}
        return AlignedStep(step.time, observation, None if step.action is None else ordered("action", step.action))

    def _halt(self, reason: str, cause: Cause = "unreachable", finding: Finding | None = None) -> None:
        """The robot is locked at once, though the monitor may be busy with a step."""
        if self._aligner is not None:
            self._aligner.restart()
        if not self._halted:
            self._halted = Status("halted", reason)
            self._wake()
            self._submit(lambda monitor: monitor.halt(reason, cause, finding))

    def _submit(self, work: Callable[..., object], *arguments: Any) -> None:
        def guarded() -> None:
            try:
                work(self._connecting.result(), *arguments)
            except Exception as error:
                log.error("%s", error)
                self._halted = self._halted or Status("halted", f"the monitor failed: {error}")
                self._wake()

        self._worker.submit(guarded)

    def _send(self, monitor: Monitor, step: AlignedStep) -> None:
        try:
            # `reset` would restart an agent whose halt has been cleared, which only `restart` may do.
            if step.action is None and not self._halted:
                self.verdict = monitor.reset(step.observation, time=step.time)
            elif step.action is not None and not monitor.halted:
                self.verdict = monitor.step(step.action, step.observation, time=step.time)
        except InputError as error:
            monitor.halt(str(error), "invalid")
        finally:
            self._backlog.release()

    def _rearm(self) -> tuple[bool, str]:
        monitor = self._connecting.result()
        try:
            verdict = monitor.rearm()
        except OffmapError as error:
            return False, str(error)
        if verdict.halted:
            return False, f"halt {verdict.halt_id} has not been cleared: {verdict.reason}"
        self._halted, self.verdict, self._waiting_since = None, None, time.monotonic()
        # A halt that came just now may have called `on_halt` already.
        if (verdict := monitor.check()).halted:
            self._halted = Status("halted", verdict.reason or "halted", verdict.halt_id)
            return False, f"it has been halted again: {verdict.reason}"
        return True, "restarted"

    def _on_halt(self, verdict: Verdict) -> None:
        self._halted = Status("halted", verdict.reason or "halted", verdict.halt_id)
        self._wake()
        while not self.stopped.wait(_CLOSING_POLL_SECONDS):
            if self._closing:
                raise OffmapError(f"the halt is unconfirmed: {self.doubt}")
