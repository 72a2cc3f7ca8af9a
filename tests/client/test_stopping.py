"""Nothing moves that should not: after a pause, an interruption or a fork, or while `on_halt` is still at work."""

import asyncio
import inspect
import itertools
import signal
import subprocess
import sys
import threading
import time

import gymnasium as gym
import numpy as np
import pytest

import offmap
from offmap.client import monitor as blocking_client
from offmap.client.network.thread import network_thread
from offmap.client.options import Options
from offmap.protocol.finding import Finding
from offmap_models import LocalMonitor
from tests.agents import PATIENT, episode, feed, in_forked_child
from tests.servers import wait_for
from tests.toy import ToyEnv


def monitored(service, agent, env=None, **options):
    return offmap.Monitored(env or ToyEnv(50), service.url, agent=agent, **PATIENT | options)


@pytest.mark.parametrize(("action", "said"), [(np.nan, "NaN"), (7, "out of range"), ([0, 1], "takes discrete")])
def test_an_unusable_action_is_not_run(service, agent, action, said):
    with monitored(service, agent) as env:
        env.reset(seed=0)
        *_, truncated, info = env.step(action)
    assert truncated and info["offmap"]["cause"] == "invalid" and said in info["offmap"]["reason"]
    assert env.unwrapped.steps_taken == 0


def test_a_single_agent_has_a_gap_limit_by_default():
    for takes_it in (Options, offmap.connect, LocalMonitor):
        assert inspect.signature(takes_it).parameters["max_gap"].default == 10


def test_waiting_for_a_verdict_is_no_gap(service, agent):
    with offmap.connect(service.url, agent=agent, max_gap=1, **PATIENT) as monitor:
        service.process.send_signal(signal.SIGSTOP)
        threading.Timer(1.3, service.process.send_signal, [signal.SIGCONT]).start()
        assert not feed(monitor, episode(0))[0].halted


PAUSED = """
import os, signal, sys, threading, numpy, offmap
url, agent, where = sys.argv[1:]
pause = lambda *_: (print(flush=True), os.kill(os.getpid(), signal.SIGSTOP))
monitor = offmap.connect(url, agent=agent, timeout=30, connect_timeout=30, max_gap=None if where == "unread" else 0.3)
sys.setswitchinterval(30)  # On waking, this thread goes first.
monitor.reset(numpy.zeros(3))
if where == "in a step":
    monitor._transport._answer = lambda reply, answer=monitor._transport._answer: (pause(), answer(reply))
    print(monitor.step(0, numpy.eye(3)[0]).cause)
else:
    pause()
    print(monitor.check().cause)
"""


@pytest.mark.parametrize("where", ["between steps", "in a step", "unread"])
def test_a_paused_process_does_not_act_on_waking(service, agent, where):
    command = [sys.executable, "-c", PAUSED, service.url, agent, where]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        if where == "unread":
            service.halt(agent)
        time.sleep(0.5)
        process.send_signal(signal.SIGCONT)
        assert process.stdout.read().split() == ["operator" if where == "unread" else "unreachable"]


def test_a_halt_that_lies_unread_stops_the_next_action(service, agent):
    with monitored(service, agent) as env:
        env.reset(seed=0)
        reading = threading.Event()
        network_thread().call(reading.wait, 30)
        service.halt(agent)
        time.sleep(0.2)
        threading.Timer(0.1, reading.set).start()
        assert env.step(0)[4]["offmap"]["cause"] == "operator" and env.unwrapped.steps_taken == 0


def interrupt(*_):
    raise KeyboardInterrupt


def test_after_ctrl_c_in_a_step_its_verdict_comes_before_the_next_action(service, agent, monkeypatch):
    with monitored(service, agent) as env:
        env.reset(seed=0)
        env.unwrapped.broken = True
        network_thread().call(time.sleep, 0.03)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(blocking_client, "wait_for_verdicts", interrupt)
            env.step(0)
        assert env.step(0)[4]["offmap"]["cause"] == "novelty" and env.unwrapped.steps_taken == 1


def test_an_action_whose_observation_was_lost_is_the_episodes_last(service, agent, monkeypatch):
    def interrupted_step():
        env.reset(seed=0)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(ToyEnv, "step", interrupt)
            env.step(0)

    with monitored(service, agent) as env:
        interrupted_step()
        interrupted_step()
        assert "step 1 was interrupted" in env.step(0)[4]["offmap"]["reason"] and env.unwrapped.steps_taken == 0


