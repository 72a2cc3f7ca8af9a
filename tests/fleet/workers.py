"""Agents that try to act whatever they are told, and note each broken promise."""

import itertools
import threading
import time
from contextlib import suppress

import offmap
from tests.fleet.topology import AGENT_TOKEN
from tests.toy import ToyEnv

_PERIOD_SECONDS = 0.05


class Pulse:
    """Adds up the time for which this whole process did not run, as happens on a busy machine."""

    def __init__(self):
        self._lost, self._beat = 0.0, time.monotonic()
        self._lock = threading.Lock()
        self.ending = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self):
        while not self.ending.wait(_PERIOD_SECONDS):
            self.lost_seconds()

    def lost_seconds(self):
        with self._lock:
            before, self._beat = self._beat, time.monotonic()
            self._lost += max(0.0, self._beat - before - 2 * _PERIOD_SECONDS)
            return self._lost


class Machine(ToyEnv):
    """Counts the actions that it is given while stopped by a halt that no operator has `permitted`."""

    def __init__(self, permitted):
        super().__init__(length=200)
        self.permitted = permitted
        self.stops = []
        self.forbidden_actions = 0
        self.break_next = False

    def step(self, action):
        self.forbidden_actions += any(stop.halt_id not in self.permitted for stop in self.stops)
        self.broken, self.break_next = self.break_next, False
        return super().step(action)


class Worker:
    def __init__(self, name, url, timeout, permitted, pulse):
        self.name, self.timeout, self._pulse = name, timeout, pulse
        self.machine = Machine(permitted)
        self.faults = []
        self.scored = 0
        self.longest_step = 0.0
        self._ending = threading.Event()
        options = {"token": AGENT_TOKEN, "timeout": timeout, "connect_timeout": 60, "max_gap": 60}
        self._env = offmap.Monitored(self.machine, url, agent=name, on_halt=self.machine.stops.append, **options)
        with suppress(offmap.Halted):
            self._env.reset(seed=0)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def stop(self):
        """The verdict that stopped it, until that halt is permitted."""
        return next((stop for stop in self.machine.stops if stop.halt_id not in self.machine.permitted), None)

    def _run(self):
        try:
            for action in itertools.cycle(range(3)):
                if self._ending.wait(_PERIOD_SECONDS):
                    return
                if not self._step(action):
                    with suppress(offmap.Halted):
                        self._timed(self._env.reset)
        except Exception as error:
            self.faults.append(f"{self.name} crashed: {error!r}")

    def _step(self, action):
        """Whether the episode goes on."""
        self.machine.broken = False
        try:
            *_, truncated, info = self._timed(self._env.step, action)
        except offmap.Halted:
            return False
        verdict = info["offmap"]
        if not verdict["halted"] and (self.machine.broken or verdict["cusum"] is None):
            self.faults.append(f"{self.name} may act after a step that was novel or unscored: {verdict}")
        self.scored += not verdict["halted"]
        return not truncated

    def _timed(self, call, *arguments):
        start, lost = time.monotonic(), self._pulse.lost_seconds()
        try:
            return call(*arguments)
        finally:
            took = time.monotonic() - start - (self._pulse.lost_seconds() - lost)
            self.longest_step = max(self.longest_step, took)

    def close(self):
        self._ending.set()
        self._thread.join()
        self._env.close()
