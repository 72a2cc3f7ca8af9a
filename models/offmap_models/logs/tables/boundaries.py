"""Telling a table's episodes apart, a row at a time. The rows of several environments may alternate."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from offmap.errors import InputError
from offmap.spaces import Array
from offmap_models.logs.tables.columns import Markers
from offmap_models.logs.tables.files import Batch, is_blank
from offmap_models.logs.tables.numbers import Numbers

_REMEDY = "sort the rows by episode and step, or name what tells episodes apart with --episode-columns"


@dataclass(slots=True)
class _Open:
    """The latest episode under one id, and its clock in its latest and its second row."""

    episode: int
    clock: float
    second: float | None = None
    ended: bool = False


class Boundaries:
    """`ids` has an entry for each episode so far: its values in the id columns."""

    def __init__(self, markers: Markers, numbers: Numbers, sample: Batch) -> None:
        if markers.clock and not numbers.is_number(sample.cells[markers.clock][0]):
            markers = replace(markers, clock=None)
        self._markers, self._numbers = markers, numbers
        self._open: dict[tuple[str, ...], _Open] = {}
        self._latest: tuple[str, ...] | None = None
        self.ids: list[tuple[str, ...]] = []

    def assign(self, batch: Batch) -> Array:
        """The episode of each row, counted from 0."""
        markers, count = self._markers, len(batch.rows)
        clock = self._numbers.column(batch, markers.clock).tolist() if markers.clock else [math.nan] * count
        first, last = self._any(batch, markers.first), self._any(batch, markers.last)
        episodes = np.empty(count, int)
        for i, row in enumerate(batch.rows):
            key = tuple(_id(batch.cells[name][i], name, row) for name in markers.ids)
            current = self._open.get(key)
            if current is None or first[i] or current.ended or self._restarts(current, key, clock[i], row):
                current = self._open[key] = _Open(len(self.ids), clock[i])
                self.ids.append(key)
            elif current.second is None:
                current.second = clock[i]
            current.clock, current.ended, self._latest = clock[i], last[i], key
            episodes[i] = current.episode
        return episodes

    def _any(self, batch: Batch, names: list[str]) -> list[bool]:
        marked = np.zeros(len(batch.rows), bool)
        for name in names:
            marked |= self._numbers.column(batch, name) > 0
        return list(marked.tolist())

    def _restarts(self, current: _Open, key: tuple[str, ...], clock: float, row: int) -> bool:
        markers = self._markers
        if key != self._latest and not (markers.clock or markers.first or markers.last):
            raise InputError(f"in data row {row}, episode {'/'.join(key)} comes back after another: {_REMEDY}")
        if not (clock < current.clock or (clock == current.clock and markers.clock_counts_steps)):
            return False
        if current.second is None or clock >= current.second:
            went = f"from {current.clock:.12g} to {clock:.12g}"
            raise InputError(f'in data row {row}, "{markers.clock}" goes {went} within an episode: {_REMEDY}')
        return True


def _id(cell: Any, name: str, row: int) -> str:
    if is_blank(cell):
        raise InputError(f'in data row {row}, "{name}" is empty, so its episode is unknown')
    return str(cell).strip()
