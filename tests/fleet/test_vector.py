"""The vector wrappers, over envs in this process and in others."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import offmap
from offmap.client.network.connections import Socket
from offmap.protocol import messages
from tests.agents import PATIENT
from tests.fleet.topology import Cable
from tests.servers import wait_for
from tests.toy import ToyEnv

ACTIONS = np.array([0, 1, 2])
# Forked, because a fresh process would spend seconds on importing torch.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
KINDS = {
    "sync": SyncVectorEnv,
    "async": partial(AsyncVectorEnv, context="fork"),
    "unshared": partial(AsyncVectorEnv, context="fork", shared_memory=False),
}


class CountsResets(ToyEnv):
    resets = 0

    def reset(self, **arguments):
        self.resets += 1
        return super().reset(**arguments)


def make(service, agent, mode=AutoresetMode.NEXT_STEP, kind="sync", lengths=(3, 4, 5), **options):
    envs = KINDS[kind]([partial(CountsResets, length) for length in lengths], autoreset_mode=mode)
    return closing(offmap.VectorMonitored(envs, service.url, agent=agent, **PATIENT, **options))


def step(envs):
    """As a loop does for this autoreset mode."""
    _, _, terminated, truncated, infos = envs.step(ACTIONS)
    if envs.unwrapped.autoreset_mode == AutoresetMode.DISABLED and truncated.any():
        envs.reset(options={"reset_mask": terminated | truncated})
    return truncated, infos


@pytest.mark.parametrize(
    ("mode", "kind"), [*((mode, "sync") for mode in AutoresetMode), (AutoresetMode.SAME_STEP, "async")]
)
def test_each_env_gets_the_verdicts_that_it_would_get_alone(service, agent, mode, kind):
    with make(service, agent, mode, kind) as envs:
        envs.reset(seed=10)
        columns = [step(envs)[1]["offmap"] for _ in range(14)]
    for index, length in enumerate((3, 4, 5)):
        together = [(each["step"][index], each["kl"][index]) for each in columns if each["step"][index]]
        with offmap.Monitored(ToyEnv(length), service.url, agent=agent, **PATIENT) as env:
            env.reset(seed=10 + index)
            alone = []
            while len(alone) < len(together):
                *_, truncated, info = env.step(index)
                alone.append((info["offmap"]["step"], info["offmap"]["kl"]))
                if truncated:
                    env.reset()
        assert len(together) > 2 * length
        np.testing.assert_allclose(together, alone, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_halted_env_sits_out_while_the_others_go_on(service, agent, mode, kind):
    stops = [[], [], []]
    with make(service, agent, mode, kind, (2, 50, 50), on_halt=[each.append for each in stops]) as envs:
        envs.reset(seed=0)
        envs.unwrapped.set_attr("broken", [False, True, False])
        truncated, infos = step(envs)
        assert truncated.tolist() == infos["offmap"]["halted"].tolist() == [False, True, False]
        assert ("final_obs" in infos) == (mode == AutoresetMode.SAME_STEP)
        for _ in range(5):
            truncated, infos = step(envs)
            assert not truncated[1] and infos["offmap"]["halted"].tolist() == [False, True, False]
        assert envs.unwrapped.get_attr("steps_taken")[1:] == (1, 6)
        assert [len(each) for each in stops] == [0, 1, 0] and not envs.wait_until_cleared(0.01)

        envs.unwrapped.set_attr("broken", False)
        assert envs.restart() == []
        service.clear(stops[1][0].halt_id)
        assert envs.wait_until_cleared(30) and not any(step(envs)[0][1] for _ in range(3))
        assert envs.unwrapped.get_attr("resets")[1] == 1
        assert envs.restart() == [1] and step(envs)[0][1]
        assert envs.unwrapped.get_attr("steps_taken")[1] == 1
        steps = [step(envs)[1]["offmap"] for _ in range(3)]
        assert not any(each["halted"].any() for each in steps)
        assert steps[-1]["step"][1] == (2 if mode == AutoresetMode.NEXT_STEP else 3)
    assert [halt["confirmed"] for halt in service.halts(f"{agent}-1")] == [True]


def test_restarting_on_a_clear_is_a_choice(service, agent):
    with make(service, agent, lengths=(50, 50, 50), restart_on_clear=True) as envs:
        envs.reset(seed=0)
        halt_id = envs.step(np.array([0, 7, 0]))[4]["offmap"]["halt_id"][1]
        assert envs.unwrapped.get_attr("steps_taken") == (1, 0, 1)
        wait_for(lambda: service.halts(f"{agent}-1"))
        service.clear(halt_id)
        assert envs.wait_until_cleared(30)
        assert [step(envs)[1]["offmap"]["halted"][1] for _ in range(2)] == [False, False]


@pytest.mark.parametrize("kind", KINDS)
def test_a_reset_takes_the_place_of_a_pending_autoreset(service, agent, kind):
    with make(service, agent, kind=kind, lengths=(1, 50, 50)) as envs:
        envs.reset(seed=0)
        assert step(envs)[0][0]
        envs.reset(seed=0)
        assert step(envs)[1]["offmap"]["step"].tolist() == [1, 1, 1]
        assert envs.unwrapped.get_attr("steps_taken") == envs.unwrapped.get_attr("resets") == (2, 2, 2)


@pytest.mark.parametrize("kind", KINDS)
def test_same_step_does_not_reset_an_env_whose_last_observation_halts(service, agent, kind):
    with make(service, agent, AutoresetMode.SAME_STEP, kind, (1, 1, 50)) as envs:
        envs.reset(seed=0)
        envs.unwrapped.set_attr("broken", [True, False, False])
        observations, *_, infos = envs.step(ACTIONS)
        assert infos["offmap"]["halted"].tolist() == [True, False, False]
        assert envs.unwrapped.get_attr("resets") == (1, 2, 1)
        assert (observations[0] == infos["final_obs"][0]).all() and abs(observations[1]).max() <= 1


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_halt_on_an_episodes_last_step_holds_through_every_reset(service, agent, mode):
    with make(service, agent, mode, lengths=(1, 50, 50)) as envs:
        envs.reset(seed=0)
        envs.unwrapped.set_attr("broken", [True, False, False])
        assert [step(envs)[0][0] for _ in range(3)] == [True, False, False]
        assert envs.reset()[1]["offmap"]["halted"].tolist() == [True, False, False]
        step(envs)
        assert envs.unwrapped.get_attr("steps_taken") == (1, 4, 4)


def test_halts_between_steps_stop_the_next_action_and_with_nobody_left_the_loop(service, agent):
    stops, names = [], [f"{agent}/{name}" for name in "abc"]
    with make(service, names, lengths=(50, 50, 50), on_halt=stops.append) as envs:
        envs.reset(seed=0)
        halts = [service.halt(names[0])]
        wait_for(lambda: stops)
        assert step(envs)[0].tolist() == [True, False, False]
        halts += map(service.halt, names[1:])
        wait_for(lambda: len(stops) == 3)
        for call in (partial(step, envs), envs.reset):
            with pytest.raises(offmap.Halted):
                call()
        assert envs.unwrapped.get_attr("steps_taken") == (0, 1, 1)
        for halt in halts:
            service.clear(halt["id"])
        assert envs.wait_until_cleared(30) and not envs.reset()[1]["offmap"]["halted"].any()


def test_envs_that_can_only_step_together_stop_together(service, agent):
    base = SyncVectorEnv([ToyEnv] * 3)
    narrowed = gym.wrappers.vector.TransformObservation(
        base, np.copy, single_observation_space=gym.spaces.Box(-9, 9, (3,))
    )
    with closing(offmap.VectorMonitored(narrowed, service.url, agent=agent, **PATIENT)) as envs:
        envs.reset(seed=0)
        base.envs[0].broken = True
        halt_id = step(envs)[1]["offmap"]["halt_id"][0]
        with pytest.raises(offmap.Halted, match=halt_id):
            step(envs)
        assert base.get_attr("steps_taken") == (1, 1, 1)
        base.envs[0].broken = False
        service.clear(halt_id)
        assert envs.wait_until_cleared(30) and not envs.reset()[1]["offmap"]["halted"].any()


def test_a_failing_on_halt_does_not_keep_another_env_running(service, agent):
    stops = []
    with make(service, agent, on_halt=[lambda verdict: 1 / 0, stops.append, stops.append]) as envs:
        envs.reset(seed=0)
        envs.unwrapped.set_attr("broken", [True, True, False])
        with pytest.raises(ZeroDivisionError):
            step(envs)
        assert len(stops) == 1
        step(envs)
        assert envs.unwrapped.get_attr("steps_taken") == (1, 1, 2)


def test_all_envs_share_one_frame_a_step_and_outlast_a_lost_connection(service, agent, monkeypatch):
    frames, send = [], Socket.send
    monkeypatch.setattr(Socket, "send", lambda socket, frame: frames.append(frame) or send(socket, frame))
    with closing(Cable(service.port)) as cable, make(cable, agent, lengths=(50, 50, 50)) as envs:
        envs.reset(seed=0)
        frames.clear()
        step(envs)
        assert [len(messages.decode_items(frame)) for frame in frames] == [3]
        cable.reset()
        verdicts = step(envs)[1]["offmap"]
        assert verdicts["step"].tolist() == [2, 2, 2] and np.isfinite(verdicts["cusum"]).all()
    with make(service, agent) as envs:
        assert not envs.reset()[1]["offmap"]["halted"].any()


def test_a_taken_id_refuses_the_whole_vector_env_and_frees_the_other_ids(service, agent):
    taken = offmap.connect(service.url, agent=f"{agent}-1", **PATIENT)
    with make(service, agent) as envs:
        with taken, pytest.raises(offmap.InputError, match="already connected"):
            envs.reset()
        assert not envs.reset()[1]["offmap"]["halted"].any()


@pytest.mark.parametrize("frame", ["text", b"\x01", *messages.encode_items([messages.Item(0, agent="a")] * 2)])
def test_a_malformed_shared_frame_is_refused(service, frame):
    with connect(f"ws{service.url[4:]}/v1/stream", proxy=None) as socket:
        socket.send(frame)
        with pytest.raises(ConnectionClosed, match="1008"):
            socket.recv(30)


def test_the_infos_follow_gymnasiums_layout(service, agent):
    with make(service, agent) as envs:
        listed = gym.wrappers.vector.DictInfoToList(envs)
        assert [info["offmap"]["step"] for info in listed.reset(seed=0)[1]] == [0, 0, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agent": ["a", "b"]}, "one entry for each of the 3"),
        ({"agent": ["a"] * 3}, "id of its own"),
        ({"agent": "a", "store": "abc"}, "store must be a list"),
        ({"agent": "a", "max_lag": 2}, "single agents"),
        ({"agent": "a", "restart_on_clear": "no"}, "True or False"),
    ],
)
def test_options_that_do_not_fit_the_envs_are_refused(options, message):
    with pytest.raises(offmap.InputError, match=message):
        offmap.VectorMonitored(SyncVectorEnv([ToyEnv] * 3), **options)
