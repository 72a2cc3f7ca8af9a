"""`offmap adapt` refuses a child that catches less than its parent."""

import json

import gymnasium as gym
import numpy as np
import pytest

from offmap_models.adaptation import gate
from offmap_models.drills import candidates
from offmap_models.loading.open_model import open_model
from tests import cameras
from tests.models.balancer import Balancer, record


def caught(count, trials=100):
    return [index < count for index in range(trials)]


@pytest.mark.parametrize(
    ("before", "after", "new", "lost"),
    [
        (caught(100), caught(95), [], False),
        (caught(100), caught(94), [], True),
        (caught(50), caught(100), caught(100), False),
        # One trial of ten is ten points, but may be chance.
        (caught(10, 10), caught(9, 10), [], False),
        # As many are gained as are lost.
        (caught(50), caught(50)[::-1], [], False),
        (caught(100), caught(100), caught(85), False),
        (caught(100), caught(100), caught(70), True),
    ],
)
def test_a_loss_is_a_drop_beyond_the_margin_and_beyond_chance(before, after, new, lost):
    assert gate.compare_fault(before, after, new).lost is lost


def test_a_model_with_no_network_is_refitted_and_a_blind_child_is_refused(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(gate, "_TRIALS", 20)
    monkeypatch.setattr(candidates, "_TRIALS", 1)
    rng, old, parent = np.random.default_rng(0), record(tmp_path / "old", 20), tmp_path / "parent"
    assert cli("train", old, "--out", parent, "--hz", 20, "--false-halt-rate", 0.05).status == 0
    noisy = gym.wrappers.TransformObservation(Balancer(), lambda x: x + rng.normal(0, 0.1, 4).astype(x.dtype), None)
    adapt = ["adapt", parent, record(tmp_path / "noisy", 20, 1, noisy), "--keep", old, "--out", tmp_path / "child"]
    refused = cli(*adapt)
    assert (refused.status, "would catch fewer staged faults" in refused.err) == (2, True), refused.err
    assert {path.name for path in tmp_path.iterdir()} == {"old", "parent", "noisy"}

    assert cli(*adapt, "--accept-loss").out.count("LOST") >= 1
    child, report = open_model(tmp_path / "child"), json.loads((tmp_path / "child" / "adaptation.json").read_text())
    assert (child.family, child.spaces.rate, child.description.origin["parent"]) == ("none", 20, "parent")
    assert child.calibrations["model"].thresholds.budget.false_halt_rate == 0.05
    assert report["models"]["before"]["new"]["false_halts"] == 20
    assert report["models"]["after"]["new"]["false_halts"] <= 3

    # As a shell expands `--keep old/*`.
    result = cli("adapt", parent, tmp_path / "noisy", "--keep", *sorted(old.iterdir()), "--out", tmp_path / "other")
    assert (result.status, "needs a --keep of its own" in result.err) == (2, True)


def test_a_camera_model_learns_a_new_object_in_the_scene(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(gate, "_TRIALS_WITH_CAMERAS", 1)
    monkeypatch.setattr(candidates, "_TRIALS_WITH_IMAGES", 1)
    cameras.save_encoder(tmp_path / "encoder")
    for seed in range(16):
        frames, joints, actions = cameras.play(seed, rows=30)
        folder = tmp_path / ("new" if seed % 2 else "old")
        if seed % 2:
            frames[:, 4:22, 4:22] = (20, 60, 240)
        folder.mkdir(exist_ok=True)
        np.savez(folder / f"{seed}.npz", top=frames, joints=joints, action=np.r_[0 * actions[:1], actions[:-1]])
    flags = ["--encoder", tmp_path / "encoder", "--hz", cameras.RATE, "--false-halt-rate", 0.125]
    assert cli("train", tmp_path / "old", "--out", tmp_path / "parent", *flags).status == 0
    folders = [tmp_path / "parent", tmp_path / "new", "--keep", tmp_path / "old", "--out", tmp_path / "child"]
    result = cli("adapt", *folders, "--json")
    assert result.status == 0, result.err
    report = json.loads(result.out)
    before, after = (report["models"][name]["new"]["false_halts"] for name in ("before", "after"))
    assert before >= 6 > 2 >= after
    assert report["drill"]["camera_dark"]["after"] == 1
