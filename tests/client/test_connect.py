import asyncio
import threading

import numpy as np
import pytest

import offmap
from tests.agents import PATIENT, episode, feed, post_rows
from tests.servers import wait_for


@pytest.fixture
def monitor(service, agent):
    with offmap.connect(service.url, agent=agent, **PATIENT) as connected:
        yield connected


def test_a_halt_holds_through_resets_and_reconnects(service, agent):
    stops = []
    with offmap.connect(service.url, agent=agent, on_halt=stops.append, labels={"site": "a"}, **PATIENT) as monitor:
        verdicts = feed(monitor, episode(6, broken_at=4) + episode(2))
    assert [verdict.halted for verdict in verdicts] == [False] * 4 + [True] * 6
    [halt] = service.halts(agent)
    assert {verdict.halt_id for verdict in verdicts[4:]} == {halt["id"]} and len(stops) == 1
    assert (halt["step"], halt["model"], halt["labels"], halt["cause"]) == (4, "toy", {"site": "a"}, "novelty")
    with offmap.connect(service.url, agent=agent, **PATIENT) as monitor:
        assert feed(monitor, episode(0))[0].halt_id == halt["id"]


@pytest.mark.parametrize(
    ("action", "observation", "said"),
    [
        (0, [0, np.nan, 0], "NaN"),
        (0, [0, 1e300, 0], "infinity"),
        (7, [0, 0, 0], "out of range"),
        (None, [0, 0, 0], "action is missing"),
        (0, [0, 0], "is 2, but model toy takes 3"),
        (0, "abc", "must hold numbers"),
    ],
)
def test_a_step_that_cannot_be_scored_is_a_halt_even_in_shadow(service, agent, action, observation, said):
    options = {"shadow": True, "on_unreachable": "continue", **PATIENT}
    with offmap.connect(service.url, agent=agent, **options) as monitor:
        monitor.reset(np.zeros(3))
        verdict = monitor.step(action, observation)
        assert verdict.halted and verdict.cause == "invalid" and said in verdict.reason and verdict.kl is None
        [halt] = wait_for(lambda: service.halts(agent))
        assert (halt["id"], halt["step"]) == (verdict.halt_id, 1)


def test_mistakes_before_an_episode_raise_and_halt_nobody(service, agent, monitor):
    with pytest.raises(offmap.InputError, match="step before reset"):
        monitor.step(0, np.zeros(3))
    with pytest.raises(offmap.InputError, match="is 4, but model toy takes 3"):
        monitor.reset(np.zeros(4))
    with pytest.raises(offmap.InputError, match="no calibration for h kept by the agent"):
        monitor.reset(np.zeros(3), h=np.zeros(16))
    assert not monitor.reset({"state": np.zeros(3), "mission": "go"}).halted
    assert service.halts(agent) == []


def test_a_model_with_one_key_takes_a_bare_array_but_no_other_key(service, agent):
    with offmap.connect(service.url, agent=agent, **PATIENT) as monitor:
        with pytest.raises(offmap.InputError, match='needs the observation key "state", but got "goal_position"'):
            monitor.reset({"goal_position": np.zeros(3)})
        assert monitor.reset(np.zeros(3)).kl == monitor.reset({"state": np.zeros(3)}).kl


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"model": "nope"}, "unknown model 'nope': this service has toy"),
        ({"agent": "*"}, "whole fleet"),
        ({"agent": "a\nb"}, "printable"),
        ({"timeout": 0}, "positive number"),
        ({"timeout": float("nan")}, "positive number"),
        ({"on_unreachable": "ignore"}, "on_unreachable"),
        ({"shadow": "false"}, "shadow must be True or False"),
        ({"max_lag": 33}, "from 0 to 32"),
        ({"max_gap": False}, "positive number"),
        ({"store": True}, "store must be"),
        ({"on_warning": "slow"}, "on_warning must be a function"),
        ({"labels": {"site": 3}}, "site"),
        ({"on_halt": asyncio.sleep}, "connect_async"),
        ({"url": "127.0.0.1:8470"}, "must look like http://"),
    ],
)
def test_refused_at_once(service, agent, options, said):
    with pytest.raises(offmap.InputError, match=said):
        offmap.connect(**{"url": service.url, "agent": agent, **PATIENT, **options})


