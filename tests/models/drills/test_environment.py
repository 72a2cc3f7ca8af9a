"""The drill in an environment."""

import json

import gymnasium as gym
import numpy as np
import pytest

from offmap_models.drills.faults.environments import Bias, Delay, Motor, OwnFault
from offmap_models.drills.playing import play
from tests.toy import ToyEnv

TOY = "tests.toy:ToyEnv"


class Echo(gym.Env):
    """Shows the action that it was given."""

    observation_space = action_space = gym.spaces.Box(-100, 100, (3,), np.float32)

    def reset(self, *, seed=None, options=None):
        return np.zeros(3, np.float32), {}

    def step(self, action):
        return np.array(action), 0.0, False, False, {}


def shown(env, seed=0):
    """What `Echo` shows in rows 1 to 6 when row t's command is t, and the first row that is novel."""
    commands = (np.full(3, row, np.float32) for row in range(1, 7))
    rows = list(play(env, lambda _: next(commands), seed, 6))[1:]
    return np.array([row[1] for row in rows]), 1 + [row[2]["novel"] for row in rows].index(True)


def test_a_weak_motor_is_one_motor():
    env, struck = Motor(Echo(), 4, strength=0.5), set()
    for seed in range(12):
        (seen, onset), expected = shown(env, seed), np.arange(1.0, 7)[:, None].repeat(3, 1)
        expected[3:, env.struck[1]] /= 2
        assert (seen.tolist(), onset) == (expected.tolist(), 4)
        struck.add(env.struck[1])
    assert struck == {0, 1, 2}


@pytest.mark.parametrize(("steps", "expected"), [(1, [1, 2, 2, 3, 4, 5]), (2, [1, 2, 2, 2, 3, 4])])
def test_late_commands_all_arrive_in_order(steps, expected):
    env = Delay(Echo(), 3, strength=steps)
    for _ in range(2):
        seen, onset = shown(env)
        assert (seen[:, 0].tolist(), onset) == (expected, 3)


def test_a_bias_is_a_share_of_one_features_deviation():
    env = Bias(Echo(), 2, {"": np.array([10.0, 20.0, 30.0])}, strength=0.1)
    offsets = np.abs(shown(env)[0] - np.arange(1, 7)[:, None])
    assert offsets.tolist() == [[0, 0, 0]] + [(np.eye(3)[env.struck[1]] * [1, 2, 3]).tolist()] * 5


def test_a_users_fault_may_wrap_the_environment():
    seen, onset = shown(OwnFault(Echo(), 5, lambda env: gym.wrappers.TransformAction(env, np.negative, None)))
    assert (seen[:, 0].tolist(), onset) == ([1, 2, 3, 4, -5, -6], 5)


class Fragile(ToyEnv):
    """Ends in its fourth step after it has broken."""

    broken_steps = 0

    def step(self, action):
        observation, reward, _, truncated, info = super().step(action)
        self.broken_steps += self.broken
        return observation, reward, self.broken_steps == 4, truncated, info


def shatter(env):
    env.unwrapped.broken = True


def test_a_drill_says_how_long_before_each_termination_the_halt_came(cli, toy):
    fault = f"{__name__}:shatter"
    args = ["bench", "drill", toy.model, f"{__name__}:Fragile", "--fault", fault, "--episodes", 3]
    result = json.loads(cli(*args, "--nominal-episodes", 2, "--json").out)
    # Nothing undoes the fault, so these also show that each episode had an environment of its own.
    assert result["terminations"] == {"nominal": [], fault: [3, 3, 3]}
    assert (result["novelties"][fault]["delay"], result["novelties"][fault]["early"]) == (0, 0)
    cells = cli(*args, "--nominal-episodes", 2).out.splitlines()[2].split("|")
    assert [cell.strip() for cell in cells[-4:-1]] == ["3", "3", "3 (3-3)"]


def test_a_drill_reports_each_fault_that_applies(cli, toy):
    flags = ["--episodes", 5, "--nominal-episodes", 10]
    result = json.loads(cli("bench", "drill", toy.model, TOY, *flags, "--json").out)
    assert list(result["novelties"]) == [
        "noise",
        "drift",
        "stuck",
        "dead",
        "lag",
        "weak",
        "swapped",
        *(f"delay={steps}" for steps in (1, 2, 4)),
        *(f"bias={size}" for size in (0.1, 0.3, 1)),
    ]
    assert result["nominal"]["false_halts"] == 0
    assert result["novelties"]["lag"]["episodes"] == 5
    # A rule that fires at once halts before any onset, and so catches nothing.
    jumpy = json.loads(cli("bench", "drill", toy.model, TOY, *flags, "--rule", "pp-mare:1e-12", "--json").out)
    assert jumpy["nominal"]["false_halts"] == 10
    assert jumpy["novelties"]["dead"]["early"] > 0


def test_the_shipped_model_passes_a_drill_on_its_camera(cli):
    flags = ["--policy", "competent", "--fault", "dead", "--episodes", 5, "--nominal-episodes", 5]
    lines = cli("bench", "drill", "doorkey", "doorkey", *flags).out.splitlines()
    assert [cell.strip() for cell in lines[2].split("|")[1:4]] == ["dead", "5", "100% (48-100)"]


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ([TOY, "--fault", "rust"], "unknown fault rust"),
        ([TOY, "--fault", "occlusion"], "watches no sensor"),
        ([TOY, "--onset", 21], "must come before"),
        (["CartPole-v1"], "but model toy takes 3"),
        ([TOY, "--fault", "motor"], "no sensor or motor"),
        ([TOY, "--fault", "delay=1.5"], "whole number of steps"),
        ([TOY, "--fault", "bias=nan"], "not a number"),
        ([TOY, "--fault", "nowhere:fault"], "cannot load nowhere:fault"),
    ],
)
def test_a_drill_that_cannot_run_says_why(cli, toy, args, complaint):
    result = cli("bench", "drill", toy.model, *args)
    assert (result.status, complaint in result.err) == (2, True), result.err
