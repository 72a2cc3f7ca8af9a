"""The robot's side of test_lerobot.py, run by a Python that has `lerobot`: a real SO-101 class on a simulated bus.

python -m tests.robots.lerobot_robot record FOLDER
python -m tests.robots.lerobot_robot run FOLDER URL
"""

import json
import sys
from pathlib import Path
from unittest.mock import MagicMock

import httpx
import numpy as np
from lerobot.datasets import LeRobotDataset
from lerobot.processor import make_default_processors
from lerobot.robots.so_follower import SO101Follower, SO101FollowerConfig
from lerobot.scripts.lerobot_record import record_loop
from lerobot.teleoperators import Teleoperator
from lerobot.utils.feature_utils import build_dataset_frame, hw_to_dataset_features

import offmap

FPS = 30


class Bus:
    """Each reading moves the servos one step towards their goals. The one named by `jammed` stays where it is."""

    def __init__(self, motors, seed):
        self.motors, self.rng, self.jammed = motors, np.random.default_rng(seed), None
        self.positions, self.goals, self.is_connected = dict.fromkeys(motors, 0.0), dict.fromkeys(motors, 0.0), False

    def __getattr__(self, name):
        return MagicMock()

    def connect(self):
        self.is_connected = True

    def disconnect(self, disable_torque):
        self.is_connected = False

    def sync_read(self, register, **options):
        for motor in {*self.motors} - {self.jammed}:
            self.positions[motor] += 0.4 * (self.goals[motor] - self.positions[motor])
        return {motor: position + self.rng.normal(0, 0.05) for motor, position in self.positions.items()}

    def sync_write(self, register, goals):
        self.goals = self.goals | goals


def follower(folder, seed):
    robot = SO101Follower(SO101FollowerConfig(port="none", id="so101", calibration_dir=folder / "calibration"))
    robot.bus = bus = Bus(robot.bus.motors, seed)

    def picture():
        return np.full((64, 96, 3), (np.clip(128 + 4 * bus.positions["gripper"], 0, 255), 200, 60), np.uint8)

    robot.cameras = {"top": MagicMock(height=64, width=96, use_depth=False, is_connected=True, read_latest=picture)}
    return robot


def commands(robot, seed):
    rng, goals = np.random.default_rng(1000 + seed), np.zeros(6)
    while True:
        goals = 0.95 * goals + rng.normal(0, 4, 6)
        yield dict(zip(robot.action_features, goals.tolist(), strict=True))


def record(folder):
    """Two episodes with the camera, as video and as pictures, and twenty without it."""
    for name, episodes, rows in (("video", 2, 20), ("pictures", 2, 20), ("joints", 20, 100)):
        robot = follower(folder, 0)
        observed = {key: kind for key, kind in robot.observation_features.items() if kind is float or name != "joints"}
        features = hw_to_dataset_features(observed, "observation", use_video=name == "video")
        features |= hw_to_dataset_features(robot.action_features, "action")
        dataset = LeRobotDataset.create(f"test/{name}", FPS, features, folder / name, use_videos=name == "video")
        for seed in range(episodes):
            with follower(folder, seed) as robot:
                for _, action in zip(range(rows), commands(robot, seed), strict=False):
                    frame = build_dataset_frame(features, robot.get_observation(), "observation")
                    frame |= build_dataset_frame(features, robot.send_action(action), "action")
                    dataset.add_frame(frame | {"task": "wave"})
            dataset.save_episode()
        dataset.finalize()


def run(folder, url):
    """LeRobot's own loop drives the wrapper, and the elbow jams at step 40."""
    arm = follower(folder, 99)
    policy, steps = commands(arm, 99), []

    def get_action():
        steps.append(next(policy))
        arm.bus.jammed = "elbow_flex" if len(steps) >= 40 else None
        return steps[-1]

    def attempt(call, *arguments):
        try:
            call(*arguments)
        except offmap.Halted as halt:
            return halt.verdict
        return None

    leader = MagicMock(spec=Teleoperator, get_action=get_action)
    with offmap.MonitoredRobot(arm, url, timeout=60, connect_timeout=60, max_gap=None, clock=None) as robot:
        verdict = attempt(record_loop, robot, {"exit_early": False}, FPS, *make_default_processors(), None, leader, 60)
        held = max(abs(arm.bus.goals[motor] - position) for motor, position in arm.bus.positions.items())
        refused = [attempt(robot.send_action, steps[-1]), attempt(robot.restart)]
        httpx.post(f"{url}/v1/halts/{verdict.halt_id}/clear", json={"by": "operator", "reason": "freed"})
        assert robot.wait_until_cleared(60)
        refused += [
            attempt(robot.send_action, steps[-1]),
            attempt(robot.restart),
            attempt(robot.send_action, steps[-1]),
        ]
    return {"step": verdict.step, "joint": verdict.finding.feature, "held": held, "refused": [*map(bool, refused)]}


if __name__ == "__main__":
    print(json.dumps({"record": record, "run": run}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])))
