"""From episodes to a calibrated model folder."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from offmap.errors import InputError
from offmap.spaces import Spaces
from offmap_models.common.progress import tracked
from offmap_models.detection.budget import Budget
from offmap_models.detection.thresholds import episodes_needed, shortfall
from offmap_models.logs.episode import Episode
from offmap_models.storage.model_folder import Model
from offmap_models.training.fitting import CHECKPOINT

logger = logging.getLogger(__name__)


def hold_out(episodes: Sequence[Episode], budget: Budget, seed: int = 0) -> tuple[list[Episode], list[Episode]]:
    """Training and calibration episodes: a quarter is held out, or as much as the budget needs and can have."""
    count = len(episodes) // 4
    if budget.false_halt_rate and count < (needed := episodes_needed(budget.false_halt_rate)) <= 0.9 * len(episodes):
        count = needed
    held = set(np.random.default_rng(seed).permutation(len(episodes))[:count].tolist())
    return (
        [episode for index, episode in enumerate(episodes) if index not in held],
        [episode for index, episode in enumerate(episodes) if index in held],
    )


def why_uncalibrated(total: int, held_out: Sequence[Episode], budget: Budget) -> str | None:
    problem = shortfall([episode.rows for episode in held_out], budget)
    return problem and f"only {len(held_out)} of the {total} episodes can be held out for calibration, and {problem}"


def check_readable(episodes: Sequence[Episode], spaces: Spaces) -> None:
    """Finds a bad calibration episode now, not after the training."""
    for episode in tracked(episodes, "checking"):
        for _ in episode.valid_steps(spaces):
            pass


@contextmanager
def weights_kept(model: Model, out: Path) -> Iterator[None]:
    """A calibration that fails must not cost the training."""
    try:
        yield
    except InputError as error:
        model.save(out, {})
        raise InputError(f"{error}; {out} holds the weights, uncalibrated") from error


@contextmanager
def workshop(out: Path) -> Iterator[Path]:
    """A folder beside `out` for the checkpoint. It outlives a run only if there is something to resume."""
    folder = out.resolve().with_name(out.resolve().name + ".training")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield folder
    except KeyboardInterrupt:
        if (folder / CHECKPOINT).exists():
            logger.warning("interrupted: the same command resumes from %s", folder)
        raise
    finally:
        if not (folder / CHECKPOINT).exists() or (out.is_dir() and any(out.iterdir())):
            shutil.rmtree(folder)
