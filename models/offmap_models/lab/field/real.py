"""Real failures, in logs with a `labels.csv` that says when each began."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from offmap.errors import InputError
from offmap.spaces import Spaces
from offmap_models.drills.log_drill import run_trials
from offmap_models.lab.field.methods import baselines, offmap_detector
from offmap_models.logs.episode import Episode
from offmap_models.training.splitting import FOLDS, part

LABELS = "labels.csv"
# A label may be this late.
_EARLY_SECONDS = 0.5


@dataclass(frozen=True)
class Labelled:
    """Logs of one `group` were taken together, and are never split between fitting and testing."""

    episode: Episode
    group: str
    fault: str
    onset: int | None


def read_labels(path: Path, episodes: Sequence[Episode], rate: float) -> list[Labelled]:
    """The columns are a log's name, its group, its fault, and `onset_s`, which is empty for a nominal log."""
    by_name = {Path(episode.name).stem: episode for episode in episodes}
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    try:
        return [
            Labelled(by_name[name], group, fault, round(float(row["onset_s"]) * rate) if row["onset_s"] else None)
            for row in rows
            for name, group, fault in [list(row.values())[:3]]
        ]
    except (KeyError, ValueError) as error:
        raise InputError(
            f"{path} needs the columns log, group, fault and onset_s, and one unbroken log a row: {error!r}"
        ) from error


def nominal_part(log: Labelled, rate: float) -> Episode:
    return log.episode if log.onset is None else part(log.episode, 0, log.onset - round(_EARLY_SECONDS * rate))


def first_halts(
    spaces: Spaces, logs: Sequence[Labelled], rate: float, budget: float, seed: int
) -> dict[str, list[int | None]]:
    """Each method's first halt in each log, when it was fitted on the nominal parts of the other folds' logs."""
    groups = np.random.default_rng(seed).permutation(sorted({log.group for log in logs})).tolist()
    folds = [groups.index(log.group) % FOLDS for log in logs]
    halts: dict[str, list[int | None]] = {}
    for fold in sorted(set(folds)):
        fitted = [nominal_part(log, rate) for log, own in zip(logs, folds, strict=True) if own != fold]
        places = [index for index, own in enumerate(folds) if own == fold]
        tested = [np.concatenate(list(logs[index].episode.valid_steps(spaces))) for index in places]
        with offmap_detector(spaces, fitted, budget) as detector:
            found = {"offmap": run_trials(detector, tested, [[] for _ in tested])[0]}
        found |= {name: list(map(each.first_halt, tested)) for name, each in baselines(spaces, fitted, budget).items()}
        for method, rows in found.items():
            for index, row in zip(places, rows, strict=True):
                halts.setdefault(method, [None] * len(logs))[index] = row
    return halts


def table(logs: Sequence[Labelled], splits: Sequence[dict[str, list[int | None]]], rate: float) -> Iterator[str]:
    """In Markdown. A halt from just before the onset to the log's end is a catch, and an earlier one is false."""
    failures = sum(log.onset is not None for log in logs)
    yield f"| Split | Method | Caught of {failures} | Median delay | Mean delay | False of {len(logs)} | Missed |"
    yield "|---" * 7 + "|"
    for number, halts in enumerate(splits, 1):
        for method, rows in halts.items():
            delays, false, missed = [], 0, []
            for log, row in zip(logs, rows, strict=True):
                delay = None if row is None or log.onset is None else (row - log.onset) / rate
                if delay is not None and delay >= -_EARLY_SECONDS:
                    delays.append(max(delay, 0))
                    continue
                false += row is not None
                missed += [] if log.onset is None else [log.fault]
            times = [f"{average(delays):.1f} s" if delays else "" for average in (np.median, np.mean)]
            kinds = ", ".join(f"{missed.count(kind)} {kind}" for kind in sorted(set(missed)))
            yield f"| {number} | {method} | {len(delays)} | {' | '.join(times)} | {false} | {kinds} |"
