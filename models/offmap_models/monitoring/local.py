"""A monitor that scores in the agent's own process."""

import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from queue import SimpleQueue
from typing import Literal

import msgspec

from offmap.client.latch import Latch
from offmap.client.monitor import Monitor
from offmap.client.options import Options
from offmap.errors import InputError
from offmap.files import write_atomically
from offmap.protocol.halt import Halt, check_name
from offmap.protocol.messages import HISTORY_STEPS, VERSION, Step, Welcome
from offmap.protocol.verdict import Verdict, verdict_of
from offmap_models.loading.open_model import open_model
from offmap_models.monitoring.agent_state import AgentState, Incident, score, start, terms_of
from offmap_models.monitoring.detector import detectors_by_source
from offmap_models.storage.model_folder import Model, decode_versioned

log = logging.getLogger("offmap")

_FORMAT = 1
_KEPT_CLEARED = 1000


@dataclass(frozen=True)
class _Stored:
    format_version: int
    halts: list[Halt]


class _HaltFile:
    """The halts in force and the latest cleared ones. Without a path they are kept in memory only."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._writing = threading.Lock()
        self.halts: dict[str, Halt] = {}
        if path is not None and path.exists():
            self.halts = {halt.id: halt for halt in decode_versioned(path, path.read_bytes(), _Stored, _FORMAT).halts}
        try:
            self.note([])
        except OSError as error:
            raise InputError(f"halts cannot be kept in {path}: {error.strerror}") from error

    def note(self, changed: list[Halt]) -> None:
        with self._writing:
            cleared = {halt.id: halt for halt in self.halts.values() if not halt.active}
            halts = self.halts | {halt.id: halt for halt in changed} | cleared
            for halt_id in list(cleared)[:-_KEPT_CLEARED]:
                del halts[halt_id]
            if self._path is not None:
                write_atomically(self._path, msgspec.json.encode(_Stored(_FORMAT, list(halts.values()))))
            self.halts = halts


class _Local:
    """The transport. It scores on a thread of its own, so that a stuck device cannot hold the agent past `timeout`."""

    problem = "scoring is too slow"
    reachable = True

    def __init__(self, model: Model, rule: str | None, device: str, file: _HaltFile, options: Options) -> None:
        self._model, self._file, self._options = model, file, options
        self._detectors, refused = detectors_by_source(model, rule, device)
        self._terms = {source: terms_of(detector) for source, detector in self._detectors.items()}
        self.welcome: Welcome | None = Welcome(VERSION, model.name, model.spaces, self._terms, refused, 0)
        self._position: AgentState | None = None
        self._queue: SimpleQueue[tuple[Step, Future[Verdict]] | None] = SimpleQueue()

    def open(self, latch: Latch) -> Future[None]:
        self._latch = latch
        for halt in self._file.halts.values():
            if halt.active:
                latch.learn(halt)
        threading.Thread(target=self._work, name="offmap-local", daemon=True).start()
        opened: Future[None] = Future()
        opened.set_result(None)
        return opened

    def submit(self, step: Step, wanted: bool) -> Future[Verdict]:
        future: Future[Verdict] = Future()
        if self._queue.qsize() < HISTORY_STEPS:
            self._queue.put((step, future))
        else:
            future.set_exception(InputError(f"scoring has fallen {HISTORY_STEPS} steps behind"))
        return future

    def _work(self) -> None:
        while job := self._queue.get():
            try:
                job[1].set_result(self._judge(job[0]))
            except InputError as error:
                job[1].set_exception(error)

    def _judge(self, step: Step) -> Verdict:
        position = self._position if step.step and self._position else start(self._detectors[step.source])
        position.check(step.step, step.data)
        [outcome] = score([(position, step.data)])
        self._position, options = position.after(outcome), self._options
        if self._latch.held is None and (outcome.invalid or (outcome.fired and not options.shadow)):
            incident = Incident(position, step.data, outcome)
            self._latch.learn(incident.halt(options.agent, self._model.name, dict(options.labels or {})))
            # An `on_halt` that ends the process must find the halt on disk.
            self.sync()
        return verdict_of(position.reply(outcome), self._terms[step.source])

    def abandon(self) -> None:
        """The step is still scored, and can still halt the agent."""

    def sync(self) -> None:
        try:
            self._file.note([replace(halt, confirmed=self._latch.confirmed) for halt in self._latch.standing()])
        except OSError as error:
            log.error("the halt holds, but would not survive a restart: %s", error)

    def close(self) -> None:
        self._queue.put(None)


class LocalMonitor(Monitor):
    """`offmap.connect` without a service: the same `reset`, `step` and verdicts, for a machine with no network.

    Args:
        model: A model folder or a shipped model's name.
        store: A file that keeps this agent's halts through restarts. Without one they end with the process.
        rule: As for `offmap serve`, like `device`. The other arguments are those of `connect`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        agent: str = "local",
        on_halt: Callable[[Verdict], object] | None = None,
        store: str | os.PathLike[str] | None = None,
        rule: str | None = None,
        device: str = "cpu",
        timeout: float = 1.0,
        on_unreachable: Literal["halt", "continue"] = "halt",
        shadow: bool = False,
        labels: Mapping[str, str] | None = None,
        max_gap: float | None = None,
    ) -> None:
        limits = Options(agent=agent, timeout=timeout, on_unreachable=on_unreachable, max_gap=max_gap)
        options = replace(limits, on_halt=on_halt, shadow=shadow, labels=labels)
        self._file = _HaltFile(None if store is None else Path(store))
        super().__init__(_Local(open_model(os.fspath(model)), rule, device, self._file, options), options)

    def clear(self, halt_id: str, *, by: str, reason: str) -> None:
        """Permit the agent to restart, by `reset`. This is the operator's act: call it from a button or a prompt."""
        check_name(by, "the operator's name")
        if not reason.strip():
            raise InputError("clearing a halt needs a reason")
        halt = next((halt for halt in self._latch.standing() if halt.id == halt_id), None)
        if halt is None and halt_id not in self._file.halts:
            raise InputError(f"there is no halt {halt_id!r}")
        if halt is not None:
            cleared = replace(halt, active=False, cleared_time=time.time(), cleared_by=by, cleared_reason=reason)
            self._file.note([replace(cleared, confirmed=self._latch.confirmed)])
            self._latch.learn(cleared)