def test_a_forked_child_is_refused_and_the_parent_goes_on(service, agent):
    def child():
        for use in (env.reset, lambda: env.step(0), lambda: monitor.halted, lambda: monitor.step(0, np.zeros(3))):
            with pytest.raises(offmap.OffmapError, match="after a fork"):
                use()
        assert env.unwrapped.steps_taken == 0
        env.close()
        with monitored(service, f"{agent}-child") as own:
            own.reset()

    with monitored(service, agent, on_unreachable="continue") as env:
        env.reset(seed=0)
        monitor = env._monitor
        in_forked_child(child)
        assert env.step(0)[4]["offmap"]["kl"] is not None
    assert service.halts(agent) == []


def test_no_restart_while_on_halt_is_running(service, agent):
    events = []

    class Noted(gym.Wrapper):
        def reset(self, **_):
            events.append("reset")
            return super().reset()

    def stop(verdict):
        events.append("braking")
        service.clear(verdict.halt_id)
        wait_for(lambda: env.wait_until_cleared(0))
        events.append("cleared")
        time.sleep(0.2)
        events.append("stopped")

    with monitored(service, agent, Noted(ToyEnv()), on_halt=stop) as env:
        env.reset()
        service.halt(agent)
        wait_for(lambda: "cleared" in events)
        env.reset()
    assert events == ["reset", "braking", "cleared", "stopped", "reset"]


def test_the_loop_hears_of_an_on_halt_that_failed_in_the_other_thread(service, agent):
    calls = []
    with monitored(service, agent, on_halt=lambda verdict: calls.append(verdict) or 1 / 0) as env:
        env.reset()
        service.halt(agent)
        wait_for(lambda: calls)
        with pytest.raises(ZeroDivisionError):
            env.step(0)
        with pytest.raises(offmap.Halted):
            env.step(0)
    assert len(calls) == 1 and env.unwrapped.steps_taken == 0 and not service.halts(agent)[0]["confirmed"]


def test_an_asyncio_loop_waits_for_on_halt_and_hears_of_its_failure(service, agent):
    started = threading.Event()

    def stop(verdict):
        started.set()
        time.sleep(0.2)
        raise OSError("the brake is stuck")

    async def run():
        async with offmap.connect_async(service.url, agent=agent, on_halt=stop, **PATIENT) as monitor:
            service.halt(agent)
            started.wait(30)
            with pytest.raises(OSError, match="brake"):
                await monitor.reset(np.zeros(3))

    asyncio.run(run())


def test_close_calls_on_halt_again_if_ctrl_c_interrupted_it(service, agent):
    calls = []

    def stop(verdict):
        calls.append(verdict)
        if len(calls) == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), offmap.connect(service.url, agent=agent, on_halt=stop, **PATIENT) as monitor:
        monitor.reset(np.zeros(3))
        monitor.step(0, "not a number")
    assert len(calls) == 2
    wait_for(lambda: service.halts(agent)[0]["confirmed"])


def test_ctrl_c_at_any_point_on_the_way_to_on_halt_does_not_skip_it(service, agent):
    def is_interrupted(point):
        stops, passed = [], itertools.count()

        def trace(frame, event, _):
            if frame.f_code.co_name not in ("_stopping", "__enter__") or "threading" in frame.f_code.co_filename:
                return None
            # No real interrupt comes between a generator's yield and its caller.
            if not stops and (event, frame.f_code.co_name) != ("return", "_stopping") and next(passed) == point:
                raise KeyboardInterrupt
            return trace

        with offmap.connect(service.url, agent=f"{agent}-{point}", on_halt=stops.append, **PATIENT) as monitor:
            monitor.reset(np.zeros(3))
            before, interrupted = sys.gettrace(), False
            sys.settrace(trace)
            try:
                monitor.halt("a test")
            except KeyboardInterrupt:
                interrupted = True
            finally:
                sys.settrace(before)
            assert monitor.rearm().halted and stops, point
        return interrupted

    assert len(list(itertools.takewhile(is_interrupted, itertools.count()))) > 5


def test_a_program_can_halt_its_own_agent(service, agent):
    stops = []
    finding = Finding(kind="silent", key=np.str_("scan"), observed=np.float32(0.5))
    with offmap.connect(service.url, agent=np.str_(agent), on_halt=stops.append, **PATIENT) as monitor:
        assert not monitor.rearm().halted and not monitor.check(1).halted
        assert list(monitor.spaces.observations) == ["state"]
        verdict = monitor.halt("the lidar has been silent for 0.5 s", finding=finding)
        assert stops == [verdict] and monitor.rearm().halted and monitor.check().halted
        assert monitor.reset(np.zeros(3)).halted
        [halt] = service.halts(agent)
        assert (halt["id"], halt["reason"], halt["finding"]["observed"]) == (verdict.halt_id, verdict.reason, 0.5)
        service.clear(halt["id"])
        assert monitor.wait_until_cleared(30) and not monitor.rearm().halted and not monitor.check().halted
