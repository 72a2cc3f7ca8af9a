"""The contract that both stores keep, and the active halts above them."""

import asyncio
import os
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import redis
from hypothesis import given
from hypothesis import strategies as st

from offmap import InputError, OffmapError
from offmap.protocol.halt import Halt
from offmap_service.agents.fleet import FleetState
from offmap_service.agents.registry import AgentRegistry
from offmap_service.errors import Unavailable
from offmap_service.settings import Settings, state_folder
from offmap_service.state.active_halts import ActiveHalts
from offmap_service.state.store_sync import StoreSync
from offmap_service.stores import base
from offmap_service.stores.events import Event, Shadow, cleared, confirmed, corrected, raised
from offmap_service.stores.fleet import AgentChange, AgentRecord, Report
from offmap_service.stores.opening import default_store, open_store
from offmap_service.stores.sqlite_file import SqliteFile
from tests.servers import Redis, free_port, wait_for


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


def test_unmarked_reports_displace_neither_halts_nor_marked_reports(store, monkeypatch):
    monkeypatch.setattr(base, "KEPT_CLEARED", 2)
    monkeypatch.setattr(base, "KEPT_UNMARKED_REPORTS", 2)
    reports = [halt(kind="failure", active=False, cleared_time=2e9 + n) for n in range(8)]
    store.write([cleared(old := halt(), "bo", "fixed"), raised(reports[0]), corrected(reports[0], "bo", "r", "real")])
    for each in reports[1:]:
        store.write([raised(each)])
    kept = [each.id for each in store.cleared(10)]
    assert kept[:4] == [each.id for each in (reports[0], old, reports[7], reports[6])] and len(kept) <= 5


def test_each_models_newest_peaks_stay_within_their_room_and_outlast_the_connection(store, address):
    records = [bytes([n, 0, 255] * 3) for n in range(7)]
    for batch in ([("other", b"kept")], [("m", each) for each in records[:5]], [("m", each) for each in records[5:]]):
        store.exchange(Report("r", peaks=batch, peaks_bytes=40), None)
    with closing(open_store(address)) as again:
        assert again.peaks("m", 3, 0) + again.peaks("m", 3, 3) == records[:2:-1]
        assert (again.peaks("other", 9, 0), again.peaks("none", 9, 0)) == ([b"kept"], [])


def test_evidence_stays_under_its_cap(store):
    for name in "abc":
        store.put_evidence(name, name.encode() * 40, cap=100)
    store.put_evidence("c", b"replaced", cap=100)
    assert [store.evidence(name) for name in "abc"] == [None, b"b" * 40, b"c" * 40]


def test_evidence_of_active_and_real_halts_is_deleted_last(store):
    halts = {name: halt(id=name) for name in ("active", "real", "false", "unmarked", "new1", "new2", "new3")}
    store.write([raised(each) for each in halts.values()])
    for name in list(halts)[:4]:
        store.put_evidence(name, bytes(10), cap=40)
    store.write([cleared(halts[name], "bo", "r", {"unmarked": None}.get(name, name)) for name in list(halts)[1:4]])
    for new, gone in zip(("new1", "new2", "new3"), ("unmarked", "false", "real"), strict=True):
        before = store.with_evidence(list(halts))
        store.put_evidence(new, bytes(10), cap=40)
        assert before - store.with_evidence(list(halts)) == {gone}


def test_only_an_agents_latest_connection_changes_its_record(store):
    old, new = (AgentRecord(agent="é", connection=name, replica="r", instance="i", model="m", seen=1) for name in "ab")
    first = store.exchange(Report("r", 5.0, [AgentChange("é", "a", old, new=True)], {"steps": 2}), None)
    assert (first.records, first.heartbeats) == ([old], {"r": 5.0})
    assert store.exchange(Report("r"), first.revision).records is None
    late = [AgentChange("é", "b", new, new=True), AgentChange("é", "a", old), AgentChange("é", "a", None)]
    store.exchange(Report("other", changes=late, usage={"steps": 3}, ended=["r"]), None)
    assert store.exchange(Report("r"), first.revision)[1:3] == ([new], {}) and store.usage() == {"steps": 5}
    store.exchange(Report("other", changes=[AgentChange("é", "b", None)]), None)
    assert store.agent("é") is None


@pytest.mark.parametrize("lost", ["halts.db halts.db-wal halts.db-shm", "halts.db", "halts.db-wal", "."])
def test_a_sqlite_file_that_is_deleted_in_use_comes_back_whole(tmp_path, lost):
    path, (one, two) = tmp_path / "folder" / "halts.db", (halt(), halt())
    with closing(open_store(str(path))) as store:
        store.write([raised(one)])
        for name in lost.split():
            (shutil.rmtree if name == "." else os.unlink)(path.parent / name)
        store.write([raised(two)])
        # What a crash now would leave.
        with closing(open_store(str(shutil.copytree(path.parent, tmp_path / "copy") / "halts.db"))) as copy:
            assert copy.snapshot().active == [one, two]


