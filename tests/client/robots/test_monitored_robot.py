import threading
from functools import partial
from itertools import count, islice

import pytest

from offmap import Halted, InputError, MonitoredRobot
from offmap_models import LocalMonitor
from tests.arms import MOTORS, Arm, commands


@pytest.fixture
def monitored(arm_model, tmp_path):
    def wrap(robot, **options):
        options = {"clock": None, "store": tmp_path / "halts.json", "timeout": 60} | options
        return MonitoredRobot(robot, monitor=partial(LocalMonitor, arm_model), **options)

    return wrap


def run(robot, policy, steps):
    for action in islice(policy, steps):
        robot.get_observation()
        robot.send_action(action)


def test_a_jam_holds_the_pose_until_it_is_cleared_and_restarted(monitored):
    arm, policy, flushed = Arm(50), commands(50), []
    with monitored(arm, on_halt=flushed.append) as robot:
        run(robot, policy, 60)
        arm.jammed = "elbow.pos"
        with pytest.raises(Halted, match=r"elbow\.pos") as halt:
            run(robot, policy, 60)
        held, sent = arm.sent[-1], len(arm.sent)
        assert held == pytest.approx(arm.values | {"theta.vel": 0}, abs=0.3) and len(flushed) == 1
        for attempt in (robot.restart, lambda: robot.send_action(next(policy))):
            with pytest.raises(Halted):
                attempt()
        robot.monitor.clear(halt.value.verdict.halt_id, by="operator", reason="freed")
        assert robot.wait_until_cleared(0) and "top" in robot.get_observation()
        with pytest.raises(Halted):
            robot.send_action(next(policy))
        assert len(arm.sent) == sent
        arm.jammed = None
        robot.restart()
        run(robot, policy, 20)
        assert (len(arm.sent), robot.verdict.step) == (sent + 20, 19)
    assert not arm.is_connected


def test_queued_actions_are_scored_though_nobody_asks_for_observations(monitored):
    arm, policy = Arm(51), commands(51)
    with monitored(arm) as robot:
        for action in islice(policy, 40):
            robot.send_action(action)
        assert robot.verdict.step == 39
        arm.jammed = "shoulder.pos"
        with pytest.raises(Halted, match=r"shoulder\.pos"):
            for action in islice(policy, 60):
                robot.send_action(action)


def test_a_nan_never_reaches_the_motors_and_the_halt_outlives_the_process(monitored):
    arm = Arm()
    with monitored(arm) as robot, pytest.raises(Halted, match="NaN"):
        robot.send_action(dict.fromkeys(MOTORS, float("nan")))
    assert arm.sent == [pytest.approx(dict.fromkeys(MOTORS, 0), abs=0.3)]
    again = monitored(arm)
    with pytest.raises(Halted):
        again.connect()
    assert not arm.is_connected
    again.disconnect()


def test_a_hung_loop_is_stopped_even_if_a_camera_has_died(monitored):
    arm, stopped = Arm(), threading.Event()
    with monitored(arm, max_gap=0.5, on_halt=lambda verdict: stopped.set()) as robot:
        robot.send_action(dict.fromkeys(MOTORS, 1.0))
        arm.get_observation = lambda: 1 / 0
        assert stopped.wait(30)
        assert arm.sent[-1] == pytest.approx(dict.fromkeys(MOTORS, 0), abs=0.3)


def test_a_stall_is_no_fault_in_a_joint(monitored):
    arm, policy, ticks = Arm(52), commands(52), count()
    with monitored(arm, clock=lambda: next(ticks) / 30) as robot:
        run(robot, policy, 40)
        for _ in range(6):
            arm.get_observation(), next(ticks)
        run(robot, policy, 40)


def test_a_robot_that_does_not_fit_is_refused_before_it_moves(monitored):
    arm = Arm()
    with monitored(arm) as robot, pytest.raises(InputError, match=r'needs "shoulder\.pos".* has wrist\.pos'):
        arm.get_observation = lambda: {"wrist.pos": 0.0}
        robot.send_action(dict.fromkeys(MOTORS, 1.0))
    assert not arm.sent
    arm.action_features = {"wrist.torque": float}
    with pytest.raises(InputError, match=r"wrist\.torque.*hold="):
        monitored(arm)
