"""One monitor for each env of a vector env. Both vector wrappers are thin layers over this.

Invariants:
- A halted env is neither stepped nor reset. If it cannot sit out alone, or nobody is left, the call raises.
- The loop is told that the env's episode ended when it is halted, and again before it restarts.
- All envs' steps are sent before any verdict is awaited, so they share a batch and a deadline.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from offmap.client.base import Pending
from offmap.client.monitor import Monitor
from offmap.client.options import Options
from offmap.client.websocket import WebSocketTransport
from offmap.envs.paused_envs import Rest, Seats
from offmap.errors import InputError
from offmap.protocol.verdict import Halted, Verdict

OwnState = Callable[[Any, Any], Any]
OnHalt = Callable[[Verdict], object]


class Turn(NamedTuple):
    """What one env did in a step. `final` is the last observation of an episode that the same step reset."""

    action: Any
    observation: Any
    done: bool
    final: Any = None


class Report(NamedTuple):
    """If `cut`, the wrapper must end the env's episode, on the observation `final`."""

    verdict: Verdict
    cut: bool
    final: Any


@dataclass(eq=False)
class _Member:
    monitor: Monitor
    h: OwnState | None
    observation: Any = None
    verdict: Verdict = field(default_factory=lambda: Verdict(step=0))
    awaits_reset: bool = False
    """Whether the loop expects this env's next step to be a reset."""
    told: bool = False
    """Whether the loop has seen its present halt."""

    @property
    def cleared(self) -> bool:
        return self.monitor.halted and not self.monitor._latch.standing()

    def begin_reset(self, observation: Any) -> Pending:
        return self.monitor._begin_reset(observation, self.h(observation, None) if self.h else None)

    def begin_step(self, action: Any, observation: Any) -> Pending:
        return self.monitor._begin_step(action, observation, self.h(observation, action) if self.h else None)

    def stop(self) -> None:
        self.verdict = self.monitor._stop(self.monitor._held_verdict())


