from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offmap.spaces import Actions, Key, Spaces
from offmap_models.diagnosis.palette import learn_palettes
from offmap_models.diagnosis.place import emphasis, heat, locate, peak
from offmap_models.loading.open_model import open_model
from offmap_models.logs.formats import find_episodes
from offmap_models.monitoring.detector import Detector
from offmap_models.monitoring.scene import Scene
from offmap_models.scores.patches import fit_patch_scales

GREY = (150, 150, 150)


@pytest.fixture(scope="module")
def detector(toy):
    return Detector(open_model(toy.model))


@pytest.fixture
def steps(toy, detector):
    return np.concatenate(list(find_episodes([min(toy.episodes.iterdir())])[0].steps(detector.model.spaces)))


def explained(detector, steps, row):
    """The top feature and the sentence's clause."""
    scene = Scene.play(detector, [steps[:4], steps[4:]], (0, detector.initial_state()), row, before=0)
    channel = "features.linear_worst"
    return scene.features(channel)[0], locate(
        detector.scorer, detector.model.spaces, scene.states, scene.steps, row, channel, {}
    )


@given(x=st.integers(0, 34), y=st.integers(0, 18), channels=st.sampled_from([1, 3, 4]))
def test_the_peak_is_on_a_faint_object_and_not_on_a_bright_pixel(x, y, channels):
    seen = np.zeros((24, 40, channels), np.uint8)
    seen[y : y + 6, x : x + 6] = 60
    seen[(y + 14) % 24, (x + 22) % 40] = 255
    peak_x, peak_y = peak(heat(np.zeros(seen.shape, np.float32), seen, np.ones((24, 40))))
    assert x <= peak_x < x + 6 and y <= peak_y < y + 6


def test_a_stuck_feature_outranks_a_larger_error(detector, steps):
    state = steps["observation"]["state"]
    state[9, 0] += 50
    top, clause = explained(detector, steps, 9)
    assert (top.name, top.stuck) == ("state[0]", False) and clause.startswith(f"state[0] is {state[9, 0]:.4g} where")
    state[9, 2] = state[8, 2]
    top, clause = explained(detector, steps, 9)
    assert (top.name, top.stuck) == ("state[2]", True) and clause.startswith("state[2] is stuck at")


def test_a_feature_that_nominally_repeats_is_not_called_stuck(detector, steps, monkeypatch):
    monkeypatch.setattr(detector.scorer, "repeat_rates", np.array([0, 0, 0.4]))
    state = steps["observation"]["state"]
    state[9, 0] += 50
    state[9, 2] = state[8, 2]
    assert explained(detector, steps, 9)[0].name == "state[0]"


def test_a_new_colour_outweighs_a_larger_error_in_a_nominal_one():
    spaces = Spaces({"camera": Key("image", (8, 8, 3))}, Actions("discrete", (0,), (1,)))
    nominal = np.zeros(50, spaces.dtype())
    nominal["observation"]["camera"][27, 0, 0] = GREY
    palettes = learn_palettes(spaces, [nominal[:20], nominal[20:]], 50)
    seen = np.zeros((8, 24, 3), np.uint8)
    seen[:, :8], seen[:, 16:] = GREY, (160, 60, 0)
    expected = np.zeros(seen.shape, np.float32)
    assert peak(heat(expected, seen, emphasis(None, {}, "kl", "camera", seen)))[0] < 8
    assert peak(heat(expected, seen, emphasis(None, palettes, "kl", "camera", seen)))[0] >= 16


def test_a_local_score_is_explained_where_errors_are_unusual_and_not_where_they_are_largest():
    errors = np.zeros((100, 2, 6))
    errors[:, :, :3] = 80
    scorer = SimpleNamespace(patch_scales={"camera.post": np.array(fit_patch_scales(errors.reshape(100, -1)))})
    seen = np.zeros((8, 24, 3), np.uint8)
    seen[:, :8], seen[:, 16:] = 80, 20
    peaks = [
        peak(heat(np.zeros(seen.shape), seen, emphasis(scorer, {}, channel, "camera", seen)))[0]
        for channel in ("camera.post_worst", "camera.post_local")
    ]
    assert peaks[0] < 8 and peaks[1] >= 16


def test_a_zero_at_the_reset_is_not_a_repeat_of_the_empty_state(detector, steps):
    steps["observation"]["state"][0] = 0
    assert not explained(detector, steps, 0)[0].stuck
