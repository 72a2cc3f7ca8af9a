"""Where in an image a halt points, and what it says of light."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.explanations import changed_doorkeys, first_findings, is_right
from offmap.spaces import Actions, Key, Spaces
from offmap_models.detection.spec import ScoreSpec
from offmap_models.diagnosis.heat import heat, peak
from offmap_models.diagnosis.palette import learn_palettes, strange_places
from offmap_models.diagnosis.place import changed_light, heat_map
from offmap_models.loading.open_model import open_model
from offmap_models.monitoring.detector import Detector
from offmap_models.scores.image import patch_scales

GREY = (150, 150, 150)


def palettes_of(images):
    spaces = Spaces({"camera": Key("image", images.shape[1:])}, Actions("discrete", (0,), (1,)))
    steps = np.zeros(len(images), spaces.dtype())
    steps["observation"]["camera"] = images
    return learn_palettes(spaces, [steps[:20], steps[20:]], len(steps))


@pytest.fixture(scope="module")
def doorkey():
    return Detector(open_model("doorkey"))


@pytest.mark.parametrize("name", ["BrokenDoor", "HeavyKey", "LavaGap", "DoorGone", "Occlusion", "Light 60%", "Noise"])
def test_the_shipped_model_points_at_each_change(doorkey, name):
    env = changed_doorkeys()[name]
    hits = [is_right(name, env, *found) for found in first_findings(doorkey, env, 10)]
    assert sum(hits) >= 9


@given(x=st.integers(0, 34), y=st.integers(0, 18), channels=st.sampled_from([1, 3, 4]))
def test_the_peak_is_on_a_faint_object_and_not_on_a_bright_pixel(x, y, channels):
    seen = np.zeros((24, 40, channels), np.uint8)
    seen[y : y + 6, x : x + 6] = 60
    seen[(y + 14) % 24, (x + 22) % 40] = 255
    peak_x, peak_y = peak(heat(np.zeros(seen.shape, np.float32), seen))
    assert x <= peak_x < x + 6 and y <= peak_y < y + 6


def test_a_new_colour_outweighs_a_larger_error_in_a_nominal_one():
    nominal = np.zeros((50, 8, 8, 3), np.uint8)
    nominal[27, 0, 0] = GREY
    seen = np.zeros((8, 24, 3), np.uint8)
    seen[:, :8], seen[:, 16:] = GREY, (90, 60, 40)
    expected = np.zeros(seen.shape, np.float32)
    assert peak(heat_map(None, {}, None, "camera", expected, seen))[0] < 8
    assert peak(heat_map(None, palettes_of(nominal), None, "camera", expected, seen))[0] >= 16


def test_a_local_score_is_explained_where_errors_are_unusual_and_not_where_they_are_largest():
    errors = np.zeros((100, 2, 6))
    errors[:, :, :3] = 80
    scorer = SimpleNamespace(fits={"image": {"camera.post": patch_scales(errors.reshape(100, -1))}})
    expected = np.full((8, 24, 3), 100.0)
    seen = expected.astype(np.uint8)
    seen[:, :8], seen[:, 16:] = 180, 120
    specs = (ScoreSpec(name="a score", key="camera", side="post", statistic=each) for each in ("worst", "local"))
    worst, local = (peak(heat_map(scorer, {}, spec, "camera", expected, seen))[0] for spec in specs)
    assert worst < 8 and local >= 16


def test_neighbourhoods_are_kept_only_where_they_repeat():
    rng = np.random.default_rng(0)
    room = rng.integers(0, 256, (30, 34, 3), np.uint8)
    changed = room.copy()
    changed[12:16, 20:24] = 0
    assert not strange_places(palettes_of(np.tile(room, (120, 1, 1, 1))), "camera", room).any()
    assert peak(strange_places(palettes_of(np.tile(room, (120, 1, 1, 1))), "camera", changed)) == (20, 12)
    noisy = rng.integers(0, 256, (120, *room.shape), np.uint8)
    assert not strange_places(palettes_of(noisy), "camera", changed).any()


@given(gain=st.floats(0, 0.9) | st.floats(1.1, 2), seed=st.integers(0, 9))
def test_changed_light_is_told_from_noise_and_from_a_dark_object(gain, seed):
    rng = np.random.default_rng(seed)
    expected = rng.uniform(60, 200, (16, 16, 3))
    found = changed_light("camera", expected, (expected * gain).clip(0, 255).astype(np.uint8))
    assert found.kind == ("darker" if gain < 1 else "brighter")
    covered = expected.astype(np.uint8)
    covered[:10] = 0
    for seen in (covered, (expected + rng.normal(0, 20, expected.shape)).clip(0, 255).astype(np.uint8)):
        assert changed_light("camera", expected, seen) is None