class MonitorGroup:
    def __init__(
        self,
        size: int,
        mode: AutoresetMode,
        seats: Seats | None,
        url: str,
        agent: str | Sequence[str],
        on_halt: OnHalt | Sequence[OnHalt] | None,
        h: Sequence[OwnState] | None,
        options: Mapping[str, Any],
    ) -> None:
        agents = _each([f"{agent}-{n}" for n in range(size)] if isinstance(agent, str) else agent, size, "agent")
        if len(set(agents)) < size:
            raise InputError("each env needs an agent id of its own")
        stops = _each([on_halt] * size if on_halt is None or callable(on_halt) else on_halt, size, "on_halt")
        self._options = [Options(agent=a, on_halt=stop, **options) for a, stop in zip(agents, stops, strict=True)]
        self._hs = _each([None] * size if h is None else h, size, "h")
        self._mode, self._seats, self._url = mode, seats, url
        self._members: list[_Member] = []
        self._rests: dict[int, Rest] = {}
        self._monitors = ExitStack()

    def resetting(self, chosen: Sequence[bool]) -> AbstractContextManager[None]:
        """Surrounds the vector env's reset."""
        for member, wanted in zip(self._connected(), chosen, strict=True):
            if wanted:
                member.monitor.idle()
                member.monitor._latch.rearm()
        return self._resting()

    def judge_reset(self, chosen: Sequence[bool], observations: Sequence[Any]) -> list[Verdict]:
        pending = {}
        for index, (member, observation) in enumerate(zip(self._members, observations, strict=True)):
            member.observation = observation
            if chosen[index]:
                member.awaits_reset = False
                if index not in self._rests:
                    pending[member] = member.begin_reset(observation)
        _finish(pending)
        for member, wanted in zip(self._members, chosen, strict=True):
            member.told = member.verdict.halted if wanted else member.told
        self._require_someone([member for member in self._members if member.verdict.halted])
        return [member.verdict for member in self._members]

    def stepping(self) -> AbstractContextManager[None]:
        """Surrounds the vector env's step."""
        if not self._members or self._members[0].observation is None:
            raise ResetNeeded("step before reset: an episode starts with reset")
        return self._resting(self._restarts)

    def _restarts(self, member: _Member) -> bool:
        due = self._mode == AutoresetMode.SAME_STEP or member.awaits_reset
        return due and self._seats is not None and member.cleared and member.monitor._latch.rearm()

    def judge_step(self, turns: Sequence[Turn]) -> list[Report]:
        pairs = list(zip(self._members, turns, strict=True))
        pending = {}
        for index, (member, turn) in enumerate(pairs):
            if (rest := self._rests.get(index)) and not rest.restart:
                continue
            if rest or member.awaits_reset:
                pending[member] = member.begin_reset(turn.observation)
            else:
                pending[member] = member.begin_step(turn.action, turn.observation if turn.final is None else turn.final)
        _finish(pending)
        if self._mode == AutoresetMode.SAME_STEP:
            again = [(member, turn) for member, turn in pairs if turn.done and not member.monitor.halted]
            _finish({member: member.begin_reset(turn.observation) for member, turn in again}, only_halts=True)
        return [self._report(member, turn, self._rests.get(index)) for index, (member, turn) in enumerate(pairs)]

    def _report(self, member: _Member, turn: Turn, rest: Rest | None) -> Report:
        restarted, halted = rest is not None and rest.restart, member.verdict.halted
        released = halted and member.cleared and self._mode != AutoresetMode.SAME_STEP
        cut = (restarted or released or (halted and not member.told)) and not (turn.done or member.awaits_reset)
        final = member.observation if restarted else turn.observation
        member.observation, member.told = turn.observation, halted
        member.awaits_reset = self._mode == AutoresetMode.NEXT_STEP and (turn.done or cut)
        if turn.done and self._mode != AutoresetMode.SAME_STEP:
            member.monitor.idle()
        return Report(member.verdict, cut, final)

    def _resting(self, restarts: Callable[[_Member], bool] = lambda member: False) -> AbstractContextManager[None]:
        self._rests = {}
        halted = {index: member for index, member in enumerate(self._members) if member.monitor.halted}
        for index, member in halted.items():
            member.stop()
            self._rests[index] = Rest(member.observation, restarts(member))
        self._require_someone([member for member in halted.values() if member.monitor.halted])
        return self._seats.resting(self._rests) if self._seats and self._rests else nullcontext()

    def _require_someone(self, halted: list[_Member]) -> None:
        standing = [member for member in halted if not member.cleared]
        # Before the first reset, a stand-in would have no observation to repeat.
        can_rest = self._seats is not None and all(member.observation is not None for member in halted)
        if len(standing) == len(self._members) or (halted and not can_rest):
            raise Halted((standing or halted)[0].verdict)

    def wait_until_cleared(self, timeout: float | None) -> bool:
        members, start = self._connected(), time.monotonic()
        for member in members:
            if member.monitor.halted:
                member.stop()
        return all(
            member.monitor.wait_until_cleared(None if timeout is None else start + timeout - time.monotonic())
            for member in members
        )

    def close(self) -> None:
        self._members = []
        self._monitors.close()

    def _connected(self) -> list[_Member]:
        if not self._members:
            # Side by side, so that a service that is down costs one connect_timeout and not one for each env.
            with ThreadPoolExecutor(len(self._options)) as threads:
                opening = [threads.submit(Monitor, WebSocketTransport(self._url, each), each) for each in self._options]
            with ExitStack() as opened:
                for future in opening:
                    if future.exception() is None:
                        opened.push(future.result())
                self._members = [_Member(future.result(), h) for future, h in zip(opening, self._hs, strict=True)]
                self._monitors = opened.pop_all()
        return self._members


def _finish(pending: Mapping[_Member, Pending], only_halts: bool = False) -> None:
    def finish(member: _Member, step: Pending) -> None:
        verdict = member.monitor._finish(step)
        if verdict.halted or not only_halts:
            member.verdict = verdict

    # An `on_halt` that raises must not keep the other envs from being stopped.
    with ExitStack() as each:
        for member, step in reversed(list(pending.items())):
            each.callback(finish, member, step)


def _each(values: Sequence[Any], size: int, name: str) -> list[Any]:
    if not isinstance(values, Sequence) or len(values) != size:
        raise InputError(f"{name} must be a list with one entry for each of the {size} envs")
    return list(values)
