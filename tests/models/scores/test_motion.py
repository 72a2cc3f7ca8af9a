"""Absence, slow change and appearance, on a drawn scene: a steered green spot above a belt that brings red parts."""

import numpy as np
import pytest

from offmap.cli import offmap
from offmap_models.loading.open_model import open_model
from offmap_models.logs.formats import find_episodes
from offmap_models.monitoring.replay import replay
from offmap_models.scores.motion import frames

ROWS, ONSET, BELT = 240, 60, 26
Y, X = np.mgrid[:32, :32]


def played(folder, seeds, change=None):
    folder.mkdir()
    for seed in seeds:
        rng, place, part = np.random.default_rng(seed), np.array([9.0, 16.0]), seed % 32
        images, actions = np.zeros((ROWS, 32, 32, 3), np.uint8), np.zeros((ROWS, 2), np.float32)
        for row in range(1, ROWS):
            now = change if row >= ONSET else None
            if now not in ("pause", "stop all") or row >= ONSET + 150:
                actions[row] = (0.2 * ([9, 16] - place) + rng.normal(0, 0.4, 2)).clip(-1, 1)
                place += actions[row] * (0.8 if now == "weak" else 1) + rng.normal(0, 0.05, 2)
            part = (part + 3 * (now != "stop all" or row >= ONSET + 150)) % 32
            images[row, ..., 1] = 255 * np.exp(-((Y - place[0]) ** 2 + (X - place[1]) ** 2) / 12)
            images[row, BELT : BELT + 2, part : part + 2, 0] = 255 * (now != "no parts")
            images[row, 29:, 2:26, 2] = 40 * (change == "spill")
            images[row, ..., 1] *= (now, row) != ("blink", ONSET)
        np.savez(folder / f"{seed}.npz", image=images[1:], action=actions[1:])
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("belt")
    flags = ["--arch", "none", "--action-limits=-1:1", "--out", str(folder / "model")]
    offmap.main(["train", str(played(folder / "logs", range(24))), *flags], standalone_mode=False)
    return open_model(folder / "model")


def results(model, folder, change):
    return list(replay(model, find_episodes([played(folder / "logs", range(100, 106), change)])))


@pytest.mark.parametrize("change", [None, "pause", "stop all"])
def test_nominal_play_and_a_commanded_pause_are_not_halted(model, tmp_path, change):
    assert [each.reason for each in results(model, tmp_path, change)] == [None] * 6


def test_parts_that_stop_arriving_are_overdue_on_the_belt(model, tmp_path):
    for each in results(model, tmp_path, "no parts"):
        limit = each.detector.calibrated.nominal_highs(ROWS - 2)["image.absent"]
        assert each.scores["image.absent"][:ONSET].max() < limit < each.scores["image.absent"][-1]
        assert each.halt_step >= ONSET - 1
        assert (each.finding.kind, each.finding.pixel[1]) == ("absent", pytest.approx(BELT, abs=2))


def test_a_slightly_weak_response_is_found_by_its_sign(model, tmp_path):
    for each in results(model, tmp_path, "weak"):
        assert ONSET <= each.halt_step < ONSET + 100
        assert each.finding.kind == "odd_motion"


def test_a_faint_colour_that_a_place_never_showed_halts_though_it_never_moves(model, tmp_path):
    for each in results(model, tmp_path, "spill"):
        assert (each.halt_step, each.finding.kind) == (0, "unfamiliar_object")
        x, y = each.finding.pixel
        assert 2 <= x < 26 and y >= 29


def test_a_spot_that_vanishes_for_one_step_halts_though_its_colours_are_all_known(model, tmp_path):
    for each in results(model, tmp_path, "blink"):
        assert (each.halt_step, each.finding.kind) == (ONSET - 1, "sudden_change")
        assert each.finding.pixel == (pytest.approx(16, abs=4), pytest.approx(9, abs=4))


@pytest.mark.parametrize("shape", [(64, 64, 3), (84, 84, 1), (210, 160, 3), (17, 40, 4)])
def test_a_small_frame_survives_a_float32_state(shape):
    smalls = frames.small(np.random.default_rng(0).integers(0, 256, (3, *shape), np.uint8) | np.uint8(128))
    assert (frames.unpacked(frames.packed(smalls).astype(np.float32)) == smalls).all()
