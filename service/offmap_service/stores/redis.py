"""The store that replicas share. Events go to the stream `offmap:events`, with the JSON in the field `json`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

import msgspec
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from offmap.errors import InputError
from offmap.protocol.halt import Halt
from offmap_service.errors import Unavailable
from offmap_service.stores import base
from offmap_service.stores.base import Snapshot, decode_event, decode_halt, encode
from offmap_service.stores.events import Event

_TIMEOUT_SECONDS = 2.0

_FORMAT = "offmap:format"
_ACTIVE = "offmap:active"  # hash: id -> halt
_CLEARED = "offmap:cleared"  # hash: id -> halt
_CLEARED_ORDER = "offmap:cleared:order"  # sorted set: id by time of clearing
_SETTINGS = "offmap:settings"  # hash: name -> event
_EVENTS = "offmap:events"
_EVIDENCE = "offmap:evidence"  # hash: id -> episode file
_EVIDENCE_ORDER = "offmap:evidence:order"  # list of ids, oldest first
_EVIDENCE_BYTES = "offmap:evidence:bytes"

_PUT_EVIDENCE = """
if redis.call('HSETNX', KEYS[1], ARGV[1], ARGV[2]) == 0 then return end
redis.call('RPUSH', KEYS[2], ARGV[1])
local total = redis.call('INCRBY', KEYS[3], #ARGV[2])
while total > tonumber(ARGV[3]) do
    local oldest = redis.call('LPOP', KEYS[2])
    if not oldest then return redis.call('DEL', KEYS[3]) end
    total = redis.call('DECRBY', KEYS[3], redis.call('HSTRLEN', KEYS[1], oldest))
    redis.call('HDEL', KEYS[1], oldest)
end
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
        except (redis.RedisError, OSError, msgspec.DecodeError) as error:
            raise Unavailable(f"the store {self.name} failed: {error}") from error

    def write(self, events: Sequence[Event]) -> list[Halt]:
        ids = base.halt_ids(events)

        def attempt(pipe: Any) -> list[Halt]:
            found = [*pipe.hmget(_ACTIVE, ids), *pipe.hmget(_CLEARED, ids)] if ids else []
            changes, halts = base.fold(events, {halt.id: halt for halt in map(decode_halt, filter(None, found))})
            surplus = pipe.zrange(_CLEARED_ORDER, 0, -base.KEPT_CLEARED - 1)
            pipe.multi()
            pipe.setnx(_FORMAT, base.FORMAT_VERSION)
            if surplus:
                pipe.hdel(_CLEARED, *surplus).zrem(_CLEARED_ORDER, *surplus)
            for event in changes:
                _apply(pipe, event)
            return list(halts.values())

        with self._connection() as client:
            # Every change appends to the stream, so watching it catches any other writer.
            halts: list[Halt] = client.transaction(attempt, _EVENTS, value_from_callable=True)
        return halts

    def snapshot(self) -> Snapshot:
        with self._connection() as client:
            pipe = client.pipeline().get(_FORMAT).xrevrange(_EVENTS, count=1).hvals(_ACTIVE).hvals(_SETTINGS)
            version, last, active, settings = pipe.execute()
            base.check_format(int(version or 0), self.name)
            cursor = last[0][0].decode() if last else "0"
            return Snapshot(cursor, list(map(decode_halt, active)), list(map(decode_event, settings)))

    def events(self, after: str, limit: int, wait: float = 0) -> list[Event]:
        with self._connection() as client:
            streams = client.xread({_EVENTS: after}, count=limit, block=round(wait * 1000) or None)
            return _events(streams[0][1]) if streams else []

    def latest_events(self, limit: int) -> list[Event]:
        with self._connection() as client:
            return _events(client.xrevrange(_EVENTS, count=limit))

    def halt(self, halt_id: str) -> Halt | None:
        with self._connection() as client:
            active, cleared = client.pipeline().hget(_ACTIVE, halt_id).hget(_CLEARED, halt_id).execute()
            return decode_halt(cleared or active) if cleared or active else None

    def cleared(self, limit: int) -> list[Halt]:
        with self._connection() as client:
            ids = client.zrevrange(_CLEARED_ORDER, 0, limit - 1)
            return [decode_halt(json) for json in client.hmget(_CLEARED, ids) if json] if ids else []

    def put_evidence(self, halt_id: str, data: bytes, cap: int) -> None:
        with self._connection() as client:
            client.eval(_PUT_EVIDENCE, 3, _EVIDENCE, _EVIDENCE_ORDER, _EVIDENCE_BYTES, halt_id, data, cap)

    def evidence(self, halt_id: str) -> bytes | None:
        with self._connection() as client:
            data: bytes | None = client.hget(_EVIDENCE, halt_id)
        return data

    def close(self) -> None:
        self._redis.close()


def _events(entries: list[tuple[bytes, dict[bytes, bytes]]]) -> list[Event]:
    return [replace(decode_event(fields[b"json"]), id=entry_id.decode()) for entry_id, fields in entries]


def _apply(pipe: Any, event: Event) -> None:
    pipe.xadd(_EVENTS, {"kind": event.kind, "json": encode(event)}, maxlen=base.KEPT_EVENTS)
    halt = event.halt
    if halt is not None and halt.active:
        pipe.hset(_ACTIVE, halt.id, encode(halt))
    elif halt is not None:
        pipe.hdel(_ACTIVE, halt.id).hset(_CLEARED, halt.id, encode(halt))
        pipe.zadd(_CLEARED_ORDER, {halt.id: halt.cleared_time})
    elif event.ends_setting:
        pipe.hdel(_SETTINGS, event.setting)
    else:
        pipe.hset(_SETTINGS, event.setting, encode(event))
