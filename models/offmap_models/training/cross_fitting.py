"""Scoring nominal episodes with sources that were fitted on other episodes, so that all of them can set the limits."""

import tempfile
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from offmap.errors import InputError
from offmap.spaces import Array, Spaces, Steps
from offmap_models.common.progress import tracked
from offmap_models.detection.spec import ScoreSpec
from offmap_models.logs.episode import Episode
from offmap_models.monitoring.episode_batches import EpisodeCursor, run_batched
from offmap_models.scores.graph_io import Engine
from offmap_models.scores.scorer import Scorer
from offmap_models.scores.source import Fit, Outputs, Run, ScoreSource
from offmap_models.scores.sources import fit_sources, load_sources, refit_sources
from offmap_models.training.splitting import Piece, between_gaps, folds

# After a gap the model starts afresh, and its first scores belong to an episode's start, not to its middle.
_RESTART_ROWS = 5
_BATCH_BYTES = 64 << 20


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
    pieces, fits = folds(list(map(len, records)), numbers, [each.day for _, each in parts]), fit_sources(spaces, runs)
    cut = [(piece.fold, _part(runs[piece.run], piece.rows)) for piece in pieces]
    held = [
        Fold(
            refit_sources(spaces, [run for own, run in cut if own != fold], fits),
            [run for own, run in cut if own == fold],
        )
        for fold in tracked(range(1 + max(piece.fold for piece in pieces)), "calibrating")
    ]
    specs = Scorer(engine, spaces, fits).specs
    scores = [np.empty((len(rows), len(specs)), np.float32) for rows in records]
    for fold, (own, _) in enumerate(held):
        chosen = [piece for piece in pieces if piece.fold == fold]
        for piece, values in zip(
            chosen, _scores(list(load_sources(spaces, own).values()), records, chosen), strict=True
        ):
            scores[piece.run][piece.rows] = values
    # A search can end worse on all episodes than in every fold, and the limits must hold for the fit that is kept.
    if "servo" in fits.get("joints", {}):
        kept = load_sources(spaces, {"joints": fits["joints"]})["joints"]
        first = specs.index(kept.specs[0])
        for piece, values in zip(pieces, _scores([kept], records, pieces), strict=True):
            crossed = scores[piece.run][piece.rows, first : first + len(kept.specs)]
            np.maximum(crossed, values[:, -len(kept.specs) :], out=crossed)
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

    lengths = []
    with tempfile.TemporaryFile() as file:
        results = run_batched(step, (EpisodeCursor(pieces, start) for pieces in episodes), _width(record))
        for result in tracked(results, "scoring", len(episodes)):
            lengths.append(len(result["bytes"]))
            file.write(result["bytes"].data)
        file.flush()
        rows = np.asarray(np.memmap(file, record, "r"))
    return [rows[first:last] for first, last in pairwise(accumulate(lengths, initial=0))]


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
