"""The store that replicas share. Events go to the stream `offmap:events`, with the JSON in the field `json`."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from offmap.errors import InputError
from offmap.protocol.halt import Halt, new_id
from offmap_service.errors import Unavailable
from offmap_service.stores import base
from offmap_service.stores.base import Snapshot, decode_event, decode_halt, encode
from offmap_service.stores.events import Event
from offmap_service.stores.fleet import AgentRecord, Fleet, Report, decode_record, decode_records

_TIMEOUT_SECONDS = 2.0
_JUST_CREATED_MILLISECONDS = 1000

_FORMAT = "offmap:format"
_IDENTITY = "offmap:identity"
_JUST_CREATED = "offmap:just-created"  # expires
_ACTIVE = "offmap:active"  # hash: id -> halt
_CLEARED = "offmap:cleared"  # hash: id -> halt
_CLEARED_ORDER = "offmap:cleared:order"  # sorted set: id by `base.place`
_SETTINGS = "offmap:settings"  # hash: name -> event
_EVENTS = "offmap:events"
_EVIDENCE = "offmap:evidence"  # hash: id -> episode file
_EVIDENCE_UNRANKED = "offmap:evidence:order"  # list of ids, oldest first, as the first release wrote it
_EVIDENCE_RANKS = "offmap:evidence:ranks"  # sorted set: id by rank, then time
_EVIDENCE_BYTES = "offmap:evidence:bytes"
_AGENTS = "offmap:agents"  # hash: agent -> record
_CONNECTIONS = "offmap:agents:connections"  # hash: agent -> the connection of its record
_AGENTS_REVISION = "offmap:agents:revision"
_HEARTBEATS = "offmap:heartbeats"  # hash: replica -> time
_READINGS = "offmap:readings"  # hash: replica -> its agents' readings
_USAGE = "offmap:usage"  # hash: name -> amount
_PEAKS = "offmap:peaks:"  # and a model's name; list of records, newest first

_NAME_STORE = """
if redis.call('SET', KEYS[1], ARGV[1], 'NX') then redis.call('SET', KEYS[2], 1, 'PX', ARGV[2]) end
"""
_PUT_EVIDENCE = """
if redis.call('HSETNX', KEYS[1], ARGV[1], ARGV[2]) == 0 then return end
redis.call('ZADD', KEYS[2], ARGV[4], ARGV[1])
local total = redis.call('INCRBY', KEYS[3], #ARGV[2])
while total > tonumber(ARGV[3]) do
    local lowest = redis.call('ZPOPMIN', KEYS[2])[1]
    if not lowest then return redis.call('DEL', KEYS[3]) end
    total = redis.call('DECRBY', KEYS[3], redis.call('HSTRLEN', KEYS[1], lowest))
    redis.call('HDEL', KEYS[1], lowest)
end
"""
_WITH_EVIDENCE = """
local found = {}
for _, id in ipairs(ARGV) do
    if redis.call('HEXISTS', KEYS[1], id) == 1 then found[#found + 1] = id end
end
return found
"""
# ARGV: the known revision, the next one, then agent, connection, record and `new` for each change.
_CHANGE_AGENTS = """
local before = redis.call('GET', KEYS[3]) or ''
for i = 3, #ARGV, 4 do
    if ARGV[i + 3] == '1' or redis.call('HGET', KEYS[2], ARGV[i]) == ARGV[i + 1] then
        if ARGV[i + 2] == '' then
            redis.call('HDEL', KEYS[1], ARGV[i])
            redis.call('HDEL', KEYS[2], ARGV[i])
        else
            redis.call('HSET', KEYS[1], ARGV[i], ARGV[i + 2])
            redis.call('HSET', KEYS[2], ARGV[i], ARGV[i + 1])
        end
    end
end
if #ARGV > 2 then redis.call('SET', KEYS[3], ARGV[2]) end
local records = before ~= ARGV[1] and '[' .. table.concat(redis.call('HVALS', KEYS[1]), ',') .. ']'
return {#ARGV > 2 and ARGV[2] or before, records}
"""


class RedisStore:
    local = False

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            self.name = f"{parts.scheme}://{parts.hostname}:{parts.port or 6379}{parts.path}"
            # No silent retries: the caller must learn of an outage, to catch up on what it missed.
            self._redis: Any = redis.Redis.from_url(
                url,
                protocol=2,
                socket_timeout=_TIMEOUT_SECONDS,
                socket_connect_timeout=_TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 0),
            )
            self._redis.connection_pool.make_connection()  # Opens nothing, but checks the address's options.
        except (ValueError, TypeError):
            raise InputError("a Redis address looks like redis://[:password@]host:6379/0") from None

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        try:
            yield self._redis
        except InputError:
            raise
        except Exception as error:
            # After a failover, the open sockets lead to a server that is now read-only. And the pool hands out
            # its latest socket first, so one whose replies make no sense would otherwise be used for ever.
            self._redis.connection_pool.disconnect(inuse_connections=False)
            raise Unavailable(f"the store {self.name} failed: {error}") from error

    def write(self, events: Sequence[Event]) -> list[Halt]:
        # Not redis-py's `transaction`, which takes a timeout for a conflict and tries again for ever.
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        with self._connection() as client:
            while True:
                try:
                    with client.pipeline() as pipe:
                        return _write(pipe, events)
                except redis.WatchError:
                    if time.monotonic() > deadline:
                        raise redis.TimeoutError("it does not take writes") from None

    def snapshot(self) -> Snapshot:
        with self._connection() as client:
            with suppress(redis.ResponseError):  # Hosted servers may forbid INFO.
                if (mode := client.info("server").get("redis_mode")) in ("cluster", "sentinel"):
                    raise InputError(f"{self.name} is a Redis {mode.title()}, which is not supported: name one primary")
            base.check_format(int(client.get(_FORMAT) or 0), self.name)
            if not client.exists(_IDENTITY):
                client.eval(_NAME_STORE, 2, _IDENTITY, _JUST_CREATED, new_id(), _JUST_CREATED_MILLISECONDS)
            pipe = client.pipeline().xrevrange(_EVENTS, count=1).hvals(_ACTIVE).hvals(_SETTINGS)
            last, active, settings, identity, new = pipe.get(_IDENTITY).exists(_JUST_CREATED).execute()
            return Snapshot(
                last[0][0].decode() if last else "0",
                [decode_halt(json) for json in active],
                [decode_event(json) for json in settings],
                (identity or b"").decode(),
                bool(new),
            )

    def identity(self) -> str:
        with self._connection() as client:
            return str((client.get(_IDENTITY) or b"").decode())

    def count_active(self) -> int:
        with self._connection() as client:
            return int(client.hlen(_ACTIVE))

    def events(self, after: str, limit: int, wait: float = 0) -> list[Event]:
        with self._connection() as client:
            streams = client.xread({_EVENTS: after}, count=limit, block=round(wait * 1000) or None)
            return _events(streams[0][1]) if streams else []

    def latest_events(self, limit: int) -> list[Event]:
        with self._connection() as client:
            return _events(client.xrevrange(_EVENTS, count=limit))

    def halts(self, ids: Sequence[str]) -> list[Halt]:
        with self._connection() as client:
            return list(_halts(client, ids).values())

    def cleared(self, limit: int, offset: int = 0) -> list[Halt]:
        with self._connection() as client:
            ids = client.zrevrange(_CLEARED_ORDER, offset, offset + limit - 1)
            return [decode_halt(json) for json in client.hmget(_CLEARED, ids) if json] if ids else []

    def put_evidence(self, halt_id: str, data: bytes, cap: int) -> None:
        with self._connection() as client:
            while unranked := [each.decode() for each in client.lrange(_EVIDENCE_UNRANKED, 0, 999)]:
                halts, pipe = _halts(client, unranked), client.pipeline()
                for each in unranked:
                    pipe.zadd(_EVIDENCE_RANKS, {each: _rank(halts.get(each))}).lrem(_EVIDENCE_UNRANKED, 1, each)
                pipe.execute()
            rank = _rank(_halts(client, [halt_id]).get(halt_id))
            client.eval(_PUT_EVIDENCE, 3, _EVIDENCE, _EVIDENCE_RANKS, _EVIDENCE_BYTES, halt_id, data, cap, rank)

    def evidence(self, halt_id: str) -> bytes | None:
        with self._connection() as client:
            data: bytes | None = client.hget(_EVIDENCE, halt_id)
        return data

    def with_evidence(self, ids: Sequence[str]) -> set[str]:
        with self._connection() as client:
            return {each.decode() for each in client.eval(_WITH_EVIDENCE, 1, _EVIDENCE, *ids)}

    def exchange(self, report: Report, revision: str | None) -> Fleet:
        arguments: list[Any] = ["none" if revision is None else revision, new_id()]
        for agent, connection, record, new in report.changes:
            arguments += agent, connection, "" if record is None else encode(record), int(new)
        with self._connection() as client:
            pipe = client.pipeline()
            if report.heartbeat:
                pipe.hset(_HEARTBEATS, report.replica, report.heartbeat)
            for replica in report.ended:
                pipe.hdel(_HEARTBEATS, replica).hdel(_READINGS, replica)
            if report.readings:
                pipe.hset(_READINGS, report.replica, report.readings)
            for name, amount in report.usage.items():
                pipe.hincrbyfloat(_USAGE, name, amount)
            for model, peaks, kept in report.peaks_by_model():
                pipe.lpush(_PEAKS + model, *peaks).ltrim(_PEAKS + model, 0, kept - 1)
            pipe.eval(_CHANGE_AGENTS, 3, _AGENTS, _CONNECTIONS, _AGENTS_REVISION, *arguments).hgetall(_HEARTBEATS)
            *_, (after, records), heartbeats = pipe.execute()
            found = client.hgetall(_READINGS) if report.readings else {}
            readings = {replica.decode(): json for replica, json in found.items()}
            return Fleet(after.decode(), records and decode_records(records), _numbers(heartbeats), readings)

    def agent(self, agent: str) -> AgentRecord | None:
        with self._connection() as client:
            return decode_record(json) if (json := client.hget(_AGENTS, agent)) else None

    def usage(self) -> dict[str, float]:
        with self._connection() as client:
            return _numbers(client.hgetall(_USAGE))

    def peaks(self, model: str, limit: int, offset: int) -> list[bytes]:
        with self._connection() as client:
            return list(client.lrange(_PEAKS + model, offset, offset + limit - 1))

    def close(self) -> None:
        self._redis.close()


def _events(entries: list[tuple[bytes, dict[bytes, bytes]]]) -> list[Event]:
    return [replace(decode_event(fields[b"json"]), id=entry_id.decode()) for entry_id, fields in entries]


def _numbers(fields: dict[bytes, bytes]) -> dict[str, float]:
    return {name.decode(): float(value) for name, value in fields.items()}


def _halts(client: Any, ids: Sequence[str]) -> dict[str, Halt]:
    found = [*client.hmget(_ACTIVE, ids), *client.hmget(_CLEARED, ids)] if ids else []
    return {halt.id: halt for halt in map(decode_halt, filter(None, found))}


def _rank(halt: Halt | None) -> float:
    return 0 if halt is None else base.evidence_rank(halt) * 1e12 + halt.time


def _write(pipe: Any, events: Sequence[Event]) -> list[Halt]:
    # Every change appends to the stream, so watching it catches any other writer.
    pipe.watch(_EVENTS)
    changes, halts = base.fold(events, _halts(pipe, base.halt_ids(events)))
    surplus = []
    for low, high, kept in base.bounds():
        if (extra := pipe.zcount(_CLEARED_ORDER, low, high) - kept) > 0:
            surplus += pipe.zrangebyscore(_CLEARED_ORDER, low, high, 0, extra)
    pipe.multi()
    pipe.setnx(_FORMAT, base.FORMAT_VERSION)
    if surplus:
        pipe.hdel(_CLEARED, *surplus).zrem(_CLEARED_ORDER, *surplus)
    for event in changes:
        _apply(pipe, event)
    pipe.execute()
    return list(halts.values())


def _apply(pipe: Any, event: Event) -> None:
    pipe.xadd(_EVENTS, {"kind": event.kind, "json": encode(event)}, maxlen=base.KEPT_EVENTS)
    halt = event.halt
    if halt is not None and halt.active:
        pipe.hset(_ACTIVE, halt.id, encode(halt))
    elif halt is not None:
        pipe.hdel(_ACTIVE, halt.id).hset(_CLEARED, halt.id, encode(halt))
        pipe.zadd(_CLEARED_ORDER, {halt.id: base.place(halt)}).zadd(_EVIDENCE_RANKS, {halt.id: _rank(halt)}, xx=True)
    elif event.setting and event.ends_setting:
        pipe.hdel(_SETTINGS, event.setting)
    elif event.setting:
        pipe.hset(_SETTINGS, event.setting, encode(event))
