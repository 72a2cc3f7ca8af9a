"""Each fault once. `make faults` injects them all many times over."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from gymnasium.vector import SyncVectorEnv

import offmap
from tests.agents import PATIENT
from tests.fleet import client_faults, faults
from tests.fleet.topology import AGENT_TOKEN, cluster, single
from tests.toy import ToyEnv

# These end only when the agents' deadline has passed. The others must stop nobody who is patient.
SILENCES = (faults.freeze_service, faults.cut_link)
LOADED_MACHINE_SECONDS = 5


def run(rig, fault):
    silent = fault in SILENCES
    with closing(faults.Drill(rig, seed=0, timeout=1 if silent else 50, slack=LOADED_MACHINE_SECONDS)) as drill:
        drill.run(fault)
    assert drill.halts_checked >= 5
    assert drill.healthy_halted == (4 if silent else 0)
    assert not any("Traceback" in replica.log for replica in rig.replicas)


@pytest.fixture(scope="module")
def one(toy, tmp_path_factory):
    with single(toy.model, tmp_path_factory.mktemp("single")) as rig:
        yield rig


@pytest.fixture(scope="module")
def many(toy, tmp_path_factory):
    with cluster(toy.model, tmp_path_factory.mktemp("cluster")) as rig:
        yield rig


@pytest.mark.parametrize(
    "fault",
    [
        faults.kill_service,
        *SILENCES,
        pytest.param(faults.fill_disk, marks=pytest.mark.needs("prlimit")),
        faults.delete_store,
    ],
)
def test_one_service_keeps_its_promises(one, fault):
    run(one, fault)


def test_clients_keep_their_promises(one, tmp_path):
    def trial(fault):
        return client_faults.Trial(one.front, launch, tmp_path, seed=0).run(fault)

    with client_faults.launcher() as launch, ThreadPoolExecutor(4) as threads:
        assert all(list(threads.map(trial, client_faults.FAULTS)))


@pytest.mark.needs("redis-server", "haproxy")
def test_behind_a_balancer_each_env_of_a_vector_env_reaches_its_own_replica(many, agent):
    options = {"agent": agent, "token": AGENT_TOKEN, **PATIENT}
    with closing(offmap.VectorMonitored(SyncVectorEnv([ToyEnv] * 8), many.front.url, **options)) as envs:
        envs.reset()
        assert all(many.front.get(f"/v1/agents/{agent}-{n}/trace")["step"] == [0] for n in range(8))


@pytest.mark.needs("redis-server", "haproxy")
@pytest.mark.parametrize("fault", [faults.kill_service, faults.kill_redis, faults.freeze_redis, faults.restart_in_turn])
def test_replicas_keep_their_promises(many, fault):
    run(many, fault)
