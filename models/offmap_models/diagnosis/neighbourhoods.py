"""The small neighbourhoods that nominal images are made of. They play no part in halting.

They find a thing that is missing, or in the wrong place. A model redraws such a picture wrongly all over, but the
nearest nominal neighbourhoods differ from it only there. Only rendered worlds repeat theirs often enough.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from offmap.spaces import Array

# A neighbourhood is 4x4 cells, and a cell is the rounded mean colour of 4x4 pixels.
_CELLS, _PIXELS, _LEVELS = 4, 4, 16
# These bound the search, which delays a halt, to a few milliseconds.
_MOST_NEIGHBOURHOODS = 5000
_LONGEST_SIDE = 96
_LEAST_REPEATS = 100


class Neighbourhoods:
    """Collects the distinct neighbourhoods of RGB images, and gives up once there are too many."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._fits = _CELLS * _PIXELS <= min(shape[:2]) <= max(shape[:2]) <= _LONGEST_SIDE
        self._known: set[bytes] = set()
        self._seen = 0

    def add(self, images: Array) -> None:
        for image in images:
            if not self._fits or len(self._known) > _MOST_NEIGHBOURHOODS:
                return
            found = _neighbourhoods(image).reshape(-1, _CELLS**2).copy()
            self._known.update(found.view(f"V{found[0].nbytes}").ravel().tolist())
            self._seen += len(found)

    @property
    def repeat(self) -> bool:
        """Whether a nominal image to come is likely to be made of these too."""
        return 0 < len(self._known) <= min(_MOST_NEIGHBOURHOODS, self._seen / _LEAST_REPEATS)

    def distinct(self) -> Array:
        """[n, 16] colour codes."""
        return np.frombuffer(b"".join(sorted(self._known)), np.uint16).reshape(-1, _CELLS**2)


def strangeness(nominal: Array, image: Array) -> Array:
    """For each pixel, how many of the neighbourhoods around it would be nominal if its cell were different."""
    seen = _neighbourhoods(image)
    votes = np.zeros((image.shape[0] // _PIXELS, image.shape[1] // _PIXELS), np.float32)
    by_cell = np.ascontiguousarray(nominal.T)
    for top, left in np.ndindex(seen.shape[:2]):
        differs = by_cell != seen[top, left].reshape(-1, 1)
        distances = differs.sum(0, dtype=np.uint8)
        if least := distances.min():
            # Each neighbourhood has one vote, shared among the cells in which its nearest nominal ones differ.
            vote = differs[:, distances == least].mean(1) / least
            votes[top : top + _CELLS, left : left + _CELLS] += vote.reshape(_CELLS, _CELLS)
    pixels = votes.repeat(_PIXELS, 0).repeat(_PIXELS, 1)
    return np.pad(pixels, [(0, image.shape[axis] - pixels.shape[axis]) for axis in (0, 1)], "edge")


def _neighbourhoods(image: Array) -> Array:
    """[down, across, 4, 4] colour codes."""
    down, across = image.shape[0] // _PIXELS, image.shape[1] // _PIXELS
    cells = image[: down * _PIXELS, : across * _PIXELS].reshape(down, _PIXELS, across, _PIXELS, 3)
    levels = cells.sum((1, 3), dtype=np.uint16) // (_PIXELS**2 * 256 // _LEVELS)
    codes = levels @ _LEVELS ** np.arange(3, dtype=np.uint16)
    return sliding_window_view(codes.astype(np.uint16), (_CELLS, _CELLS))
