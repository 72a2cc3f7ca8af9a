"""Joints that no linear law follows: limits, dead time, unfamiliar commands and grippers."""

import numpy as np
import pytest

from offmap_models.monitoring.replay import replay
from offmap_models.scores.joints import fitting
from offmap_models.scores.joints.servo import DELAY, DIRECT, SPEED
from tests import limited_servos
from tests.servos import demonstrations, fit, logged

ONSET = 150


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    return fit(limited_servos.episodes("limited", range(25)), tmp_path_factory.mktemp("arm"))


def halts(model, readings, commands):
    return list(replay(model, [logged(str(n), *own) for n, own in enumerate(zip(readings, commands, strict=True))]))


def test_the_speed_limit_and_dead_time_are_found(arm):
    servo, readings = arm.calibrations["model"].fits["joints"]["servo"], limited_servos.play("limited", range(25))[0]
    # The task never brings the wrist to its limit for long.
    fastest = np.quantile(np.abs(np.diff(readings, axis=1)), 0.999, axis=(0, 1))
    assert servo[SPEED, :3] == pytest.approx(fastest[:3], rel=0.15) and servo[SPEED, 3] >= fastest[3]
    assert (servo[DELAY] >= 1).all()


def test_a_servo_that_does_not_help_is_not_kept(servos):
    assert (servos.calibrations["model"].fits["joints"]["servo"][SPEED] == np.inf).all()


def test_a_joint_that_is_a_tenth_of_a_second_late_is_caught(arm):
    readings, commands = limited_servos.play("limited", range(100, 110))
    readings[:, ONSET:, 2] = readings[:, ONSET - 3 : -3, 2].copy()
    results = halts(arm, readings, commands)
    assert [(each.finding.feature, each.halt_step >= ONSET) for each in results] == [("elbow", True)] * 10


def test_a_faster_task_is_not_halted_and_a_jam_in_it_is(arm):
    readings, commands = limited_servos.play("limited", range(100, 120), pace=2)
    assert sum(each.halt_step is not None for each in halts(arm, readings, commands)) <= 2
    readings[:, ONSET:, 1] = readings[:, ONSET - 1 : ONSET, 1] + 0.088 * (np.arange(360 - ONSET) % 2)
    caught = [each for each in halts(arm, readings, commands) if ONSET <= (each.halt_step or 0) <= ONSET + 60]
    assert len(caught) >= 18 and {each.finding.feature for each in caught} == {"shoulder"}


def gripping(width, jammed=False):
    def change(readings, commands):
        rng = np.random.default_rng(int(1e6 * abs(commands[0, 0])))
        rows, closes = np.arange(len(commands)), rng.integers(60, 90)
        commands[:, 3] = np.interp(rows, [closes, closes + 10, 170, 180], [1, 0, 0, 1])
        position = 1.0
        for row in rows:
            held = jammed and row > 150
            position = position if held else max(position + 0.4 * (commands[row, 3] - position), width)
            readings[row, 3] = position + rng.normal(0, 5e-4)
        return readings, commands

    return change


def test_a_gripper_may_meet_another_object_or_none_but_must_open_again(tmp_path):
    model = fit(demonstrations(range(20), gripping(0.4)), tmp_path)
    for width in (0, 0.2, 0.55):
        results = replay(model, demonstrations(range(100, 105), gripping(width)))
        assert "wrist" not in [each.finding.feature for each in results if each.finding]
    for result in replay(model, demonstrations(range(100, 103), gripping(0.4, jammed=True))):
        assert (result.finding.feature, 170 < result.halt_step < 185) == ("wrist", True)


def parked(rest, jitter):
    def change(readings, commands):
        rng = np.random.default_rng(int(1e6 * abs(commands[0, 0])))
        commands[:, 3] = rest + jitter * rng.normal(size=len(commands))
        readings[:, 3] = rest + rng.normal(0, 5e-4, len(commands))
        return readings, commands

    return change


