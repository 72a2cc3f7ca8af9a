"""Each source by itself, on a drawn robot."""

from dataclasses import replace

import numpy as np
import pytest

from offmap.spaces import Key
from offmap_models.drills.faults import cameras as camera_faults
from offmap_models.scores.cameras import health, lag
from offmap_models.scores.source import Run
from tests.cameras import CAMERA, RATE, SPACES, play

ONSET = 40


def packed(frames, joints, actions, spaces=SPACES, **others):
    return spaces.pack_rows({"joints": joints, "top": frames, **others}, actions, first=False)


def fitted(module, spaces=SPACES, repeat=1, **others):
    runs = [Run(packed(*play(seed, repeat=repeat), spaces, **others), {}) for seed in range(4)]
    return module.load(spaces, module.fit(spaces, runs))


def first_finding(source, steps, only=None):
    """The row at which a score first passes its floor, and why."""
    state = np.zeros((1, source.state_size), np.float32)
    floors = np.array([spec.floor if only in (None, spec.statistic) else np.inf for spec in source.specs])
    for row in range(len(steps)):
        step = state, steps[row : row + 1], np.array([row]), {}
        state, scores = source.step(*step)
        assert np.isfinite(scores).all()
        if (scores[0] > floors).any():
            return row, source.explain(int((scores[0] / floors).argmax()), *step)
    return None, None


def with_fault(change, seed=10):
    frames, joints, actions = play(seed)
    changed = change(frames[ONSET:], RATE, np.random.default_rng(seed))
    return (np.r_[frames[:ONSET], changed.frames], joints, actions), changed.region


@pytest.fixture(scope="module")
def healthy():
    return fitted(health)


@pytest.mark.parametrize(
    ("change", "kind", "within"),
    [
        (camera_faults.frozen, "camera_frozen", 16),
        (camera_faults.dark, "camera_dark", 1),
        (camera_faults.covered, "camera_covered", 1),
        (camera_faults.bumped, "camera_moved", 1),
        (camera_faults.intruder, "sudden_change", 1),
        (camera_faults.vanished, "sudden_change", 1),
    ],
)
def test_a_fault_is_named_and_placed(healthy, change, kind, within):
    episode, region = with_fault(change)
    row, finding = first_finding(healthy, packed(*episode))
    assert (finding.kind, finding.key) == (kind, "top")
    assert ONSET <= row <= ONSET + within
    assert region is None or region[finding.pixel[::-1]]


def test_a_camera_that_is_bad_from_the_start_is_caught_too(healthy):
    from scipy.ndimage import gaussian_filter

    frames, *rest = play(10)
    bad = {"camera_blurred": gaussian_filter(frames, 1.5, axes=(1, 2)), "camera_covered": np.full_like(frames, 120)}
    for kind, shown in (bad | {"camera_dark": 0 * frames}).items():
        row, finding = first_finding(healthy, packed(shown, *rest))
        assert (row, finding.kind) == (0, kind)


def test_another_days_light_is_nominal(healthy):
    for seed in range(10, 13):
        frames, *rest = play(seed)
        relit = camera_faults.another_light(frames, np.random.default_rng(seed))
        assert first_finding(healthy, packed(relit, *rest)) == (None, None)


def test_a_camera_slower_than_the_loop_may_repeat_frames_but_not_stop():
    source = fitted(health, repeat=6)
    frames, *rest = play(10, repeat=6)
    assert first_finding(source, packed(frames, *rest), "frozen") == (None, None)
    frames[ONSET:] = frames[ONSET]
    assert first_finding(source, packed(frames, *rest), "frozen")[1].kind == "camera_frozen"


def test_each_camera_has_its_own_finding():
    spaces = replace(SPACES, observations=SPACES.observations | {"side": CAMERA})
    source, (frames, *rest) = fitted(health, spaces, side=play(20)[0]), play(10)
    stopped = frames[np.minimum(np.arange(len(frames)), ONSET)]
    assert first_finding(source, packed(frames, *rest, spaces, side=stopped))[1].key == "side"
    assert first_finding(source, packed(stopped, *rest, spaces, side=frames))[1].key == "top"


def test_lag_is_measured_against_the_joints():
    source = fitted(lag)
    assert first_finding(source, packed(*play(10))) == (None, None)
    row, finding = first_finding(source, packed(*with_fault(camera_faults.lagging)[0]))
    assert ONSET < row < ONSET + 2 * RATE
    assert finding.kind == "camera_lagging"
    assert 0.1 < finding.observed <= 0.5


def test_a_simulators_pictures_get_no_camera_scores():
    spaces = replace(SPACES, observations=SPACES.observations | {"top": Key("image", CAMERA.shape)})
    runs = [Run(packed(*play(0, rows=10), spaces), {})]
    assert health.fit(spaces, runs) is lag.fit(spaces, runs) is None
