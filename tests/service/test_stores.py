"""The contract that both stores keep, and the book above them."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest
import redis
from hypothesis import given
from hypothesis import strategies as st

from offmap import InputError, OffmapError
from offmap.protocol.halt import Halt
from offmap_service.errors import Unavailable
from offmap_service.state.active_halts import ActiveHalts
from offmap_service.stores import base
from offmap_service.stores.events import Event, Shadow, cleared, confirmed, raised
from offmap_service.stores.opening import open_store
from tests.servers import Redis, free_port


def halt(agent="arm", **more):
    return Halt(agent=agent, cause="operator", reason="ö\n'; DROP", by="ana", **more)


@pytest.fixture(scope="module")
def redis_server(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis"), persistent=False) as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("redis", marks=pytest.mark.needs("redis-server"))])
def address(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "new folder" / "halts.db")
    url = request.getfixturevalue("redis_server").url
    with redis.Redis.from_url(url) as client:
        client.flushall()
    return url


@pytest.fixture
def store(address):
    with closing(open_store(address)) as opened:
        yield opened


def test_a_halt_and_its_events_are_written_together_and_once(store, address):
    one, start = halt(), store.snapshot()
    assert start.active == [] and store.events(start.cursor, 10, 0.01) == []
    assert store.write([raised(one), raised(one)]) == [one] == store.write([raised(one)])
    with closing(open_store(address)) as other:
        assert other.snapshot().active == [one] == other.halts([one.id, "nope"])
        other.write([confirmed(one, "arm")])
    [done] = store.write([cleared(one, "bo", "fixed", "real")])
    assert (done.active, done.confirmed, done.cleared_by, done.outcome) == (False, True, "bo", "real")
    assert store.write([raised(one), cleared(one, "late", "again")]) == [done] == store.cleared(10)

    events = store.events(start.cursor, 10)
    assert [(each.kind, each.by) for each in events] == [("raised", "ana"), ("confirmed", "arm"), ("cleared", "bo")]
    assert store.events(events[0].id, 1) == events[1:2] and store.latest_events(2) == events[:0:-1]
    assert store.snapshot()[:3] == (events[-1].id, [], [])


def test_of_simultaneous_clears_one_counts(store, address):
    one = halt()
    store.write([raised(one)])

    def clear(name):
        with closing(open_store(address)) as own:
            return own.write([cleared(one, name, "fixed")])[0].cleared_by

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(clear, "abcd"))) == 1
    assert len(store.latest_events(10)) == 2


def test_the_latest_setting_is_kept_until_it_ends(store):
    def shadow(until):
        return Event(
            kind="shadow", by="a", time=5, shadow=Shadow(scope="agent", name="x", until=until, by="a", reason="")
        )

    store.write([shadow(10), shadow(20)])
    assert [event.shadow.until for event in store.snapshot().settings] == [20]
    store.write([shadow(5)])
    assert store.snapshot().settings == []


def test_only_cleared_halts_are_ever_forgotten(store, monkeypatch):
    monkeypatch.setattr(base, "KEPT_CLEARED", 2)
    standing, *others = [halt() for _ in range(7)]
    store.write([raised(standing)])
    for each in others:
        store.write([raised(each), cleared(each, "bo", "fixed")])
    kept = [each.id for each in store.cleared(10)]
    assert kept[:2] == [others[-1].id, others[-2].id] and len(kept) <= 3 and store.snapshot().active == [standing]


def test_evidence_stays_under_its_cap(store):
    for name in "abc":
        store.put_evidence(name, name.encode() * 40, cap=100)
    store.put_evidence("c", b"replaced", cap=100)
    assert [store.evidence(name) for name in "abc"] == [None, b"b" * 40, b"c" * 40]


def test_a_newer_format_is_refused(store, address):
    if store.local:
        with closing(sqlite3.connect(address)) as db:
            db.execute("PRAGMA user_version = 2")
    else:
        with redis.Redis.from_url(address) as client:
            client.set("offmap:format", 2)
    with pytest.raises(InputError, match="format version 2"), closing(open_store(address)) as newer:
        newer.snapshot()


def test_other_files_are_refused_and_left_alone(tmp_path):
    (tmp_path / "notes").write_text("not a database, but long enough to have a header")
    with closing(sqlite3.connect(tmp_path / "theirs")) as db:
        db.execute("CREATE TABLE t (x)")
    for name in ("notes", "theirs"):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(OffmapError, match="database"):
            open_store(str(tmp_path / name))
        assert (tmp_path / name).read_bytes() == before


def test_a_redis_that_is_down_is_named_without_its_password():
    with closing(open_store(f"redis://:hunter2@127.0.0.1:{free_port()}")) as store, pytest.raises(Unavailable) as down:
        store.snapshot()
    assert "redis://127.0.0.1" in str(down.value) and "hunter2" not in str(down.value)


HALTS = [halt("a", id="1"), halt("a", id="2"), halt("b", id="3"), halt("*", id="4")]
COPIES = [
    copy
    for one in HALTS
    for copy in (one, confirmed(one, "a").halt, cleared(one, "bo", "fixed").halt, replace(one, evidence=True))
]


@given(st.lists(st.sampled_from(COPIES), max_size=30))
def test_the_book_ends_the_same_in_whatever_order_copies_arrive(copies):
    book, changes = ActiveHalts(), []
    book.on_halt = lambda changed: changes.append((changed.id, changed.active))
    for copy in copies:
        book.absorb(copy)
    standing = {copy.id for copy in copies} - {copy.id for copy in copies if not copy.active}
    assert {each.id for each in book.standing("a")} == standing - {"3"}
    assert {each.id for each in book.standing("newcomer")} == standing & {"4"}
    for one in HALTS:
        assert [active for id_, active in changes if id_ == one.id] in ([], [True], [True, False])
        if known := book.get(one.id):
            assert known.confirmed == any(copy.confirmed for copy in copies if copy.id == one.id)
