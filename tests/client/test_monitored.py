import gc
import pickle
import subprocess
import sys
import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import offmap
from tests.agents import PATIENT
from tests.servers import free_port, wait_for
from tests.toy import ToyEnv


@pytest.fixture
def stops():
    return []


@pytest.fixture
def env(service, agent, stops):
    with offmap.Monitored(ToyEnv(), service.url, agent=agent, on_halt=stops.append, **PATIENT) as monitored:
        yield monitored


def test_a_changed_world_halts_until_an_operator_clears(service, agent, env, stops):
    first = env.reset(seed=0)[1]["offmap"]
    assert first["step"] == 0
    *_, truncated, info = env.step(1)
    assert not truncated and not info["offmap"]["halted"] and info["offmap"]["kl"] >= 0

    env.unwrapped.broken = True
    *_, truncated, info = env.step(0)
    verdict = info["offmap"]
    assert truncated and verdict["halted"] and (verdict["cause"], verdict["step"]) == ("novelty", 2)
    assert verdict["cusum"] > verdict["threshold"]
    for act in (env.reset, lambda: env.step(0)):
        with pytest.raises(offmap.Halted, match=verdict["halt_id"]) as raised:
            act()
        assert verdict["reason"] in str(raised.value)
    assert env.unwrapped.steps_taken == 2
    assert [stop.halt_id for stop in stops] == [verdict["halt_id"]]
    assert not env.wait_until_cleared(0.01)
    wait_for(lambda: service.halts(agent)[0]["confirmed"])

    service.clear(verdict["halt_id"])
    assert env.wait_until_cleared(30)
    with pytest.raises(offmap.Halted, match="reset to restart"):
        env.step(0)
    env.unwrapped.broken = False
    assert env.reset(seed=0)[1]["offmap"] == first
    assert not env.step(1)[4]["offmap"]["halted"]


def test_a_halt_between_steps_ends_the_episode_without_the_action(service, agent, env, stops):
    observation, _ = env.reset(seed=0)
    service.halt(agent)
    wait_for(lambda: stops)
    again, _, _, truncated, info = env.step(0)
    assert truncated and info["offmap"]["cause"] == "operator" and again is observation
    with pytest.raises(offmap.Halted):
        env.step(0)
    assert env.unwrapped.steps_taken == 0 and len(stops) == 1


def test_a_new_process_finds_its_halt_before_it_touches_the_env(service, agent, env, stops):
    service.halt(agent)
    with pytest.raises(offmap.Halted) as raised:
        env.reset()
    assert not hasattr(env.unwrapped, "_state") and len(stops) == 1
    assert pickle.loads(pickle.dumps(raised.value)).verdict == raised.value.verdict


def test_a_halt_at_row_0_raises_and_calls_on_halt_each_time(service, agent, stops):
    blind = gym.wrappers.TransformObservation(ToyEnv(), lambda obs: obs * np.nan, None)
    with offmap.Monitored(blind, service.url, agent=agent, on_halt=stops.append, **PATIENT) as env:
        for times in (1, 2):
            with pytest.raises(offmap.Halted, match="NaN"):
                env.reset()
            assert len(stops) == times
            service.clear(stops[-1].halt_id)
            assert env.wait_until_cleared(30)


def test_no_service_is_a_halt(stops):
    url = f"http://127.0.0.1:{free_port()}"
    with offmap.Monitored(ToyEnv(), url, agent="a", on_halt=stops.append, connect_timeout=0.1) as env:
        with pytest.raises(offmap.Halted, match=f"unreachable.*{url}"):
            env.reset()
        assert len(stops) == 1


def test_step_before_reset(env):
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)


@pytest.mark.filterwarnings("ignore:.*(different from the unwrapped|Box observation space)")
def test_passes_check_env_and_keeps_secrets_out_of_its_spec(service, agent):
    class Drawn(ToyEnv):
        metadata = {"render_modes": ["ansi"], "render_fps": 1}  # noqa: RUF012

        def __init__(self, render_mode=None):
            super().__init__()
            self.render_mode = render_mode

        def render(self):
            return "."

    options = {"agent": agent, "token": "s3cret", "on_halt": threading.Lock().acquire, **PATIENT}
    with offmap.Monitored(gym.make(gym.envs.registration.EnvSpec("Drawn-v0", Drawn)), service.url, **options) as env:
        check_env(env)
    with offmap.Monitored(gym.make("CartPole-v1"), service.url, **options) as env:
        assert agent in env.spec.to_json() and "s3cret" not in env.spec.to_json()


def test_a_dropped_env_frees_its_id(service, agent):
    offmap.Monitored(ToyEnv(), service.url, agent=agent, **PATIENT).reset()
    gc.collect()
    wait_for(lambda: agent not in [each["agent"] for each in service.get("/v1/agents")])


def test_a_script_that_dies_of_its_halt_still_confirms_it_and_loads_no_server_code(service, agent):
    script = f"""
import sys, numpy, offmap
monitor = offmap.connect({service.url!r}, agent={agent!r}, on_halt=print, **{PATIENT})
monitor.reset(numpy.zeros(3))
assert not {{"torch", "fastapi", "pydantic", "offmap_models"}} & set(sys.modules)
raise offmap.Halted(monitor.step(0, numpy.full(3, 1e9)))
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert "Halted: halted (novelty" in ended.stderr.splitlines()[-1]
    wait_for(lambda: (halt := service.halts(agent)[0])["confirmed"] and halt["evidence"])
