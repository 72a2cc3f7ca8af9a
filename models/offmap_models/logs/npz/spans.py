"""Episodes as stretches of rows in `.npz` files."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from offmap.errors import InputError
from offmap_models.logs.episode import Column, Episode, Rows
from offmap_models.logs.npz.archive import Archive


class Span(NamedTuple):
    archive: Archive
    start: int
    stop: int


def spans_of(archive: Archive) -> list[Span]:
    """A file's rows, cut where `is_first` is set."""
    rows = _length(archive)
    starts = [0]
    if "is_first" in archive.headers:
        is_first = archive.array("is_first")
        if is_first.size != rows:
            raise InputError(f'{archive.path}: "is_first" has {is_first.size} rows, but "action" has {rows}')
        starts += (np.flatnonzero(is_first.ravel()[1:]) + 1).tolist()
    return [Span(archive, start, stop) for start, stop in pairwise([*starts, rows])]


def _length(archive: Archive) -> int:
    action = archive.headers.get("action")
    if action is None:
        raise InputError(f'{archive.path} has no "action" array (it has: {", ".join(archive.headers) or "nothing"})')
    if action.dtype.kind not in "biuf":
        what = "a pickled object, which offmap never opens" if action.dtype.hasobject else "not numeric"
        raise InputError(f'{archive.path}: "action" is {what}')
    if not action.shape or not action.shape[0]:
        raise InputError(f'{archive.path}: "action" has no rows')
    return action.shape[0]


def episode_of(spans: list[Span]) -> Episode:
    archive, start, stop = spans[0]
    rows = _length(archive)
    whole = (start, stop) == (0, rows)
    columns = {
        name: Column(header.shape[1:], header.dtype)
        for name, header in archive.headers.items()
        if header.shape[:1] == (rows,) and header.dtype.kind in "biuf" and not name.startswith("offmap_")
    }
    episode = Episode(
        name=str(archive.path) if whole else f"{archive.path}[{start}:{stop}]",
        identity=f"{archive.identity}:{start}",
        rows=sum(span.stop - span.start for span in spans),
        columns=columns,
        read=partial(_read, spans),
    )
    if not episode.keys:
        raise InputError(f"{archive.path}: {_why_no_observation(archive, rows)}")
    return episode


def _why_no_observation(archive: Archive, rows: int) -> str:
    for name, header in archive.headers.items():
        if header.dtype.hasobject:
            return f'"{name}" is a pickled object, which offmap never opens'
        if header.shape and header.shape[0] != rows:
            return (
                f'"{name}" has {header.shape[0]} rows, but "action" has {rows}: '
                "row t holds the action that led to observation t, and row 0 a placeholder"
            )
    return "it holds no observation"


def _read(spans: list[Span], names: Sequence[str]) -> Iterator[Rows]:
    for archive, start, stop in spans:
        if missing := [name for name in names if name not in archive.headers]:
            raise InputError(f'{archive.path} has no "{missing[0]}", unlike the chunk before it')
        yield from archive.pieces(names, start, stop)
