"""Finds halts among all that the store keeps, in a SQLite table in memory.

Queries run on a thread of their own, inside SQLite, so they do not hold up agents. Each is one statement that gives
one value, because Python's `sqlite3` waits for the interpreter's lock at every row.
"""

import asyncio
import re
import sqlite3
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from offmap.protocol.halt import FLEET, HOLDING, Halt
from offmap_service.errors import Unavailable
from offmap_service.state.store_sync import StoreSync
from offmap_service.stores import base

_ROWS_AT_ONCE = 250
_READ_AT_ONCE = 1000
_UPDATE_SECONDS = 0.5
_COLUMNS = (
    *("id", "time", "agent", "cause", "model", "active", "outcome"),
    *("cleared", "detector", "finding", "labels", "pairs", "text", "version", "kind", "folded_agent"),
)
_SCHEMA = f"""
CREATE TABLE halts ({", ".join(_COLUMNS)}, PRIMARY KEY (id));
CREATE INDEX by_time ON halts (time, id);
CREATE INDEX by_agent ON halts (agent);
CREATE INDEX by_clearing ON halts (cleared);
CREATE INDEX by_detector ON halts (detector, model, outcome) WHERE cause = 'novelty';
"""
_ADD = f"""
INSERT INTO halts VALUES {{rows}}
ON CONFLICT (id) DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in _COLUMNS[1:])}
WHERE excluded.version > version
"""
_TIME = re.compile(r"[0-9]+([:-][0-9]+)+")
_LABEL = "(SELECT value FROM json_each(labels) WHERE key = ?)"
_TRIM = """
DELETE FROM halts WHERE cleared BETWEEN ?1 AND
(SELECT cleared FROM halts WHERE cleared BETWEEN ?1 AND ?2 ORDER BY cleared DESC LIMIT 1 OFFSET ?3)
"""
_TIMED_TEXT = "text || ' ' || strftime('%Y-%m-%d %H:%M:%S', time + {seconds}, 'unixepoch')"
# So that a search finds the words that the console and the command line show for a halt.
_SHOWN_AS = {
    "novelty": "novelty",
    "unreachable": "unreachable: the agent and the service lost contact",
    "invalid": "invalid: a step could not be checked",
    "operator": "operator: halted by",
    "task": "task",
    "real": "real change",
    "false": "false alarm",
    "take_over": "taken over",
    "failure": "failure: failed attempt",
    "would_halt": "would halt",
    "teleoperation": "teleoperation",
}


@dataclass(frozen=True, kw_only=True)
class Search:
    """What is None or empty matches all. The outcome "none" matches cleared halts that were not marked."""

    kind: Sequence[str] = HOLDING
    active: bool | None = None
    agent: str | None = None
    agent_contains: str | None = None
    with_fleet: bool = False
    cause: str | None = None
    model: str | None = None
    label: Sequence[str] = ()
    outcome: str | None = None
    since: float | None = None
    until: float | None = None
    q: str = ""
    utc_offset: int = 0

    def where(self) -> tuple[str, list[Any]]:
        timed = _TIMED_TEXT.format(seconds=60 * int(self.utc_offset))
        tests = [
            ("instr(?, ' ' || kind || ' ')", f" {' '.join(self.kind)} " if self.kind else None),
            ("instr(folded_agent, ?)", self.agent_contains and self.agent_contains.casefold()),
            ("active = ?", self.active),
            (f"agent IN (?, '{FLEET}')" if self.with_fleet else "agent = ?", self.agent),
            ("cause = ?", self.cause),
            ("model = ?", self.model),
            ("outcome = ?", self.outcome),
            ("time >= ?", self.since),
            ("time < ?", self.until),
            *(("instr(pairs, ?)", f"\n{label}\n") for label in self.label),
            *((f"instr({timed if _TIME.fullmatch(word) else 'text'}, ?)", word) for word in self.q.casefold().split()),
        ]
        given = [(test, value) for test, value in tests if value is not None]
        return " AND ".join(["true", *(test for test, _ in given)]), [value for _, value in given]


