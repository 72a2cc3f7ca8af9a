"""Scoring nominal episodes with sources that were fitted on other episodes, so that all of them can set the limits."""

import tempfile
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from offmap.errors import InputError
from offmap.spaces import Array, Spaces, Steps
from offmap_models.common.threads import THREADS, threaded
from offmap_models.detection.spec import ScoreSpec
from offmap_models.logs.episode import Episode
from offmap_models.monitoring.episode_batches import EpisodeCursor, run_batched
from offmap_models.scores.graph_io import Engine
from offmap_models.scores.scorer import Scorer
from offmap_models.scores.source import Fit, Outputs, Run, ScoreSource
from offmap_models.scores.sources import fit_sources, load_sources
from offmap_models.training.choice import suited_sources
from offmap_models.training.splitting import Piece, between_gaps, folds

# After a gap the model starts afresh, and its first scores belong to an episode's start, not to its middle.
_RESTART_ROWS = 5
_BATCH_BYTES, _MOST_FILES = 64 << 20, 32


class Fold(NamedTuple):
    """Sources that have seen nothing of these runs."""

    fits: dict[str, Fit]
    runs: list[Run]


class CrossFit(NamedTuple):
    """`fits` come from all episodes. `scores` holds each episode's, [rows, specs]."""

    fits: dict[str, Fit]
    specs: tuple[ScoreSpec, ...]
    scores: list[Array]
    runs: list[Run]
    folds: list[Fold]


def cross_fit(
    engine: Engine,
    spaces: Spaces,
    episodes: Sequence[Episode],
    h_size: int = 0,
    regimes: Sequence[int] = (),
    taker: str = "the model",
) -> CrossFit:
    parts = [(number, each) for number, episode in enumerate(episodes) for each in between_gaps(episode, spaces.rate)]
    records = _predicted(
        Scorer(engine, spaces), [each.valid_steps(spaces, h_size, taker) for _, each in parts], spaces.dtype(h_size)
    )
    numbers = [regimes[number] if regimes else 0 for number, _ in parts]
    runs = [
        Run(rows["step"], _outputs(rows), regime, number)
        for rows, regime, (number, _) in zip(records, numbers, parts, strict=True)
    ]
    for (_, episode), run in zip(parts, runs, strict=True):
        if not np.isfinite(run.prediction["scores"]).all():
            raise InputError(f"{episode.name}: the model's scores are not finite")
    pieces = folds(list(map(len, records)), numbers, [each.day for _, each in parts])
    cut, names = [(piece.fold, _part(runs[piece.run], piece.rows)) for piece in pieces], suited_sources(spaces, runs)
    count = 1 + max(piece.fold for piece in pieces)
    subsets = [runs, *([run for own, run in cut if own != fold] for fold in range(count))]
    fits, *refits = threaded(lambda subset: fit_sources(spaces, subset, names), subsets, "calibrating")
    if lacking := [name for name in fits if not all(name in each for each in refits)]:
        raise InputError(f"the {lacking[0]} scores rest on too few of the episodes to be calibrated: record more")
    held = [
        Fold({name: each[name] for name in fits}, [run for own, run in cut if own == fold])
        for fold, each in enumerate(refits)
    ]
    scorer = Scorer(engine, spaces, fits)
    specs, scores = scorer.specs, [np.empty((len(rows), len(scorer.specs)), np.float32) for rows in records]

    def score(fold: int) -> None:
        chosen, sources = [piece for piece in pieces if piece.fold == fold], load_sources(spaces, held[fold].fits)
        for piece, values in zip(chosen, _scores(list(sources.values()), records, chosen), strict=True):
            scores[piece.run][piece.rows] = values

    threaded(score, range(count), "scoring")
    # The limits must also hold for the fit that is kept.
    for source in (each for each in scorer.sources.values() if getattr(each, "unsettled", False)):
        first, width = specs.index(source.specs[0]), len(source.specs)
        for piece, values in zip(pieces, _scores([source], records, pieces), strict=True):
            crossed = scores[piece.run][piece.rows, first : first + width]
            np.maximum(crossed, values[:, -width:], out=crossed)
    by_episode: list[list[Array]] = [[] for _ in episodes]
    for (number, _), values in zip(parts, scores, strict=True):
        by_episode[number].append(values[_RESTART_ROWS:] if by_episode[number] else values)
    return CrossFit(fits, specs, [np.concatenate(values) for values in by_episode], runs, held)


