"""`make test-ros`: the node on real rclpy, against a real service.

ROS_PYTHON names a Python that has rclpy and offmap's client. ROS finds its peers by itself, so these tests run only
in a network namespace that has nothing but loopback.
"""

import json
import os
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from offmap.cli import offmap
from tests.bags import MAPPING, drive, write_bag
from tests.servers import Service

pytestmark = pytest.mark.skipif("ROS_PYTHON" not in os.environ, reason="run by make test-ros")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    (mapping := folder / "robot.yaml").write_text(MAPPING)
    bags = [write_bag(folder / f"run{seed}", drive(seed, 120)) for seed in range(20)]
    arguments = ["train", *bags, "--mapping", mapping, "--hours-between-false-halts", 100, "--out", folder / "base"]
    offmap.main([str(argument) for argument in arguments], standalone_mode=False)
    return SimpleNamespace(model=folder / "base", mapping=mapping)


@pytest.fixture
def robot(base, tmp_path):
    def play(mode, bag, mapping):
        assert [name for _, name in socket.if_nameindex()] == ["lo"]
        settings = {"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST", "ROS_HOME": str(tmp_path / "ros")}
        with Service(base.model, folder=tmp_path) as service:
            command = [os.environ["ROS_PYTHON"], "-m", "tests.robots.ros_robot", mode, bag, mapping, service.url]
            folder = Path(__file__).parents[2]
            output = subprocess.check_output(command, env=os.environ | settings, cwd=folder, timeout=150)
        outcome = json.loads(output.splitlines()[-1])
        assert outcome["report"] == [2, outcome["halt"]["reason"]]
        assert outcome["locked"] and outcome["heartbeat"] and not outcome["restarted_uncleared"]
        return outcome

    return play


def test_a_bag_played_into_the_node_halts_where_its_replay_does(base, robot, cli, tmp_path):
    bag, mapping = write_bag(tmp_path / "jam", drive(20, 90, jam_at=50)), base.mapping
    replayed = json.loads(cli("replay", base.model, bag, "--mapping", mapping, "--json").out.splitlines()[0])
    outcome = robot("lockstep", bag, mapping)
    assert 50 <= outcome["halt"]["step"] == replayed["halt_step"] and outcome["halt"]["cause"] == "novelty"
    assert outcome["was_unlocked"] and outcome["stopped"]


def test_the_command_halts_on_silence_calls_the_stop_service_and_restarts(robot, tmp_path):
    (mapping := tmp_path / "robot.yaml").write_text(MAPPING + "stop: {service: /motors, message: {data: false}}")
    outcome = robot("command", write_bag(tmp_path / "run", drive(0, 2)), mapping)
    assert outcome["halt"]["reason"].startswith(("/joint_states has been silent", "/imu has been silent"))
    assert (outcome["stop_calls"][:2], outcome["status"]) == ([False, False], 0)
