"""Every novelty and fault leaves an episode alone until its onset, and changes it afterwards."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

from offmap_models.drills.faults.environments import FAULTS, measure_spreads
from offmap_models.drills.playing import play
from offmap_models.lab import atari
from offmap_models.lab.benchmark.paper import CELLS
from offmap_models.lab.benchmark.suites import SUITES
from offmap_models.lab.catalog import make_policy, make_task


def cells(*envs):
    return [(env, novelty) for env in envs for novelty in CELLS[env]]


def compare(nominal, novel, policy, seed, steps):
    """The novel episode's onset, and its first row that differs from a nominal one with the same actions."""
    onset = None
    for row, (action, observation, info) in enumerate(play(novel, make_policy(policy, novel, seed), seed, steps)):
        expected = nominal.reset(seed=seed)[0] if row == 0 else nominal.step(action)[0]
        onset = row if onset is None and info["novel"] else onset
        if not data_equivalence(observation, expected, exact=True):
            return onset, row
    return onset, None


def test_the_paper_has_42_cells_and_figures_for_41():
    figures = [each for novelties in CELLS.values() for each in novelties.values()]
    assert (len(figures), figures.count(None)) == (42, 1)


@pytest.mark.parametrize(("env", "novelty"), cells("doorkey"))
def test_a_doorkey_novelty_shows_at_its_onset(env, novelty):
    results = [compare(make_task(env), make_task(env, novelty), "shortest-path", seed, 30) for seed in range(4)]
    assert any(changed is not None for _, changed in results)
    for onset, changed in results:
        # A teleport or a flipped turn can land on the same view, so the pixels may differ only later.
        assert changed is None or (onset <= changed if novelty in ("Teleport", "ActionFlip") else onset == changed)


def test_only_steps_from_the_fake_goal_are_novel():
    env = make_task("doorkey", "FakeGoal")
    rows = [(env.unwrapped.agent_pos, info) for *_, info in play(env, make_policy("lingering", env, 0), 0, 60)]
    assert len(rows) == 61
    assert [info["novel"] for _, info in rows[1:]] == [tuple(place) == (4, 4) for place, _ in rows[:-1]]
    assert 0 < sum(info["novel"] for _, info in rows) < 50


@pytest.fixture(scope="module")
def nominal():
    """One unchanged environment of each task, since they are slow to make."""
    made = {}
    yield lambda name: made.get(name) or made.setdefault(name, make_task(name))
    for env in made.values():
        env.close()


@pytest.mark.parametrize(("env", "novelty"), cells("freeway", "boxing", "kangaroo", "seaquest"))
def test_an_atari_novelty_shows_exactly_at_its_onset(env, novelty, nominal):
    onset, changed = compare(nominal(env), make_task(env, novelty), SUITES[env].policy, 1, 200)
    assert atari.CHANGE_ROW <= onset == changed


@pytest.mark.parametrize(("env", "novelty"), cells("cartpole", "walker", "quadruped", "humanoid"))
def test_a_control_novelty_changes_nothing_before_its_onset_and_the_pixels_after(env, novelty, nominal, monkeypatch):
    from offmap_models.lab import control

    # Software rendering is slow, so the late onset is moved forward.
    late = {name: (edit, min(start, 3)) for name, (edit, start) in control._PHYSICS[env].items()}
    monkeypatch.setitem(control._PHYSICS, env, late)
    monkeypatch.setattr(control, "_LATE_ONSET", 3)
    with make_task(env, novelty) as novel:
        onset, changed = compare(nominal(env), novel, SUITES[env].policy, 0, 60)
    assert onset == (1 if novelty.endswith(("Perturb", "Friction")) else 3)
    assert onset <= changed


def test_a_control_episode_ends_when_the_suites_own_does(nominal, monkeypatch):
    env = nominal("cartpole")
    monkeypatch.setattr(env, "_draw", lambda: np.zeros((64, 64, 3), np.uint8))
    assert len(list(play(env, make_policy("random", env, 0), 0, 2000))) == 501


class Rover(gym.Env):
    """A camera, a nested vector and a word. Its observation shows the last action."""

    def __init__(self, action_space):
        self.action_space = action_space
        self.observation_space = gym.spaces.Dict(
            camera=gym.spaces.Box(0, 255, (3, 12, 12), np.uint8),
            arm=gym.spaces.Dict(joints=gym.spaces.Box(-np.inf, np.inf, (3,), np.float32)),
            task=gym.spaces.Text(4),
        )

    def observe(self, action):
        joints = self.np_random.normal(size=3) + np.resize(action, 3) * [1, 2, 3]
        camera = self.np_random.integers(1, 200, (3, 12, 12), np.uint8)
        return {"camera": camera, "arm": {"joints": joints.astype(np.float32)}, "task": "go"}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(0), {}

    def step(self, action):
        assert action in self.action_space
        return self.observe(action), 0.0, False, False, {}


ACTIONS = [
    gym.spaces.Discrete(3, start=-1),
    gym.spaces.MultiDiscrete([2, 4]),
    gym.spaces.Box(0, 2, (1,)),
    gym.spaces.Box(np.float32([-1, 1]), np.float32([1, 5])),
]


@pytest.mark.parametrize("actions", ACTIONS, ids=str)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_shows_exactly_at_its_onset(fault, actions):
    broken = FAULTS[fault](Rover(actions), 5)
    for seed in range(4):
        onset, changed = compare(Rover(actions), broken, "random", seed, 40)
        assert 5 <= onset == changed
        assert all(row[1] in broken.observation_space for row in play(broken, lambda _: actions.sample(), seed, 9))


def readings(env, steps=200):
    return np.array([row[1]["arm"]["joints"] for row in play(env, lambda observation: 0, 0, steps)])


def test_sensor_faults_have_the_stated_sizes():
    rover = Rover(ACTIONS[0])
    spreads = {"arm.joints": np.array([1.0, 10.0, 100.0])}
    true, (noisy, late, drifted, stuck) = (
        readings(rover),
        (readings(FAULTS[name](rover, 5, spreads)) for name in ("noise", "lag", "drift", "stuck")),
    )
    assert (noisy - true)[5:].std(0) == pytest.approx([0.1, 1, 10], rel=0.15)
    assert np.array_equal(late[7:], true[5:-2])
    assert sorted((drifted - true)[54] / spreads["arm.joints"]) == pytest.approx([0, 0, 1], abs=1e-5)
    assert (stuck[4:] == true[4]).all(0).sum() == 1
    assert not FAULTS["occlusion"](rover, 5, spreads).applies()


def test_spreads_are_measured_for_each_feature():
    rover = Rover(ACTIONS[0])
    observations = [row[1] for row in play(rover, lambda observation: 0, 0, 500)]
    assert measure_spreads(rover, observations)["arm.joints"] == pytest.approx([1, 1, 1], rel=0.15)