class HaltIndex:
    def __init__(self, store_sync: StoreSync) -> None:
        self._store_sync = store_sync
        self._db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self._db.executescript(_SCHEMA)
        self._thread = ThreadPoolExecutor(1, "offmap-search")
        self._changed: dict[str, Halt] = {}
        self._must_load = self._must_forget = False
        self._complete = False
        self._adding, self._loading = asyncio.Lock(), asyncio.Lock()

    def note(self, halt: Halt) -> None:
        self._changed[halt.id] = halt

    def reload(self, replaced: bool) -> None:
        self._must_load = True
        if replaced:
            self._must_forget, self._complete = True, False

    async def keep_current(self) -> None:
        while True:
            if self._changed:
                await self._add_changed()
                for bound in base.bounds():
                    await self._run(_TRIM, *bound)
            with suppress(Unavailable):
                await self._load()
            await asyncio.sleep(_UPDATE_SECONDS)

    async def page(self, search: Search, limit: int, before: tuple[float, str] | None) -> tuple[list[str], int]:
        """The ids of the newest matches before that time and id, and how many match in all."""
        await self._catch_up(search)
        where, values = search.where()
        total = await self._run(f"SELECT count(*) FROM halts WHERE {where}", *values)
        if not total:
            return [], 0
        # Sorting the matches is quicker than walking the index of times, unless they are many.
        order = "time DESC, id DESC" if total > 5000 else "+time DESC, id DESC"
        if before:
            where, values = f"{where} AND (time, id) < (?, ?)", [*values, *before]
        return await self._ids(f"SELECT id FROM halts WHERE {where} ORDER BY {order} LIMIT ?", *values, limit), total

    async def ids(self, search: Search, most_cleared: int) -> list[str]:
        """Of all active matches and the most recently cleared ones, newest first."""
        await self._catch_up(search)
        rows, values = _active_and_latest(search, most_cleared)
        return await self._ids(f"SELECT id FROM ({rows}) ORDER BY time DESC", *values)

    async def groups(self, search: Search, most_cleared: int, by: Sequence[str]) -> list[tuple[list[Any], list[str]]]:
        """The same halts' ids, for each combination of values of `by`. Largest group first."""
        await self._catch_up(search)
        rows, values = _active_and_latest(search, most_cleared)
        keys = ", ".join(_LABEL if ":" in name else name for name in by)
        names = [name.removeprefix("label:") for name in by if ":" in name]
        listed = (
            f"SELECT json_array({keys}) AS shared, json_group_array(id) AS ids FROM ({rows} ORDER BY time DESC) "
            "GROUP BY shared ORDER BY count(*) DESC"
        )
        query = f"SELECT json_group_array(json_array(json(shared), json(ids))) FROM ({listed})"
        return msgspec.json.decode(await self._run(query, *names, *values), type=list[tuple[list[Any], list[str]]])

    async def outcomes(self, model: str, detector: str, kind: str) -> dict[str, int]:
        """How many of this detector's cleared novelty halts, or reports, are "real", "false", or neither ("none")."""
        await self._catch_up(Search())
        query = (
            "SELECT json_group_object(outcome, n) FROM (SELECT outcome, count(*) AS n FROM halts "
            "WHERE cause = 'novelty' AND detector = ? AND model = ? AND kind = ? AND NOT active GROUP BY outcome)"
        )
        return msgspec.json.decode(await self._run(query, detector, model, kind), type=dict[str, int])

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._db.close()

    async def _catch_up(self, search: Search) -> None:
        await self._add_changed()
        if not (search.active or self._complete):
            await self._load()

    async def _add_changed(self) -> None:
        async with self._adding:
            changed, self._changed = list(self._changed.values()), {}
            await self._add(changed)

    async def _load(self) -> None:
        """The cleared halts. Active ones all pass through `note`."""
        async with self._loading:
            if not self._must_load:
                return
            self._must_load, sync, offset = False, self._store_sync, 0
            try:
                if self._must_forget:
                    self._must_forget = False
                    await self._run("DELETE FROM halts WHERE NOT active")
                while halts := await sync.ask(sync.store.cleared, _READ_AT_ONCE, offset):
                    await self._add(halts)
                    offset += len(halts)
            except BaseException:
                self._must_load = True
                raise
            self._complete = not self._must_forget

    async def _add(self, halts: Sequence[Halt]) -> None:
        for start in range(0, len(halts), _ROWS_AT_ONCE):
            rows = [_row(halt) for halt in halts[start : start + _ROWS_AT_ONCE]]
            places = ", ".join([f"({', '.join('?' * len(_COLUMNS))})"] * len(rows))
            await self._run(_ADD.format(rows=places), *(value for row in rows for value in row))

    async def _ids(self, query: str, *values: Any) -> list[str]:
        listed = await self._run(f"SELECT json_group_array(id) FROM ({query})", *values)
        return msgspec.json.decode(listed, type=list[str])

    async def _run(self, query: str, *values: Any) -> Any:
        """The first value of the result."""
        row = await asyncio.wrap_future(self._thread.submit(lambda: self._db.execute(query, values).fetchone()))
        return row and row[0]


def _active_and_latest(search: Search, most_cleared: int) -> tuple[str, list[Any]]:
    where, values = search.where()
    matches = f"SELECT id, time, agent, cause, model, finding, labels FROM halts WHERE {where}"
    order = "cleared" if set(search.kind) <= set(HOLDING) else "time"
    query = f"{matches} AND active UNION ALL SELECT * FROM ({matches} AND NOT active ORDER BY {order} DESC LIMIT ?)"
    return query, [*values, *values, most_cleared]


def _row(halt: Halt) -> tuple[object, ...]:
    """In the order of `_COLUMNS`."""
    pairs = "".join(f"\n{name}={value}" for name, value in halt.labels.items()) + "\n"
    words = halt.id, halt.agent, halt.reason, halt.model, pairs, halt.by, halt.cleared_by, halt.cleared_reason
    found = halt.finding
    finding = ":".join(filter(None, (found.kind, found.key, found.feature))) if found else None
    text = " ".join(filter(None, (*words, finding, *_shown(halt)))).casefold().replace("\0", " ")
    outcome = None if halt.active else halt.outcome or "none"
    version = (not halt.active) + halt.confirmed + len(halt.corrections) + len(halt.dismissed)
    return (
        *(halt.id, halt.time, halt.agent, halt.cause, halt.model, halt.active, outcome),
        *(base.place(halt), halt.detector, finding, base.encode(halt.labels).decode(), pairs, text, version),
        *(halt.kind, halt.agent.casefold()),
    )


def _shown(halt: Halt) -> Iterator[str | None]:
    yield from (_SHOWN_AS.get(name or "") for name in (halt.cause, halt.outcome, halt.kind))
    yield from (f"dismissed by {each.by}" for each in halt.dismissed)
    if halt.agent == FLEET:
        yield "the whole fleet"
    if halt.active and (halt.confirmed or not halt.dismissed):
        yield "stopped" if halt.confirmed else "unconfirmed: stop not confirmed"
    elif halt.cleared_by:
        yield "cleared"
    elif not (halt.active or halt.outcome):
        yield "not marked"
