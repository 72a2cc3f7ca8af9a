"""`make test-lerobot`: datasets that LeRobot itself writes, and the wrapper in LeRobot's own loop.

LEROBOT_PYTHON names a Python that has `lerobot` and offmap's client.
"""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from offmap_models.logs.formats import find_episodes
from tests.datasets import whole
from tests.servers import Service

pytestmark = [
    pytest.mark.skipif("LEROBOT_PYTHON" not in os.environ, reason="run by make test-lerobot"),
    pytest.mark.timeout(900),
]


def lerobot(action, folder, *arguments):
    command = [os.environ["LEROBOT_PYTHON"], "-m", "tests.robots.lerobot_robot", action, folder, *arguments]
    settings = {"HF_HOME": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}
    output = subprocess.check_output(command, env=os.environ | settings, cwd=Path(__file__).parents[2])
    return json.loads(output.splitlines()[-1])


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    lerobot("record", folder := tmp_path_factory.mktemp("lerobot"))
    return folder


@pytest.mark.parametrize("name", ["video", "pictures"])
def test_each_frame_belongs_to_its_row(recorded, name):
    episodes = find_episodes([recorded / name])
    assert [(episode.rows, episode.rate) for episode in episodes] == [(20, 30)] * 2
    for episode in episodes:
        assert episode.feature_names["observation.state"][5] == episode.action_names[5] == "gripper.pos"
        states, frames = whole(episode, "observation.state", "observation.images.top")
        assert np.abs(frames[..., 0].mean((1, 2)) - np.clip(128 + 4 * states[:, 5], 0, 255)).max() < 6


def test_a_jam_in_lerobots_loop_is_halted_and_named(recorded, cli, tmp_path):
    assert (
        cli("train", recorded / "joints", "--hours-between-false-halts", 100, "--out", tmp_path / "so101").status == 0
    )
    with Service(tmp_path / "so101", folder=tmp_path) as service:
        outcome = lerobot("run", recorded, service.url)
    assert 40 <= outcome["step"] < 70 and outcome["joint"] == "elbow_flex.pos" and outcome["held"] < 0.3
    assert outcome["refused"] == [True, True, True, False, False]
