"""Finding nominal episodes on which a model can be tried fairly."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from offmap.errors import InputError
from offmap.spaces import Steps
from offmap_models.checks.sampling import sample
from offmap_models.common.threads import threaded
from offmap_models.detection.budget import FEWEST_EPISODES
from offmap_models.drills.faults.staging import Stage, known_faults
from offmap_models.drills.log_drill import Drill, HeldOut, drill, smallest_offsets
from offmap_models.engines.selection import open_engine_for_logs
from offmap_models.logs.episode import Episode
from offmap_models.monitoring.detector import Detector
from offmap_models.scores.graph_io import Engine
from offmap_models.storage.calibration_file import Calibration
from offmap_models.storage.model_folder import Model
from offmap_models.training.calibration import Calibrated
from offmap_models.training.cross_fitting import Fold, cross_fit
from offmap_models.training.splitting import between_gaps, unseen

_MOST_EPISODES, _MOST_BYTES = 200, 1 << 30
# A long log is cut into stretches, so that each can take a fault.
_STRETCH_ROWS = 1000
_TRIALS, _TRIALS_WITH_IMAGES = 60, 10


class NoneHeldOut(InputError):
    """The model has seen every episode, and they are too few to fit its scores again."""


def find_held_out(model: Model, episodes: Sequence[Episode], device: str = "cpu") -> tuple[list[HeldOut], str | None]:
    """The episodes that the model has not seen. If it has seen all, each is tried with sources that are fitted
    again without it. Also a note on what was left out or refitted.
    """
    if "model" not in model.calibrations:
        raise InputError(f"model {model.name} is not calibrated: run `offmap calibrate` first")
    untrained, fitted_on = unseen(episodes, model.trained_on()), set(model.calibrations["model"].fitted_on)
    engine, taker = open_engine_for_logs(model, 0, device), f"model {model.name}"
    if fresh := [episode for episode in untrained if episode.identity not in fitted_on]:
        seen = len(episodes) - len(fresh)
        note = f"left out {seen} episodes that the model was fitted on" if seen else None
        chosen = sample(fresh, _MOST_EPISODES, _MOST_BYTES // model.spaces.dtype().itemsize)
        parts = [each for episode in chosen for each in between_gaps(episode, model.spaces.rate)]
        steps = threaded(lambda each: np.concatenate(list(each.valid_steps(model.spaces, 0, taker))), parts, "reading")
        return [HeldOut(Detector(model, engine=engine), _stretches(steps))], note
    if not untrained or (len(untrained) < FEWEST_EPISODES and len(untrained) < len(fitted_on)):
        raise NoneHeldOut(f"model {model.name} was fitted on all of these episodes: give others")
    folds = cross_fit(engine, model.spaces, untrained, taker=taker).folds
    if folds[0].fits.keys() != model.calibrations["model"].fits.keys():
        raise NoneHeldOut(f"model {model.name} was fitted on all of these episodes: give others, or all that it was")
    note = "the model was calibrated on these episodes, so each is tried with scores that were fitted on the others"
    return of_folds(model, folds, engine), note


def of_folds(model: Model, folds: Sequence[Fold], engine: Engine) -> list[HeldOut]:
    """The model's limits with each fold's sources."""
    calibration = model.calibrations["model"]
    models = (replace(model, calibrations={"model": replace(calibration, fits=fold.fits)}) for fold in folds)
    return [
        HeldOut(Detector(each, engine=engine), _stretches([run.steps for run in fold.runs]))
        for each, fold in zip(models, folds, strict=True)
        if fold.runs
    ]


def drilled(model: Model, made: Calibrated, seed: int = 0) -> tuple[Calibration, Drill]:
    """A new calibration with its drill's result, on the episodes that it was made from."""
    images = any(key.kind == "image" for key in model.spaces.observations.values())
    # The task's model is not cross-fitted, and has a drill of its own.
    held_out = of_folds(
        replace(model, calibrations={"model": replace(made.calibration, task={})}), made.folds, made.engine
    )
    result = drill_all(held_out, _TRIALS_WITH_IMAGES if images else _TRIALS, seed, stored=True)
    return replace(made.calibration, drill_peaks=result.peaks(made.calibration.peaks.shape[1])), result


def drill_all(
    held_out: Sequence[HeldOut], trials: int, seed: int = 0, offsets: bool = False, stored: bool = False
) -> Drill:
    """Every known fault, in about `trials` trials each."""
    every = [steps for _, episodes in held_out for steps in episodes]
    stage, stride = Stage.of(held_out[0].detector.model.spaces, every), max(1, len(every) // trials)
    chosen = [HeldOut(detector, episodes[::stride]) for detector, episodes in held_out]
    result = drill(chosen, stage, known_faults(), min(8, max(1, round(trials / len(every)))), seed, stored)
    result.smallest = smallest_offsets(held_out, stage, seed) if offsets else {}
    return result


def _stretches(episodes: Sequence[Steps]) -> list[Steps]:
    return [part for steps in episodes for part in np.array_split(steps, max(1, len(steps) // _STRETCH_ROWS))]