def test_two_live_agents_cannot_share_an_id(service, agent, monitor):
    rows = episode(2)
    feed(monitor, rows[:2])
    with pytest.raises(offmap.InputError, match="already connected"):
        offmap.connect(service.url, agent=agent, **PATIENT)
    with pytest.raises(Exception, match="409"):
        post_rows(service, agent, rows)
    assert not feed(monitor, rows[2:])[0].halted


def test_shadow_reports_novelty_but_yields_to_an_operator(service, agent):
    rows = episode(4, broken_at=2)
    with offmap.connect(service.url, agent=agent, shadow=True, **PATIENT) as monitor:
        verdict = feed(monitor, rows[:3])[-1]
        assert verdict.would_halt and not verdict.halted and service.halts(agent) == []
        service.halt(agent)
        assert feed(monitor, rows[3:4])[0].cause == "operator"


def test_a_failing_on_halt_leaves_the_halt_unconfirmed(service, agent):
    def fail(verdict):
        raise OSError("the brake is stuck")

    with offmap.connect(service.url, agent=agent, on_halt=fail, **PATIENT) as monitor:
        with pytest.raises(OSError, match="brake"):
            feed(monitor, episode(1, broken_at=1))
        assert monitor.halted
    assert not wait_for(lambda: [halt for halt in service.halts(agent) if halt["evidence"]])[0]["confirmed"]


def test_max_gap_stops_a_loop_that_hangs(service, agent):
    stopped = threading.Event()
    with offmap.connect(service.url, agent=agent, on_halt=lambda _: stopped.set(), max_gap=0.2, **PATIENT) as monitor:
        assert not stopped.wait(0.3)  # It counts from the first step.
        monitor.reset(np.zeros(3))
        assert stopped.wait(30)
        verdict = monitor.step(0, np.zeros(3))
        assert verdict.cause == "unreachable" and "no step for 0.2 s" in verdict.reason
        wait_for(lambda: [halt for halt in service.halts(agent) if halt["confirmed"]])


def test_asyncio_agents_are_batched_without_affecting_each_other(service, agent, monitor):
    stops = []

    async def stop(verdict):
        await asyncio.sleep(0)
        stops.append(verdict.step)

    async def run(seed):
        async with offmap.connect_async(service.url, agent=f"{agent}-{seed}", on_halt=stop, **PATIENT) as each:
            (_, first), *rest = episode(10, seed, broken_at=7 if seed == 0 else None)
            return [await each.reset(first)] + [await each.step(*row) for row in rest]

    async def fleet():
        return await asyncio.gather(*map(run, range(12)))

    broken, *healthy = asyncio.run(fleet())
    assert stops == [7] and broken[-1].halted
    for seed, together in enumerate(healthy, 1):
        alone = feed(monitor, episode(10, seed))
        assert [each.kl for each in together] == pytest.approx([each.kl for each in alone], abs=1e-4)
        assert not together[-1].halted


def test_an_idle_asyncio_agent_is_stopped_and_released(service, agent):
    async def run():
        stopped = asyncio.Event()

        async def stop(verdict):
            stopped.set()

        monitor = offmap.connect_async(service.url, agent=agent, on_halt=stop, **PATIENT)
        assert (await monitor.reset(np.zeros(3))).kl is not None
        halt = service.halt(agent)
        await asyncio.wait_for(stopped.wait(), 30)
        assert not await monitor.wait_until_cleared(0.01)
        service.clear(halt["id"])
        assert await monitor.wait_until_cleared(30)
        assert not (await monitor.reset(np.zeros(3))).halted
        await monitor.close()

    asyncio.run(run())
