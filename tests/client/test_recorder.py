import json
import signal
import subprocess
import sys
import threading

import gymnasium as gym
import numpy as np
import pytest

import offmap
from offmap.envs import episode_writer
from offmap.protocol.episode_file import CLOCK
from tests.agents import in_forked_child
from tests.servers import wait_for


def column(folder, name="state"):
    values = []
    for path in sorted(folder.glob("*.npz")):
        with np.load(path) as chunk:
            values += chunk[name].ravel().tolist()
    return values


def metadata(folder):
    return json.loads(column(folder, "metadata")[0])


def test_names_periods_rate_and_the_sensors_time_are_stored(tmp_path):
    names = {"arm": {"joints": ["elbow", "wrist"]}, "action": np.array(["torque"])}
    with offmap.Recorder(tmp_path, names=names, periods={"wrist": 360, "yaw": 6.28}, rate=30) as recorder:
        recorder.reset({"arm": {"joints": [0, 1]}, "yaw": 0, "speed": 0}, time=1.7e9)
        with pytest.raises(offmap.InputError, match='"time" must be in every step'):
            recorder.step([1], {"arm": {"joints": [0, 1]}, "yaw": 0, "speed": 0})
        recorder.step([1], {"arm": {"joints": [0, 1]}, "yaw": 0, "speed": 0}, time=1.7e9 + 0.033)
    stored = metadata(tmp_path)
    assert stored["names"] == {"arm.joints": ["elbow", "wrist"], "action": ["torque"]}
    assert (stored["periods"], stored["rate"]) == ({"arm.joints": [0, 360], "yaw": [6.28]}, 30)
    assert column(tmp_path, CLOCK) == [1.7e9, 1.7e9 + 0.033]


def test_the_wrapper_passes_them_on(tmp_path):
    names, clock = ["cos", "sin", "speed"], iter([0.5, 0.55])
    with offmap.Recorded(gym.make("Pendulum-v1"), tmp_path, names=names, time=lambda *_: next(clock)) as env:
        env.reset()
        env.step(np.zeros(1))
    assert metadata(tmp_path)["names"] == {"state": names} and column(tmp_path, CLOCK) == [0.5, 0.55]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"names": ["a"]}, '"state" has 2 values, but 1 names'),
        ({"names": {"action": ["a", "b"]}}, '"action" has 1 values, but 2 names'),
        ({"names": "ab"}, "must be a list"),
        ({"names": ["a", "a"]}, 'two features have the name "a"'),
        ({"names": ["a", "b\n"]}, "printable"),
        ({"names": {"joints": ["a", "b"]}}, "the observation has state"),
        ({"names": ["a", "b"], "periods": {"c": 360}}, 'a period is given for "c"'),
        ({"periods": [360, 0]}, "periods must give"),
        ({"rate": 0}, "rate must be a positive number"),
    ],
)
def test_names_that_do_not_fit_are_refused(tmp_path, options, said):
    with pytest.raises(offmap.InputError, match=said), offmap.Recorder(tmp_path, **options) as recorder:
        recorder.reset([0, 1])
        recorder.step(0, [0, 1])


@pytest.mark.parametrize(("width", "files"), [(1, 1), (200_000, 3)])
def test_rows_reach_the_disk_while_the_loop_hangs(tmp_path, monkeypatch, width, files):
    monkeypatch.setattr(episode_writer, "FLUSH_SECONDS", 0.01)
    with offmap.Recorder(tmp_path) as recorder:
        recorder.reset(np.zeros(width))
        for row in (1, 2, 3):
            recorder.step(row, np.zeros(width))
            wait_for(lambda rows=row + 1: column(tmp_path, "action") == list(range(rows)))
    assert len(list(tmp_path.iterdir())) == files


@pytest.mark.parametrize(
    ("handler", "status"), [("signal.SIG_DFL", -signal.SIGTERM), ("lambda *_: sys.exit(3)", 3)], ids=["none", "own"]
)
def test_sigterm_loses_no_row(tmp_path, handler, status):
    script = f"""
import signal, sys, offmap
signal.signal(signal.SIGTERM, {handler})
recorder = offmap.Recorder(sys.argv[1])
recorder.reset([0])
for row in range(1, 1900):
    recorder.step(0, [row])
signal.raise_signal(signal.SIGTERM)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path], check=False).returncode == status
    assert column(tmp_path) == list(range(1900))


def test_a_failed_write_is_reported_and_tried_again(tmp_path):
    threads = threading.active_count()
    recorder = offmap.Recorder(tmp_path / "logs")
    (tmp_path / "logs").rmdir()
    recorder.reset([0])
    recorder.step(0, [1])
    with pytest.raises(FileNotFoundError):
        recorder.close()
    (tmp_path / "logs").mkdir()
    recorder.close()
    assert column(tmp_path / "logs") == [0, 1] and threading.active_count() <= threads


def test_a_forked_child_is_refused_and_leaves_the_parents_episode_alone(tmp_path):
    def child():
        for use in (lambda: used.step(0, [9]), lambda: used.reset([9])):
            with pytest.raises(offmap.OffmapError, match="after a fork"):
                use()
        used.close()
        with unused:
            unused.reset([5])
            unused.step(0, [6])

    with offmap.Recorder(tmp_path / "used") as used, offmap.Recorder(tmp_path / "unused") as unused:
        used.reset([0])
        used.step(0, [1])
        in_forked_child(child)
        used.step(0, [2])
    assert (column(tmp_path / "used"), column(tmp_path / "unused")) == ([0, 1, 2], [5, 6])
