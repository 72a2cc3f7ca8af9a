"""The dynamics model, from `offmap train` to its findings and `offmap adapt`, on a robot that its policy holds up."""

import json
from types import SimpleNamespace
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pytest
import torch

from offmap.cli import offmap
from offmap.errors import InputError
from offmap.spaces import Actions, Key, Spaces
from offmap_models.adaptation import paired_drill
from offmap_models.drills import held_out
from offmap_models.drills.faults.environments import Bias, Delay, Motor, Noise, Stuck, Weak
from offmap_models.drills.trials import trial
from offmap_models.loading.open_model import open_model
from offmap_models.monitoring.detector import Detector
from offmap_models.scores.dynamics import source as dynamics_scores
from offmap_models.scores.source import Run
from offmap_models.worlds.dynamics.model import Dynamics, DynamicsConfig
from tests.models.balancer import Balancer, hold_up, record

ONSET = 30
SPREADS = {"": np.array([0.1, 0.1, 0.3, 0.3])}
SMALL = DynamicsConfig(units=8, layers=2)


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    folder = tmp_path_factory.mktemp("balancer")
    logs, model = record(folder / "logs", 90), folder / "model"
    flags = ["--arch", "dynamics", "--updates", "400", "--steps-between-false-halts", "1e5", "--device", "cpu"]
    with patch.object(held_out, "_TRIALS", 1):
        offmap.main(["train", str(logs), "--out", str(model), *flags], standalone_mode=False)
    return SimpleNamespace(logs=logs, model=model, detector=Detector(open_model(model)))


def halt(detector, env, seed, earliest=0):
    """The step, the finding and the reason of an episode's first halt, if it has one."""
    steps, state = trial(env, hold_up, detector.model.spaces, seed).steps, detector.initial_state()[None]
    for row in range(len(steps)):
        decided = detector.step(state, steps[row : row + 1], np.array([row]))
        if decided.fired[0] and row >= earliest:
            return row, *detector.explain(state, steps[row : row + 1], row)
        state = decided.states
    return None


def test_nominal_episodes_are_not_halted(robot):
    assert [halt(robot.detector, Balancer(), seed) for seed in range(900, 905)] == [None] * 5


def test_motors_that_have_warmed_up_are_not_halted(robot):
    def warm():
        return gym.wrappers.TransformAction(Balancer(length=1000), lambda action: 0.96 * action, None)

    assert [halt(robot.detector, warm(), seed) for seed in range(900, 903)] == [None] * 3


def test_a_fault_that_looks_like_weaker_motors_gets_the_same_room_as_they_do():
    """One motor, four delays, and a bias and a push in one feature. The first delay has the motor's own match."""
    rng, spaces = np.random.default_rng(0), Spaces({"x": Key("vector", (1,))}, Actions("continuous", (-1,), (1,)))
    matches, readings = rng.standard_normal((4000, 1, 7), np.float32), rng.standard_normal((4000, 1), np.float32)
    matches[..., 1] = matches[..., 0]
    prediction = {"fault_matches": matches, "fault_signals": np.full_like(matches, 40), "observed": readings}
    prediction |= {"previous": -readings, "activity": np.ones_like(readings)}
    motor, alike, other = dynamics_scores.fit(spaces, [Run(np.zeros(4000), prediction)])["scales"][0, :3]
    assert alike == pytest.approx(motor, rel=0.1)
    assert other == pytest.approx(motor - 0.03 * 40 / 6, abs=0.03)


@pytest.mark.parametrize("share", [0.5, 0.7])
def test_a_weak_motor_is_named_with_its_share(robot, share):
    env = Motor(Balancer(), ONSET, strength=share)
    for seed in range(1000, 1003):
        row, finding, reason = halt(robot.detector, env, seed)
        assert (finding.kind, finding.feature) == ("weak_motor", f"action[{env.struck[1]}]")
        assert ONSET - 3 <= finding.first_step <= row
        assert reason == f"{finding.feature} gives about {share:.0%} of its command"


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (Delay(Balancer(), ONSET, strength=1), "commands act one step late"),
        (Delay(Balancer(), ONSET, strength=3), "commands act 3 steps late"),
        (Weak(Balancer(), ONSET), "all motors give about 50% of their commands"),
    ],
)
def test_faults_of_all_commands_are_named(robot, env, words):
    """In its first step, any delay looks like one of one step."""
    assert halt(robot.detector, env, 1000, ONSET + 6)[2].startswith(words)


def test_a_sensor_bias_is_named_with_its_size(robot):
    env = Bias(Balancer(), ONSET, SPREADS, strength=1)
    for seed in range(1000, 1004):
        _, finding, _ = halt(robot.detector, env, seed)
        feature = env.struck[1]
        assert (finding.kind, finding.feature, finding.first_step) == ("sensor_bias", f"state[{feature}]", ONSET)
        assert abs(finding.observed - finding.expected) == pytest.approx(SPREADS[""][feature], rel=0.1)


