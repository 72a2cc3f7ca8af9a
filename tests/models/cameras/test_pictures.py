import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from offmap_models.scores.cameras import pictures

SIDES = st.integers(1, 20)


@given(SIDES, SIDES, st.integers(1, 4), st.integers(1, 9))
def test_block_means_of_bytes_are_those_of_floats(height, width, channels, side):
    frames = np.random.default_rng(0).integers(0, 256, (2, height, width, channels), np.uint8)
    assert pictures.block_means(frames, side) == pytest.approx(pictures.block_means(frames.astype(float), side))


@given(SIDES, SIDES, st.sampled_from([(), (3,)]), st.integers(1, 5))
def test_a_spread_stays_within_its_picture(height, width, channels, radius):
    values, size = np.random.default_rng(0).normal(size=(3, height, width, *channels)), 2 * radius + 1
    for combine, expected in (
        (np.maximum, ndimage.maximum_filter(values, size, mode="nearest", axes=(1, 2))),
        (np.minimum, ndimage.minimum_filter(values, size, mode="nearest", axes=(1, 2))),
        (np.add, size**2 * ndimage.uniform_filter(values, size, mode="constant", axes=(1, 2))),
    ):
        np.testing.assert_allclose(pictures.spread(values, radius, combine), expected, atol=1e-9)
