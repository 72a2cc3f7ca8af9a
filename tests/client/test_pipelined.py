import asyncio
from contextlib import closing

import pytest

import offmap
from tests.agents import PATIENT, episode, feed
from tests.fleet.topology import Cable
from tests.servers import Service, copy_model, wait_for
from tests.toy import ToyEnv


def test_verdicts_are_the_blocking_ones_and_at_most_max_lag_old_through_reconnects(service, agent):
    rows = episode(120)
    with offmap.connect(service.url, agent=agent, **PATIENT) as monitor:
        expected = feed(monitor, rows)
    with closing(Cable(service.port)) as cable, offmap.connect(cable.url, agent=agent, max_lag=5, **PATIENT) as monitor:
        for step, row in enumerate(rows):
            [verdict] = feed(monitor, [row])
            assert step - 5 <= verdict.step <= step and verdict == expected[verdict.step]
            if step % 50 == 20:
                cable.reset()


def test_steps_in_flight_outlast_a_swap_of_the_model(toy, tmp_path):
    models = [copy_model(toy.model, tmp_path / name, times) for name, times in (("toy", 1), ("next", 2))]
    with (
        Service(models[0], folder=tmp_path) as service,
        offmap.connect(service.url, agent="a", max_lag=8, max_gap=None, **PATIENT) as monitor,
    ):
        rows = episode(60)
        before = feed(monitor, rows[:20])[-1]
        service.http.put("/v1/models/toy", json={"model": "next", "by": "ana", "reason": "r"}).raise_for_status()
        after = feed(monitor, rows[20:])[-1]
    assert not after.halted and after.step >= 52 and after.threshold == pytest.approx(2 * before.threshold)


@pytest.mark.parametrize("max_lag", [1, 4, 32])
def test_the_halt_comes_within_max_lag_actions(service, agent, max_lag):
    stops = []
    options = {"agent": agent, "max_lag": max_lag, "on_halt": stops.append, **PATIENT}
    with offmap.Monitored(ToyEnv(100), service.url, **options) as env:
        env.reset(seed=0)
        while not (verdict := env.step(0)[4]["offmap"])["halted"]:
            env.unwrapped.broken = env.unwrapped.steps_taken == 9
    assert (verdict["step"], verdict["cause"], [stop.step for stop in stops]) == (10, "novelty", [10])
    assert env.unwrapped.steps_taken <= 10 + max_lag
    wait_for(lambda: service.halts(agent)[0]["evidence"])


def test_an_episodes_last_step_brings_its_own_verdict(service, agent):
    with offmap.Monitored(ToyEnv(1), service.url, agent=agent, max_lag=8, **PATIENT) as env:
        env.reset(seed=0)
        env.unwrapped.broken = True
        assert env.step(0)[4]["offmap"]["cause"] == "novelty"


def test_step_does_not_wait_and_silence_stops_a_loop_that_is_elsewhere(service, agent):
    rows, stops = episode(3), []
    with offmap.connect(service.url, agent=agent, max_lag=3, on_halt=stops.append, connect_timeout=30) as monitor:
        feed(monitor, rows[:1])
        with service.frozen():
            assert [(verdict.step, verdict.halted) for verdict in feed(monitor, rows[1:])] == [(0, False)] * 3
            [stop] = wait_for(lambda: stops)
    assert (stop.cause, stop.step) == ("unreachable", 1)


def test_close_waits_for_the_verdicts_that_are_still_out(service, agent):
    stops = []

    async def run():
        options = {"agent": agent, "max_lag": 8, "on_halt": stops.append, **PATIENT}
        async with offmap.connect_async(service.url, **options) as monitor:
            (_, first), *rest = episode(4, broken_at=4)
            await monitor.reset(first)
            for row in rest:
                await monitor.step(*row)

    asyncio.run(run())
    assert [stop.step for stop in stops] == [4]
