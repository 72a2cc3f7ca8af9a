"""Keeps a replica's active halts and the store in step.

What stops an agent (`record`) takes effect here at once and is written when the store allows.
What lets one go (`commit`) takes effect only once it is written.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar, TypeVarTuple

from offmap.errors import OffmapError
from offmap.protocol.halt import FLEET, Halt
from offmap_service.errors import Unavailable
from offmap_service.state.active_halts import ActiveHalts
from offmap_service.stores.base import Snapshot, Store
from offmap_service.stores.events import Event, merge, raised

log = logging.getLogger("offmap")
T = TypeVar("T")
Args = TypeVarTuple("Args")

_BATCH = 256
_FOLLOW_SECONDS = 0.25
_RETRY_SECONDS = 0.1
_RECOUNT_SECONDS = 5.0
_COMMIT_SECONDS = 3.0


class StoreSync:
    def __init__(self, store: Store, active_halts: ActiveHalts) -> None:
        self.store = store
        self.active_halts = active_halts
        self.cursor = "0"
        self.news = asyncio.Event()
        """Set, and replaced, whenever `cursor` moves."""
        self.read_problem: str | None = "the store has not been read yet"
        self.write_problem: str | None = None
        self.outbox: list[Event] = []
        self.recovered: list[Halt] = []
        """Halts from this replica's last run, to raise again if the store does not know them."""
        self.on_resync: Callable[[bool], None] = lambda replaced: None
        """Called when events may have been missed, with whether the store was emptied or replaced."""
        self._identity: str | None = None
        self._queued = asyncio.Event()
        self._recorded = self._written = 0
        self._progress = asyncio.Condition()
        # Its own threads, so that a frozen store holds up nothing else.
        self._threads = ThreadPoolExecutor(8, "offmap-store")

    def record(self, event: Event) -> None:
        if event.halt is not None:
            # A late copy, as with evidence, must not revive a cleared halt in a store that has lost it.
            event = replace(event, halt=merge(self.active_halts.get(event.halt.id), event.halt))
        self.outbox.append(event)
        self._recorded += 1
        self._queued.set()
        self.active_halts.apply(event)

    def unwritten(self) -> list[Halt]:
        """The active halts that wait to be written, the fleet's first."""
        halts = [event.halt for event in self.outbox if event.kind == "raised" and event.halt]
        return sorted((halt for halt in halts if halt.id in self.active_halts.active), key=lambda h: h.agent != FLEET)

    async def flush(self, seconds: float) -> bool:
        """Wait until all that was recorded so far is written. False if it fails or takes too long."""
        target = self._recorded
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds), self._progress:
                await self._progress.wait_for(lambda: self._written >= target or bool(self.write_problem))
        return self._written >= target

    async def commit(self, events: Sequence[Event]) -> list[Halt]:
        if not await self.flush(_COMMIT_SECONDS):
            raise Unavailable(self.write_problem or f"the store {self.store.name} does not answer")
        halts = await self.ask(self.store.write, events)
        for halt in halts:
            self.active_halts.absorb(halt)
        for event in events:
            if event.halt is None:
                self.active_halts.apply(event)
        return halts

    async def ask(self, question: Callable[[*Args], T], *args: *Args) -> T:
        """Call the store, or fail at once if it is known to be down."""
        if self.read_problem:
            raise Unavailable(self.read_problem)
        return await self._call(question, *args)

    async def find(self, halt_id: str) -> Halt | None:
        if self.active_halts.get(halt_id) is None:
            for halt in await self.ask(self.store.halts, [halt_id]):
                self.active_halts.absorb(halt)
        return self.active_halts.get(halt_id)

    async def _call(self, work: Callable[[*Args], T], *args: *Args) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *args)

    async def keep_writing(self) -> None:
        while await self._queued.wait():
            try:
                await self._write(self.outbox[:_BATCH])
                problem = None
            except Exception as error:
                problem = str(error)
            log_change(self.write_problem, problem, "halts are written again")
            self.write_problem = problem
            async with self._progress:
                self._progress.notify_all()
            if problem:
                await asyncio.sleep(_RETRY_SECONDS)
            elif not self.outbox:
                self._queued.clear()

    async def _write(self, events: list[Event]) -> None:
        halts = await self._call(self.store.write, events)
        del self.outbox[: len(events)]
        self._written += len(events)
        for halt in halts:
            self.active_halts.absorb(halt)

    async def open(self) -> None:
        """Read the store. One that is down is left to `keep_reading`."""
        try:
            await self._resync()
        except Unavailable as error:
            self.read_problem = str(error)
            log.warning("%s; no agent is admitted until it answers", error)

    async def keep_reading(self) -> None:
        counted = time.monotonic()
        while True:
            try:
                if problem := self.read_problem:
                    await self._resync()
                    log_change(problem, None, "the store is back")
                if not await self._follow() and time.monotonic() - counted > _RECOUNT_SECONDS:
                    counted = time.monotonic()
                    if await self._call(self.store.count_active) != len(self.active_halts.active) and not self.outbox:
                        await self._resync()
            except Exception as error:
                problem = str(error) if isinstance(error, OffmapError) else f"the store failed: {error!r}"
                log_change(self.read_problem, problem, "")
                self.read_problem = problem
                await asyncio.sleep(_RETRY_SECONDS)

    async def _follow(self) -> bool:
        """Whether there were new events."""
        store = self.store
        events, identity = await self._call(
            lambda: (store.events(self.cursor, _BATCH, _FOLLOW_SECONDS), store.identity())
        )
        if identity != self._identity:
            await self._resync()
        elif events:
            for event in events:
                self.active_halts.apply(event)
            self._advance(events[-1].id)
        return bool(events)

    async def _resync(self) -> None:
        snapshot = await self._call(self.store.snapshot)
        while snapshot.just_created and self._identity is None:
            await asyncio.sleep(_RETRY_SECONDS)
            snapshot = await self._call(self.store.snapshot)
        if replaced := self._identity not in (None, snapshot.identity):
            log.warning("the store %s was emptied or replaced: writing its halts again", self.store.name)
        await self._write_back(snapshot, replaced)
        for count, halt in enumerate(sorted(snapshot.active, key=lambda halt: halt.time), 1):
            self.active_halts.absorb(halt)
            if count % _BATCH == 0:
                await asyncio.sleep(0)
        self.active_halts.load_settings([*snapshot.settings, *(event for event in self.outbox if event.setting)])
        self.read_problem, self._identity = None, snapshot.identity
        self._advance(snapshot.cursor)
        self.on_resync(replaced)

    async def _write_back(self, snapshot: Snapshot, replaced: bool) -> None:
        if self.recovered:
            ids = [halt.id for halt in self.recovered]
            known = {halt.id for halt in await self._call(self.store.halts, ids)}
            for halt in self.recovered:
                if halt.id not in known:
                    log.warning("halt %s of %r is not in the store, and is raised again", halt.id, halt.agent)
                    self.record(raised(halt))
            self.recovered = []
        stored = {halt.id for halt in snapshot.active} | {event.halt.id for event in self.outbox if event.halt}
        # Such a halt was cleared meanwhile, which the write will report, or the store has lost it.
        missing = [halt for halt in self.active_halts.active.values() if halt.id not in stored]
        for halt in sorted(missing, key=lambda halt: halt.agent != FLEET):
            self.record(raised(halt))
        if replaced:
            kept = {event.setting for event in snapshot.settings}
            for name, event in list(self.active_halts.settings.items()):
                if name not in kept and (event.shadow is None or event.shadow.lasts(time.time())):
                    self.record(event)

    def _advance(self, cursor: str) -> None:
        self.cursor = cursor
        self.news.set()
        self.news = asyncio.Event()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self.store.close()


def log_change(before: str | None, now: str | None, recovery: str) -> None:
    if bool(before) != bool(now):
        log.warning("%s", now or recovery)