@pytest.mark.parametrize("fault", [Noise, Stuck])
def test_another_fault_is_caught_and_gets_none_of_those_names(robot, fault):
    kinds = {halt(robot.detector, fault(Balancer(), ONSET, SPREADS), seed)[1].kind for seed in range(1000, 1004)}
    assert not kinds & {"weak_motor", "weak_motors", "late_commands"}


def test_the_drill_in_an_environment_halts_before_the_fall(cli, robot):
    fault, flags = "tests.models.balancer:overload", ["--episodes", 3, "--nominal-episodes", 2, "--json"]
    where = ["--env", "tests.models.balancer:Balancer", "--policy", "tests.models.balancer:hold_up"]
    result = json.loads(cli("drill", robot.model, *where, "--fault", fault, "--fault", "motor=0.6", *flags).out)
    assert [each["caught"] for each in result["novelties"].values()] == [1, 1]
    assert len(result["terminations"][fault]) == 3
    assert min(result["terminations"][fault]) >= 10
    for arguments in ([], [robot.logs, *where], [robot.logs, "--fault", "motor"], [*where, "--trials", 3]):
        assert cli("drill", robot.model, *arguments).status == 2


def test_an_adapted_model_accepts_both_regimes_and_still_names_a_weak_motor(cli, robot, tmp_path, monkeypatch):
    monkeypatch.setattr(paired_drill, "_TRIALS", 15)
    monkeypatch.setattr(held_out, "_TRIALS", 15)
    new, out = record(tmp_path / "new", 60, 1, Balancer(mass=1.3)), tmp_path / "child"
    assert halt(robot.detector, Balancer(mass=1.3), 900)
    # At 16 times the logs' length, the limit lies among the levels that a motor at 70% reaches.
    parent, budget = tmp_path / "parent", ["--steps-between-false-halts", 5000]
    assert cli("calibrate", robot.model, robot.logs, "--out", parent, *budget).status == 0
    result = cli("adapt", parent, new, "--keep", robot.logs, "--out", out, "--updates", 200, "--json")
    assert result.status == 0, result.err
    child, drill = Detector(open_model(out)), json.loads(result.out)["drill"]
    assert min(drill["motor"][model] for model in ("before", "after", "after_in_new")) > 0.9
    assert child.model.calibrations["model"].thresholds.budget.steps_between_false_halts == 5000
    for mass in (1, 1.3):
        assert halt(child, Balancer(mass), 900) is None
        env = Motor(Balancer(mass), ONSET, strength=0.5)
        assert halt(child, env, 1000)[1].feature == f"action[{env.struck[1]}]"


def stepped(world, observations, actions):
    state = world.initial_state()[None]
    for observation, action in zip(observations, actions, strict=True):
        state, prediction = world.step(state, {"x": torch.tensor([observation])}, torch.tensor([action]))
    return {name: values[0, 0] for name, values in prediction.extras.items()}


@torch.no_grad()
def test_a_motors_signal_is_what_the_network_predicts_without_that_motor():
    """Commands of 0..4 are coded as -1..1, so a dead motor is a code of -1."""
    torch.manual_seed(0)
    world = Dynamics(Spaces({"x": Key("vector", (3,))}, Actions("continuous", (0.0, 0.0), (4.0, 4.0))), SMALL)
    world.networks[0].spread.weight[:, -2:] = 0
    seen = torch.randn(3, 3).tolist()
    whole = stepped(world, seen, [[0.0, 0.0], [0.3, 0.5], [0.9, -0.2]])
    errors = whole["fault_matches"][-3:]
    shift = errors - stepped(world, seen, [[0.0, 0.0], [-1.0, 0.5], [-1.0, -0.2]])["fault_matches"][-3:]
    assert float(whole["fault_signals"][0]) == pytest.approx(float(shift.norm()), rel=1e-3)
    assert float(whole["fault_matches"][0]) == pytest.approx(float(shift @ errors / shift.norm()), rel=1e-3)


@torch.no_grad()
def test_an_angle_that_wraps_changes_the_short_way_round():
    world = Dynamics(Spaces({"x": Key("vector", (1,), periods=(360.0,))}, Actions("discrete", (0,), (1,))), SMALL)
    across, within = (stepped(world, [[179.0], [angle]], [[0.0, 0.0], [1.0, 0.0]]) for angle in (-179.0, 181.0))
    assert torch.equal(across["fault_matches"], within["fault_matches"])


def test_a_feature_that_only_repeats_a_command_says_nothing_about_the_motor():
    spaces = Spaces({"x": Key("vector", (2,))}, Actions("continuous", (-1.0,), (1.0,)))
    steps, world = np.zeros(50, spaces.dtype()), Dynamics(spaces, SMALL)
    steps["action"] = np.random.default_rng(0).uniform(-1, 1, (50, 1))
    steps["observation"]["x"] = np.c_[steps["action"].cumsum(), 2 * steps["action"]]
    world.measure([steps])
    assert world.measured.tolist() == [1, 0]


def test_images_are_refused():
    spaces = Spaces({"x": Key("vector", (2,)), "eye": Key("image", (8, 8, 3))}, Actions("discrete", (0,), (1,)))
    with pytest.raises(InputError, match="takes vectors and no images"):
        Dynamics(spaces, SMALL)
