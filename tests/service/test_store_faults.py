"""A running service whose store is emptied, truncated, paused, failed over or full."""

import resource
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from offmap.protocol import messages
from offmap_service.stores.opening import open_store
from tests.servers import RawAgent, Redis, Service, free_port, wait_for

WHY = {"by": "ana", "reason": "a test"}
needs_redis = pytest.mark.needs("redis-server")


def stored_ids(address):
    with closing(open_store(str(address))) as store:
        return {each.id for each in store.snapshot().active}


@pytest.fixture(scope="module")
def shared(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    with ExitStack() as stack:
        redis = stack.enter_context(Redis(folder / "redis", persistent=False))
        service = stack.enter_context(Service(toy.model, folder=folder, store=redis.url))
        yield SimpleNamespace(redis=redis, service=service)
        assert "Traceback" not in service.log


@needs_redis
def test_an_emptied_redis_has_its_halts_back_before_a_new_replica_would_trust_it(shared, agent):
    service, raised = shared.service, shared.service.halt(agent)
    service.http.post("/v1/shadows", json={"scope": "agent", "name": agent, "seconds": 600, **WHY})
    with closing(open_store(shared.redis.url)) as store:
        with service.frozen():
            shared.redis.call("FLUSHALL")
            assert store.snapshot().just_created
        wait_for(lambda: raised["id"] in stored_ids(shared.redis.url) and store.snapshot().settings, 4)


@needs_redis
def test_a_paused_or_failed_over_redis_is_reported_and_then_written(shared, agent):
    service = shared.service
    shared.redis.call("CLIENT", "PAUSE", 60_000, "WRITE")
    paused = service.http.post("/v1/halts", json={"agent": agent, **WHY})
    wait_for(lambda: service.metric("offmap_store_up") == 0 and "does not take writes" in service.log)
    shared.redis.call("CLIENT", "UNPAUSE")
    wait_for(lambda: service.metric("offmap_store_up") == 1)
    shared.redis.fail_over()
    ids = {paused.json()["id"], service.halt(agent)["id"]}
    wait_for(lambda: ids <= stored_ids(shared.redis.url) and service.metric("offmap_store_up") == 1)
    assert paused.status_code == 202


@needs_redis
def test_a_fleet_halt_outlives_an_empty_restart_of_both_redis_and_the_service(shared):
    fleet, cleared = shared.service.halt("*"), shared.service.halt("cleared-elsewhere")
    shared.service.clear(cleared["id"])
    shared.service.halt("saved-after-the-clear")
    for process in (shared.service, shared.redis):
        process.kill()
    shared.redis.start()
    found = {each["id"]: each["agent"] for each in shared.service.start().halts()}
    assert found[fleet["id"]] == "*" and cleared["id"] not in found


@needs_redis
def test_redis_cluster_is_refused_by_name(toy, tmp_path, cli):
    class Cluster(Redis):
        def command(self):
            return [*super().command(), "--cluster-enabled", "yes", "--cluster-port", str(free_port())]

    with Cluster(tmp_path, persistent=False) as cluster:
        result = cli("serve", toy.model, "--port", 0, "--store", cluster.url)
    assert result.status == 2 and "Redis Cluster, which is not supported" in result.err


def test_sqlite_under_a_listener_a_truncation_and_a_full_disk(toy, tmp_path):
    with Service(toy.model, folder=tmp_path) as service:
        with service.http.stream("GET", "/v1/events") as stream:
            assert next(line for line in stream.iter_lines() if line.startswith("id:")) == "id: 0"
        fleet = service.halt("*")
        service.delete_store(truncate=True)
        single = service.halt("arm")
        wait_for(lambda: stored_ids(tmp_path / "halts.db") == {fleet["id"], single["id"]})
        with service.http.stream("GET", "/v1/events", headers={"Last-Event-ID": "900"}) as stream:
            assert any(fleet["id"] in line for line in stream.iter_lines())

        forged = messages.Claim("0" * 32, "operator", "made up", 1.0, fleet=True)
        with RawAgent(service, "forger", halts=[forged]):
            assert [each["id"] for each in service.halts("*")] == [fleet["id"]]

        # Too small for the journal's next page and for a new copy, but not for the start of the old copy or the log.
        resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (16_000, resource.RLIM_INFINITY))
        unwritten = service.http.post("/v1/halts", json={"agent": "*", **WHY})
        assert unwritten.status_code == 202
        assert service.terminate() == 2 and "could not be written" in service.log
        assert unwritten.json()["id"] in {each["id"] for each in service.start().halts("*")}