@pytest.mark.parametrize("jitter", [0, 5e-4])
def test_an_idle_joint_may_rest_elsewhere_or_work_on_another_day_but_must_obey(tmp_path, jitter):
    model = fit(demonstrations(range(20), parked(0.2, jitter)), tmp_path)
    later = [*demonstrations(range(100, 105), parked(0.9, jitter)), *demonstrations(range(105, 110))]
    assert [each.finding.feature for each in replay(model, later) if each.finding] == []

    def knocked(readings, commands):
        readings, commands = parked(0.2, jitter)(readings, commands)
        readings[ONSET:, 3] += 0.2
        return readings, commands

    results = replay(model, demonstrations(range(100, 103), knocked))
    assert [(each.finding.feature, each.halt_step) for each in results] == [("wrist", ONSET)] * 3


def test_a_joint_that_works_in_another_place_in_each_episode_is_not_idle(tmp_path):
    def elsewhere(readings, commands):
        place = np.random.default_rng(int(1e6 * abs(commands[0, 0]))).normal(0, 5) * np.eye(4)[3]
        return readings + place, commands + place

    assert not fit(demonstrations(range(20), elsewhere), tmp_path).calibrations["model"].fits["joints"]["idle"].any()


def test_without_commands_a_joint_may_rest_elsewhere_too(tmp_path):
    def days(seeds, rest):
        return demonstrations(
            seeds, lambda readings, commands: (parked(rest, 0)(readings, commands)[0], commands[:, :3])
        )

    model = fit(days(range(20), 0.2), tmp_path)
    assert [each.finding.feature for each in replay(model, days(range(100, 105), 0.9)) if each.finding] == []


def sagging(arm, joints, degrees):
    """Each joint's finding, or None, when these `joints` sag from the first step."""
    readings, commands = limited_servos.play("limited", range(100, 110))
    readings[..., joints] -= degrees
    return [each.finding and each.finding.feature for each in halts(arm, readings, commands)]


def test_a_sag_that_one_joint_is_halted_for_is_another_day_in_all_of_them_up_to_a_point(arm):
    assert sagging(arm, [1], 1.5) == ["shoulder"] * 10
    assert sagging(arm, [0, 1, 2, 3], 1.5) == [None] * 10
    assert None not in sagging(arm, [0, 1, 2, 3], 4.5)


def test_all_joints_late_at_once_is_no_other_day(arm):
    readings, commands = limited_servos.play("limited", range(100, 110))
    readings[:, ONSET:] = readings[:, ONSET - 3 : -3].copy()
    assert all(ONSET <= each.halt_step <= ONSET + 30 for each in halts(arm, readings, commands))


def test_a_finger_that_snaps_does_not_raise_the_other_joints_limits(tmp_path):
    def finger(snaps):
        def change(readings, commands):
            rng = np.random.default_rng(int(1e6 * abs(commands[0, 0])))
            readings[:, 3] = readings[::3, 3].repeat(3)
            readings[100:112, 3] += snaps * (rng.random() < 0.2) * rng.uniform(0, 0.5)
            return readings, commands

        return change

    limits = []
    for snaps in (0, 1):
        (folder := tmp_path / str(snaps)).mkdir()
        calibration = fit(demonstrations(range(25), finger(snaps)), folder).calibrations["model"]
        assert calibration.fits["joints"]["coarse"].tolist() == [False, False, False, True]
        limits.append(calibration.thresholds.limits[["wrist" not in name for name in calibration.channels]])
    assert limits[1] == pytest.approx(limits[0], rel=0.1)


def test_the_limits_hold_for_a_final_fit_that_is_worse_than_the_folds(tmp_path, monkeypatch):
    def first_search_fails(runs, *others):
        found = search(runs, *others)
        return found | {"servo": np.tile(DIRECT[:, None], 4)} if len(runs) == 25 else found

    search = fitting.fit_servos
    monkeypatch.setattr(fitting, "fit_servos", first_search_fails)
    model = fit(limited_servos.episodes("limited", range(25)), tmp_path)
    assert (model.calibrations["model"].fits["joints"]["servo"][SPEED] == np.inf).all()
    assert (
        sum(each.halt_step is not None for each in halts(model, *limited_servos.play("limited", range(100, 120)))) <= 2
    )
