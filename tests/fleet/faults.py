"""Injects faults under running agents, while halts are being raised, and checks the promises after each."""

import gc
import itertools
import logging
import multiprocessing
import os
import random
import subprocess
import tempfile
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import click
import httpx

from offmap_service.stores.opening import open_store
from tests.agents import episode, post_step
from tests.fleet import client_faults
from tests.fleet.topology import Cable, cluster, is_ready, single
from tests.fleet.workers import Pulse, Worker
from tests.servers import wait_for
from tests.toy import make_model

_PATIENCE_SECONDS = 60


class Drill:
    """Eight agents on `rig`. A step may outlast `timeout` by `slack`, which is for the scheduler."""

    def __init__(self, rig, seed, timeout, slack):
        self.rig, self.random, self.slack = rig, random.Random(seed), slack
        self.cable = Cable(rig.front.port)
        self.permitted = set()
        self.acknowledged = set()
        self.halts_checked = 0
        self.healthy_halted = 0
        self._meant, self._broken = set(), set()
        self.pulse = Pulse()
        names = [uuid.uuid4().hex[:8] for _ in range(8)]
        self.workers = [Worker(name, self.cable.url, timeout, self.permitted, self.pulse) for name in names]

    def run(self, fault):
        self.acknowledged, self._meant, self._broken = set(), set(), set()
        self._raise_halts(self.workers[:2])
        during = threading.Timer(self.random.uniform(0, 0.2), self._raise_halts, [self.workers[2:4]])
        during.start()
        time.sleep(self.random.uniform(0, 0.1))
        fault(self)
        during.join()
        self.await_recovery()
        self._check()
        self._resume()
        self.random.shuffle(self.workers)

    def _raise_halts(self, workers):
        """Also of agents that are gone, whose halts no client can bring back."""
        novel, ordered = workers
        self._meant |= {novel.name, ordered.name}
        self._broken.add(novel.name)
        novel.machine.break_next = True
        for agent in (ordered.name, f"absent-{uuid.uuid4().hex}"):
            with suppress(httpx.TransportError):
                answer = self.rig.front.http.post("/v1/halts", json={"agent": agent, "by": "ana", "reason": "a drill"})
                if answer.status_code == 200:
                    self.acknowledged.add(answer.json()["id"])
        if self.rig.redis is None:
            self._halt_a_visitor()

    def _halt_a_visitor(self):
        """SQLite has a halt before its agent hears of it."""
        agent = f"visitor-{uuid.uuid4().hex}"
        with suppress(httpx.TransportError):
            for row in episode(1, broken_at=1):
                if halt_id := post_step(self.rig.front, agent, *row).json().get("halt_id"):
                    self.acknowledged.add(halt_id)

    def pause(self, longest):
        time.sleep(self.random.uniform(0.2, longest))

    def await_stops(self):
        """Every agent gives up on a service that stays silent."""
        self._await(lambda: all(worker.stop for worker in self.workers), "an agent waits for ever")

    def await_recovery(self):
        self._await(lambda: all(map(is_ready, self.rig.replicas)), "a replica stays unready")
        if self.rig.redis:
            self._await(self.rig.front.sees_every_replica, "HAProxy does not take a replica back")

    def await_store(self):
        """Opening a store that is gone would make a new one, and hide whether the service does."""
        path = Path(self.rig.store)
        wait_for(lambda: path.exists() and path.stat().st_size, _PATIENCE_SECONDS)

    def _stored(self):
        with closing(open_store(self.rig.store)) as store:
            return {halt.id: halt for halt in store.snapshot().active}

    def _check(self):
        def told():
            return self.acknowledged | {worker.stop.halt_id for worker in self.workers if worker.stop}

        def settled():
            stored = self._stored()
            named = {halt.agent for halt in stored.values()}
            return (
                told() <= stored.keys()
                and all(told() <= {halt["id"] for halt in each.halts(active=True)} for each in self.rig.replicas)
                and all(worker.stop for worker in self.workers if worker.name in named | self._broken)
                and all(stored.get(stop.halt_id) and stored[stop.halt_id].confirmed for stop in self._stops())
            )

        self._await(settled, "a halt is lost, undelivered or unconfirmed")
        self.halts_checked += len(told())
        for worker in self.workers:
            assert not worker.faults, worker.faults
            assert not worker.machine.forbidden_actions, f"{worker.name} acted after a halt"
            assert worker.longest_step < worker.timeout + self.slack, f"a step took {worker.longest_step:.2f} s"
            if (stop := worker.stop) and worker.name not in self._meant:
                assert stop.cause == "unreachable", f"a healthy agent was blamed: {stop}"
                self.healthy_halted += 1

    def _stops(self):
        return [stop for worker in self.workers if (stop := worker.stop)]

    def _resume(self):
        def running():
            if ids := [halt["id"] for halt in self.rig.front.halts(active=True)]:
                self.permitted.update(ids)
                self.rig.front.http.post("/v1/halts/clear", json={"ids": ids, "by": "ana", "reason": "a drill"})
                scored.update({worker: worker.scored for worker in self.workers})
            return not ids and all(worker.scored > scored[worker] + 1 for worker in self.workers)

        scored = {worker: worker.scored for worker in self.workers}
        self._await(running, "an agent does not restart once cleared")
        assert not self.permitted & self._stored().keys(), "a cleared halt has come back"

    def _await(self, condition, otherwise):
        try:
            wait_for(condition, _PATIENCE_SECONDS, every=0.1)
        except AssertionError:
            stops = {worker.name: (worker.stop, worker.faults) for worker in self.workers}
            replicas = [(each.process.poll(), is_ready(each), each.abort()[-8000:]) for each in self.rig.replicas]
            raise AssertionError(f"{otherwise}: {replicas=} {self.acknowledged=} {stops=} {self._stored()=}") from None

    def close(self):
        for worker in self.workers:
            worker.close()
        self.cable.close()
        self.pulse.ending.set()