@pytest.mark.parametrize("earlier", [0, 3, 300])
def test_a_sqlite_file_that_is_truncated_in_use_comes_back_sound(tmp_path, earlier):
    path, last = tmp_path / "halts.db", halt()
    with closing(open_store(str(path))) as store:
        store.write([raised(halt()) for _ in range(earlier)])
    with closing(open_store(str(path))) as store:
        for _ in range(3):
            store.write([raised(halt()) for _ in range(30)])
        os.truncate(path, 0)
        store.write([raised(last)])
        with closing(open_store(str(path))) as other:
            assert last in other.snapshot().active and other.latest_events(1000)


def test_late_evidence_does_not_revive_a_cleared_halt_in_a_store_that_lost_it(store):
    old, sync = halt(), StoreSync(store, ActiveHalts())
    sync.active_halts.absorb(replace(old, active=False, cleared_time=1.0))
    sync.record(Event(kind="evidence", by="arm", halt=replace(old, evidence=True)))
    [written] = store.write(sync.outbox)
    assert written.evidence and not written.active and not store.snapshot().active


def test_a_sqlite_store_is_private_and_an_empty_file_is_no_store(tmp_path):
    old = Path(shutil.copy(Path(__file__).parents[1] / "stored/1/halts.db", tmp_path / "old.db"))
    old.chmod(0o644)
    for path in (old, tmp_path / "new.db"):
        with closing(open_store(str(path))) as store:
            store.write([raised(halt())])
            assert [file.stat().st_mode & 0o777 for file in tmp_path.glob(f"{path.name}*")] == [0o600] * 3
    old.write_bytes(b"")
    with pytest.raises(InputError, match="empty file"):
        open_store(str(old))


def test_a_sqlite_commit_waits_for_the_drive_on_macos_too(tmp_path):
    with closing(SqliteFile(tmp_path / "halts.db")) as file:
        assert file.connection().execute("PRAGMA synchronous").fetchone() == (2,)
        assert file.connection().execute("PRAGMA fullfsync").fetchone() == (1,)


@pytest.mark.needs("redis-server")
def test_a_new_replica_gives_the_others_time_to_fill_an_emptied_redis(redis_server):
    async def open_replica():
        opening = asyncio.create_task(new.open())
        await asyncio.to_thread(wait_for, store.identity)
        store.write([raised(fleet)])
        await opening

    redis_server.call("FLUSHALL")
    with closing(open_store(redis_server.url)) as store:
        fleet, new = halt("*"), StoreSync(store, ActiveHalts())
        asyncio.run(open_replica())
    assert new.read_problem is None and new.active_halts.of_fleet() == [fleet]


@pytest.mark.needs("redis-server")
def test_a_redis_socket_whose_replies_make_no_sense_is_not_used_again(redis_server):
    redis_server.call("FLUSHALL")
    with closing(open_store(redis_server.url)) as store:
        store._redis.execute_command("MULTI")  # Every reply is now "QUEUED".
        with pytest.raises(Unavailable):
            store.count_active()
        assert store.count_active() == 0


def test_each_port_has_its_own_default_store_which_starts_with_the_old_shared_halts():
    def halts_of(**flags):
        with closing(open_store(default_store(Settings.read(**flags), ["toy"]))) as store:
            found = store.snapshot().active
            store.write([cleared(each, "bo", "fixed") for each in found] + [raised(halt(str(flags["port"])))])
            return [each.agent for each in found]

    with closing(open_store(str(state_folder() / "halts.db"))) as shared:
        shared.write([raised(halt("old"))])
    tokens = {"agent_token": "a", "operator_token": "b"}
    assert halts_of(port=1, **tokens) == halts_of(port=2) == ["old"]
    assert (halts_of(port=1, **tokens), halts_of(port=2)) == (["1"], ["2"])
    with pytest.raises(InputError, match="with tokens"):
        halts_of(port=1)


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
def test_active_halts_end_the_same_in_whatever_order_copies_arrive(copies):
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


def test_counts_that_are_being_written_are_counted_once(store, monkeypatch):
    exchange, usage, first_read = store.exchange, store.usage, threading.Event()
    monkeypatch.setattr(store, "exchange", lambda *report: first_read.wait(30) and exchange(*report))
    monkeypatch.setattr(store, "usage", lambda: (usage(), first_read.set())[0])

    async def count():
        sync = StoreSync(store, ActiveHalts())
        sync.read_problem = None
        fleet = FleetState(sync, AgentRegistry(sync.active_halts, 1), "here", Settings())
        fleet.usage["attempts"] += 3
        return (await asyncio.gather(fleet.exchange(), fleet.usage_so_far()))[1]

    assert asyncio.run(count()) == {"attempts": 3}
