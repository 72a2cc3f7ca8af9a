"""The default store: one file, which services on the same machine may share."""

import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from offmap.errors import InputError
from offmap.protocol.halt import Halt
from offmap_service.errors import Unavailable
from offmap_service.stores import base
from offmap_service.stores.base import Snapshot, decode_event, decode_halt, encode
from offmap_service.stores.events import Event

_APPLICATION_ID = int.from_bytes(b"ofmp")
_POLL_SECONDS = 0.025
_SCHEMA = (
    "CREATE TABLE halts (id TEXT PRIMARY KEY, cleared REAL, json BLOB NOT NULL)",
    "CREATE INDEX halts_by_clearing ON halts (cleared)",
    "CREATE TABLE events (id INTEGER PRIMARY KEY AUTOINCREMENT, json BLOB NOT NULL)",
    "CREATE TABLE settings (name TEXT PRIMARY KEY, json BLOB NOT NULL)",
    "CREATE TABLE evidence (n INTEGER PRIMARY KEY, halt TEXT UNIQUE NOT NULL, data BLOB NOT NULL)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {base.FORMAT_VERSION}",
)


class SqliteStore:
    local = True

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._lock = threading.Lock()
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._db = sqlite3.connect(path, timeout=2, isolation_level=None, check_same_thread=False)
        except sqlite3.Error as error:
            raise InputError(f"the store {path} cannot be opened: {error}") from error
        try:
            self._prepare()
        except BaseException:
            self._db.close()
            raise

    def _prepare(self) -> None:
        with self._transaction("IMMEDIATE") as db:
            if not db.execute("SELECT 1 FROM sqlite_master").fetchall():
                for statement in _SCHEMA:
                    db.execute(statement)
            if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
                raise InputError(f"{self.name} is another program's database, not an offmap store")
            base.check_format(db.execute("PRAGMA user_version").fetchone()[0], self.name)
        with self._connection() as db:
            db.execute("PRAGMA journal_mode = WAL")
            db.execute("PRAGMA synchronous = FULL")

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                yield self._db
        except (sqlite3.Error, msgspec.DecodeError) as error:
            raise Unavailable(f"the store {self.name} failed: {error}") from error

    @contextmanager
    def _transaction(self, mode: str) -> Iterator[sqlite3.Connection]:
        with self._connection() as db, db:
            db.execute(f"BEGIN {mode}")
            yield db

    def write(self, events: Sequence[Event]) -> list[Halt]:
        with self._transaction("IMMEDIATE") as db:
            stored = {id_: halt for id_ in base.halt_ids(events) if (halt := _halt(db, id_))}
            changes, halts = base.fold(events, stored)
            for event in changes:
                _apply(db, event)
            db.execute("DELETE FROM events WHERE id <= (SELECT max(id) FROM events) - ?", [base.KEPT_EVENTS])
            if any(event.kind == "cleared" for event in changes):
                db.execute(
                    "DELETE FROM halts WHERE rowid IN (SELECT rowid FROM halts WHERE cleared IS NOT NULL "
                    "ORDER BY cleared DESC LIMIT -1 OFFSET ?)",
                    [base.KEPT_CLEARED],
                )
        return list(halts.values())

    def snapshot(self) -> Snapshot:
        with self._transaction("DEFERRED") as db:
            return Snapshot(
                str(db.execute("SELECT coalesce(max(id), 0) FROM events").fetchone()[0]),
                [decode_halt(json) for (json,) in db.execute("SELECT json FROM halts WHERE cleared IS NULL")],
                [decode_event(json) for (json,) in db.execute("SELECT json FROM settings")],
            )

    def events(self, after: str, limit: int, wait: float = 0) -> list[Event]:
        deadline, number = time.monotonic() + wait, int(after.partition("-")[0])
        while not (events := self._events("WHERE id > ? ORDER BY id LIMIT ?", number, limit)):
            if time.monotonic() >= deadline:
                break
            time.sleep(_POLL_SECONDS)
        return events

    def latest_events(self, limit: int) -> list[Event]:
        return self._events("ORDER BY id DESC LIMIT ?", limit)

    def _events(self, clause: str, *values: Any) -> list[Event]:
        with self._connection() as db:
            rows = db.execute(f"SELECT id, json FROM events {clause}", values).fetchall()
            return [replace(decode_event(json), id=str(number)) for number, json in rows]

    def halt(self, halt_id: str) -> Halt | None:
        with self._connection() as db:
            return _halt(db, halt_id)

    def cleared(self, limit: int) -> list[Halt]:
        query = "SELECT json FROM halts WHERE cleared IS NOT NULL ORDER BY cleared DESC LIMIT ?"
        with self._connection() as db:
            return [decode_halt(json) for (json,) in db.execute(query, [limit])]

    def put_evidence(self, halt_id: str, data: bytes, cap: int) -> None:
        with self._transaction("IMMEDIATE") as db:
            db.execute("INSERT OR IGNORE INTO evidence (halt, data) VALUES (?, ?)", [halt_id, data])
            db.execute(
                "DELETE FROM evidence WHERE n IN (SELECT n FROM (SELECT n, sum(size) OVER (ORDER BY n DESC) "
                "AS total FROM (SELECT n, length(data) AS size FROM evidence)) WHERE total > ?)",
                [cap],
            )

    def evidence(self, halt_id: str) -> bytes | None:
        with self._connection() as db:
            rows = db.execute("SELECT data FROM evidence WHERE halt = ?", [halt_id]).fetchall()
        return rows[0][0] if rows else None

    def close(self) -> None:
        with self._lock:
            self._db.close()


def _halt(db: sqlite3.Connection, halt_id: str) -> Halt | None:
    rows = db.execute("SELECT json FROM halts WHERE id = ?", [halt_id]).fetchall()
    return decode_halt(rows[0][0]) if rows else None


def _apply(db: sqlite3.Connection, event: Event) -> None:
    db.execute("INSERT INTO events (json) VALUES (?)", [encode(event)])
    if halt := event.halt:
        db.execute("REPLACE INTO halts VALUES (?, ?, ?)", [halt.id, halt.cleared_time, encode(halt)])
    elif event.ends_setting:
        db.execute("DELETE FROM settings WHERE name = ?", [event.setting])
    else:
        db.execute("REPLACE INTO settings VALUES (?, ?)", [event.setting, encode(event)])
