"""The colours of nominal images. They play no part in halting: they tell a cause from its consequences.

A new object also changes what is visible around it, and that can be a larger error than the object itself.
"""

from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from offmap.spaces import Array, Spaces, Steps

Palettes: TypeAlias = dict[str, Array]
"""For each RGB key, the cells of an 8x8x8 colour cube that its nominal pixels fall in."""

_LEVELS = 8
_MOST_IMAGES = 20_000


def learn_palettes(spaces: Spaces, pieces: Iterable[Steps], rows: int) -> Palettes:
    """From a sample of nominal steps, of which there are `rows`."""
    cameras = [name for name, key in spaces.observations.items() if key.kind == "image" and key.shape[-1] == 3]
    seen = {name: np.zeros(_LEVELS**3, bool) for name in cameras}
    rng = np.random.default_rng(0)
    for steps in pieces if cameras else ():
        sampled = rng.random(len(steps)) * rows < _MOST_IMAGES
        for name in cameras:
            seen[name][_cells(steps["observation"][name][sampled])] = True
    return {name: np.flatnonzero(cells) for name, cells in seen.items()}


def new_colours(palettes: Palettes, key: str, images: Array) -> Array:
    """For each pixel, whether no nominal one was like it."""
    if key not in palettes:
        return np.zeros(images.shape[:-1], bool)
    return np.isin(_cells(images), palettes[key], invert=True)


def _cells(images: Array) -> Array:
    red, green, blue = np.moveaxis(images // (256 // _LEVELS), -1, 0).astype(np.uint16)
    cells: Array = (red * _LEVELS + green) * _LEVELS + blue
    return cells
