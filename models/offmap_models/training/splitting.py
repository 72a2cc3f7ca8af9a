"""Which episodes train the network, fit the score sources and set the limits. No other code decides that."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from offmap.errors import InputError
from offmap.protocol.episode_file import CLOCK
from offmap_models.detection.budget import DEFAULT_RATE, FEWEST_EPISODES, FEWEST_STREAM_ROWS, Budget, episodes_needed
from offmap_models.logs.episode import Episode, Rows
from offmap_models.monitoring.clock import OTHER_RATE, RESTART_PERIODS

FOLDS = 5
# A log with more than this share of the rows is cut up, or the folds would be far from even.
_LARGEST_SHARE = 1 / FOLDS
# Pieces are scored side by side, so a long log goes quicker in many.
_SHORTEST_PIECE, _LONGEST_PIECE = 200, 3000
_FEWEST_INTERVALS = 10


class Piece(NamedTuple):
    """Rows of run number `run` that are scored by sources which were fitted on the other folds."""

    run: int
    rows: slice
    fold: int


def hold_out(episodes: Sequence[Episode], budget: Budget | None, seed: int = 0) -> tuple[list[Episode], list[Episode]]:
    """A network's training episodes, and those to calibrate on: a quarter, or what the budget needs and can have."""
    rate, rows = DEFAULT_RATE if budget is None else budget.false_halt_rate, sum(episode.rows for episode in episodes)
    if not (budget and rate) and len(episodes) < 2 * FEWEST_EPISODES and rows >= 2 * FEWEST_STREAM_ROWS:
        halves = [
            (part(each, 0, each.rows // 2), part(each, each.rows // 2, each.rows)) for each in episodes if each.rows > 1
        ]
        return [first for first, _ in halves], [second for _, second in halves]
    needed = episodes_needed(rate) if rate else math.ceil(1.2 * FEWEST_STREAM_ROWS * len(episodes) / rows)
    # Training gives way further to a budget that was asked for.
    count = min(max(len(episodes) // 4, needed), int((0.9 if budget else 0.5) * len(episodes)))
    count = count if budget or count >= FEWEST_EPISODES else 0
    held = set(np.random.default_rng(seed).permutation(len(episodes))[:count].tolist())
    return (
        [episode for index, episode in enumerate(episodes) if index not in held],
        [episode for index, episode in enumerate(episodes) if index in held],
    )


def unseen(episodes: Sequence[Episode], trained_on: set[str]) -> list[Episode]:
    """What a network was not trained on: whole episodes, and the second halves of long logs."""
    fresh = [episode for episode in episodes if episode.identity not in trained_on]
    return [
        part(each, each.rows // 2, each.rows) if part(each, 0, each.rows // 2).identity in trained_on else each
        for each in fresh
    ]


def folds(lengths: Sequence[int], regimes: Sequence[int]) -> list[Piece]:
    """Neighbours share a fold, since episodes of one sitting are more alike than a later one will be to them."""
    pieces = []
    for regime in sorted(set(regimes)):
        runs = {run: length for run, length in enumerate(lengths) if regimes[run] == regime}
        longest = int(np.clip(_LARGEST_SHARE * sum(runs.values()) + 1, _SHORTEST_PIECE, _LONGEST_PIECE))
        edges = {
            run: np.linspace(0, length, -(-length // longest) + 1).astype(int).tolist() for run, length in runs.items()
        }
        cuts = [(run, slice(*pair)) for run, own in edges.items() for pair in pairwise(own)]
        pieces += [Piece(run, rows, index * FOLDS // len(cuts)) for index, (run, rows) in enumerate(cuts)]
    return pieces


def between_gaps(episode: Episode, rate: float | None) -> list[Episode]:
    """The parts of an episode that no gap in its clock interrupts. One at another rate is refused."""
    if not rate or CLOCK not in episode.columns:
        return [episode]
    times = np.concatenate([rows[CLOCK].ravel() for rows in episode.read([CLOCK])])
    periods = np.abs(np.diff(times)) * rate
    if (
        len(periods) > _FEWEST_INTERVALS
        and not 1 / OTHER_RATE <= (usual := np.median(periods)) <= OTHER_RATE
        and not np.isnan(usual)
    ):
        raise InputError(f"{episode.name} has a step every {usual / rate:.3g} s, but the model's rate is {rate:.4g} Hz")
    gaps = np.flatnonzero(periods > RESTART_PERIODS) + 1
    return [part(episode, *pair) for pair in pairwise([0, *gaps.tolist(), episode.rows])] if len(gaps) else [episode]


def part(episode: Episode, start: int, stop: int) -> Episode:
    return replace(
        episode,
        identity=f"{episode.identity}:{start}-{stop}",
        rows=stop - start,
        read=partial(_rows_between, episode.read, start, stop),
        resume=None,
        first_step=episode.first_step + start,
    )


def _rows_between(
    read: Callable[[Sequence[str]], Iterator[Rows]], start: int, stop: int, names: Sequence[str]
) -> Iterator[Rows]:
    pieces = read(names)
    while stop > 0 and (rows := next(pieces, None)):
        count = len(rows[names[0]])
        if start < count:
            yield {name: array[max(start, 0) : stop] for name, array in rows.items()}
        start, stop = start - count, stop - count