def kill_service(drill):
    replica = drill.random.choice(drill.rig.replicas)
    replica.kill()
    replica.start()


def kill_redis(drill):
    drill.rig.redis.kill()
    drill.pause(1.5)
    drill.rig.redis.start()


def kill_everything(drill):
    """No process survives to write a halt back."""
    rig = drill.rig
    for process in (*rig.replicas, rig.redis):
        process.kill()
    for process in (*rig.replicas, rig.redis):
        process.start(wait=False)


def freeze_redis(drill):
    with drill.rig.redis.frozen():
        drill.pause(3)


def freeze_service(drill):
    with ExitStack() as stack:
        for replica in drill.rig.replicas:
            stack.enter_context(replica.frozen())
        drill.await_stops()


def freeze_replica(drill):
    with drill.random.choice(drill.rig.replicas).frozen():
        drill.pause(3)


def cut_link(drill):
    drill.cable.cut = True
    drill.await_stops()
    drill.cable.cut = False
    drill.cable.reset()


def reset_link(drill):
    for _ in range(3):
        drill.cable.reset()
        drill.pause(0.3)


def fill_disk(drill):
    """A file size limit of nothing, under the process that writes the halts."""
    writer = drill.rig.redis or drill.rig.front
    limit = ["prlimit", f"--pid={writer.process.pid}"]
    subprocess.run([*limit, "--fsize=0:"], check=True)
    drill.pause(1.5)
    # Redis ends itself rather than acknowledge what it cannot write.
    subprocess.run([*limit, "--fsize=unlimited:"], check=writer is not drill.rig.redis, capture_output=True)
    if writer is drill.rig.redis and not writer.answers():
        writer.kill()
        writer.start()


def restart_in_turn(drill):
    for replica in drill.rig.replicas:
        assert replica.terminate() == 0
        replica.start()
        drill.await_recovery()


def delete_store(drill):
    drill.rig.front.delete_store()
    drill.await_store()


def empty_store(drill):
    drill.rig.front.delete_store(truncate=True)
    drill.await_store()


def flush_redis(drill):
    drill.rig.redis.call("FLUSHALL")


def fail_redis_over(drill):
    drill.rig.redis.fail_over()


SERVICE_FAULTS = [kill_service, freeze_service, cut_link, reset_link, fill_disk]
REDIS_FAULTS = [kill_redis, freeze_redis, flush_redis, fail_redis_over]
RIGS = {
    "single": (single, [*SERVICE_FAULTS, delete_store, empty_store]),
    "cluster": (cluster, [*SERVICE_FAULTS, kill_everything, freeze_replica, restart_in_turn, *REDIS_FAULTS]),
    "clients": (single, client_faults.FAULTS),
}
# A client's fault needs no restart of a server, so it can be injected more often in the same time.
_CLIENT_TRIALS_PER_ROUND = 7
_CLIENTS_AT_ONCE = 4


