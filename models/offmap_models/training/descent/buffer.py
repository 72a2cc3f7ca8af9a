"""Training steps, converted once and kept on disk, so that logs may be larger than memory."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, Self

import numpy as np

from offmap.spaces import Array, Spaces
from offmap_models.common.progress import tracked
from offmap_models.logs.episode import Episode


class Sampler(Protocol):
    def sample(self, rng: np.random.Generator, batch: int, length: int) -> Array:
        """[batch, length] rows of a `Buffer`."""


class Buffer:
    """Rows of (`step`, `first`, `reward`, `terminal`), with the episodes end to end."""

    def __init__(self, episodes: Sequence[Episode], spaces: Spaces, folder: Path | None = None) -> None:
        self.spaces = spaces
        self.dtype = np.dtype([("step", spaces.dtype()), ("first", "?"), ("reward", "<f4"), ("terminal", "<f4")])
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (closed by __exit__)
        self.rows = 0
        try:
            for episode in tracked(episodes, "reading"):
                self._append(episode)
        except BaseException:
            self._file.close()
            raise

    def _append(self, episode: Episode) -> None:
        reward, terminal = _scalars(episode, "reward"), _scalars(episode, "is_terminal")
        start = 0
        for steps in episode.valid_steps(self.spaces):
            rows, stop = np.zeros(len(steps), self.dtype), start + len(steps)
            rows["step"], rows["reward"], rows["terminal"] = steps, reward[start:stop], terminal[start:stop]
            rows["first"][0] = start == 0
            self._file.write(rows.tobytes())
            start = stop
        self.rows += start

    def sample(self, rng: np.random.Generator, batch: int, length: int) -> Array:
        """[batch, length] rows. A sequence may span episodes, and its own first row counts as a row 0."""
        raw = np.empty((batch, length, self.dtype.itemsize), np.uint8)
        for sequence, start in zip(raw, rng.integers(self.rows, size=batch), strict=True):
            self._file.seek(start * self.dtype.itemsize)
            unfilled = sequence.reshape(-1).data
            while unfilled := unfilled[self._file.readinto(unfilled) :]:
                self._file.seek(0)
        rows = raw.view(self.dtype)[..., 0]
        rows["first"][:, 0] = True
        return rows

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()


def _scalars(episode: Episode, name: str) -> Array:
    if name not in episode.columns:
        return np.zeros(episode.rows)
    pieces = [rows[name].reshape(len(rows[name]), -1).sum(1) for rows in episode.read([name])]
    # Logs often hold NaN as the reward of row 0.
    return np.asarray(np.nan_to_num(np.concatenate(pieces).astype(np.float32)))