def _predicted(scorer: Scorer, episodes: Sequence[Iterator[Steps]], dtype: np.dtype[np.void]) -> list[Array]:
    """Each episode's steps beside the model's outputs. The model runs once, and its outputs are kept on disk."""
    start = np.zeros(scorer.state_size, np.float32)
    example = scorer.predict(start[None], np.zeros(1, dtype), np.zeros(1, int))[1]
    outputs = [(name, values.dtype, values.shape[1:]) for name, values in example.items()]
    record = np.dtype([("prediction", np.dtype(outputs, align=True)), ("step", dtype)], align=True)

    def step(states: Array, steps: Steps, rows: Array) -> tuple[Array, dict[str, Array]]:
        parts, prediction = scorer.predict(states, steps, rows)
        records = np.zeros(len(steps), record)
        records["step"] = steps
        for name, values in prediction.items():
            records["prediction"][name] = values
        return np.concatenate(parts, 1), {"bytes": records.view(np.uint8).reshape(len(steps), -1)}

    def run(part: Sequence[Iterator[Steps]]) -> list[Array]:
        lengths = []
        with tempfile.TemporaryFile() as file:
            for result in run_batched(step, (EpisodeCursor(pieces, start) for pieces in part), _width(record)):
                lengths.append(len(result["bytes"]))
                file.write(result["bytes"].data)
            file.flush()
            rows = np.asarray(np.memmap(file, record, "r"))
        return [rows[first:last] for first, last in pairwise(accumulate(lengths, initial=0))]

    size = -(-len(episodes) // int(np.clip(len(episodes) // _width(record), THREADS, _MOST_FILES)))
    parts = [episodes[first : first + size] for first in range(0, len(episodes), size)]
    return [rows for part in threaded(run, parts, "reading") for rows in part]


def _width(record: np.dtype[np.void]) -> int:
    """How many episodes to run side by side. Sixteen rows of each are in memory at once."""
    return int(np.clip(_BATCH_BYTES // (16 * record.itemsize), 4, 128))


def _outputs(records: Array) -> Outputs:
    return {name: records["prediction"][name] for name in records["prediction"].dtype.names or ()}


def _part(run: Run, rows: slice) -> Run:
    return run._replace(steps=run.steps[rows], prediction={name: each[rows] for name, each in run.prediction.items()})


def _scores(sources: Sequence[ScoreSource], records: Sequence[Array], pieces: Sequence[Piece]) -> Iterator[Array]:
    places = list(pairwise(accumulate((source.state_size for source in sources), initial=0)))

    def step(states: Array, batch: Array, rows: Array) -> tuple[Array, dict[str, Array]]:
        prediction = _outputs(batch)
        stepped = [
            source.step(states[:, slice(*place)], batch["step"], rows, prediction)
            for source, place in zip(sources, places, strict=True)
        ]
        following = np.concatenate([states[:, :0], *(state for state, _ in stepped)], 1, dtype=np.float32)
        return following, {
            "scores": np.concatenate([prediction["scores"], *(scores for _, scores in stepped)], 1, dtype=np.float32)
        }

    start = np.zeros(sum(source.state_size for source in sources), np.float32)
    cursors = (EpisodeCursor(iter([records[piece.run][piece.rows]]), start) for piece in pieces)
    return (result["scores"] for result in run_batched(step, cursors, _width(records[0].dtype)))