@click.command()
@click.option("--rounds", default=14, help=f"Times for each fault, and x{_CLIENT_TRIALS_PER_ROUND} for a client's.")
@click.option("--rig", "rigs", type=click.Choice(list(RIGS)), multiple=True, default=list(RIGS))
@click.option("--only", type=click.Choice(sorted({each.__name__ for _, faults in RIGS.values() for each in faults})))
@click.option("--seed", default=0)
@click.option("--slack", default=0.25, help="Seconds by which a step may outlast its deadline of 1 s.")
@click.option("--keep", type=click.Path(path_type=Path, resolve_path=True), help="A new folder for logs and stores.")
def main(rounds, rigs, only, seed, slack, keep):
    logging.getLogger("offmap").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="offmap-faults-") as scratch:
        folder = keep or Path(scratch)
        os.environ["XDG_STATE_HOME"] = str(folder / "state")
        model = make_model(folder).folder
        gc.freeze()  # Or each full collection stops the agents while it walks through torch.
        plans = {name: [each for each in RIGS[name][1] if only in (None, each.__name__)] for name in rigs}
        jobs = [(name, faults, rounds, seed, slack, model, folder / name) for name, faults in plans.items() if faults]
        # The rigs mostly wait, so they run side by side.
        with ProcessPoolExecutor(len(jobs), multiprocessing.get_context("fork")) as processes:
            results = list(processes.map(_run_rig, *zip(*jobs, strict=True)))
    faults, halts, reports = zip(*results, strict=True)
    click.echo("\n".join(itertools.chain(*reports)))
    click.echo(f"{sum(faults)} faults: {sum(halts)} halts kept, and no action after one")


def _run_rig(name, faults, rounds, seed, slack, model, folder):
    """Returns the numbers of faults and of halts checked, and lines for the report."""
    with RIGS[name][0](model, folder) as rig:
        if name == "clients":
            result = _run_trials(rig.front, faults, rounds * _CLIENT_TRIALS_PER_ROUND, seed, folder)
        else:
            with closing(Drill(rig, seed, 1, slack)) as drill:
                result = _run_rounds(name, drill, faults, rounds)
        assert not any("Traceback" in replica.log for replica in rig.replicas), "a replica logged an exception"
    return result


def _run_trials(service, faults, trials, seed, folder):
    def run(number, fault):
        halts = client_faults.Trial(service, launch, folder, f"{seed} {number} {fault.__name__}").run(fault)
        click.echo(f"clients {fault.__name__}: trial {number}", err=True)
        return halts

    with client_faults.launcher() as launch, ThreadPoolExecutor(_CLIENTS_AT_ONCE) as threads:
        halts = list(threads.map(run, *zip(*itertools.product(range(trials), faults), strict=True)))
    return len(halts), sum(halts), [f"clients {fault.__name__:19} {trials} times" for fault in faults]


def _run_rounds(name, drill, faults, rounds):
    halted = Counter()
    for fault in itertools.chain(*(drill.random.sample(faults, len(faults)) for _ in range(rounds))):
        before, stalled = drill.healthy_halted, drill.pulse.lost_seconds()
        try:
            drill.run(fault)
        except AssertionError as error:
            click.echo(f"{name} {fault.__name__} FAILED: {error}", err=True)
            raise
        halted[fault] += (stopped := drill.healthy_halted - before)
        stalled = drill.pulse.lost_seconds() - stalled
        click.echo(f"{name} {fault.__name__}: {stopped} healthy agents stopped; no CPU for {stalled:.1f} s", err=True)
    assert not halted[restart_in_turn], "a rolling restart halted a healthy agent"
    report = [
        f"{name} {fault.__name__:16} {rounds} times, {halted[fault]} of {4 * rounds} healthy agents stopped"
        for fault in faults
    ]
    longest = max(worker.longest_step for worker in drill.workers)
    return rounds * len(faults), drill.halts_checked, [*report, f"{name}: longest step {longest:.3f} s"]


if __name__ == "__main__":
    main()
