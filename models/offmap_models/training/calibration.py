"""Fitting a model's score sources and halting rule to nominal episodes."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from offmap.errors import InputError
from offmap.protocol.messages import Source
from offmap.spaces import Array
from offmap_models.checks.states import h_lag
from offmap_models.detection.bound_rate import bound_rate
from offmap_models.detection.budget import Budget, default_budget, shortfall
from offmap_models.detection.fitting import FittedRule, fit_rule
from offmap_models.detection.limits import RuleSettings
from offmap_models.detection.spec import ScoreSpec
from offmap_models.diagnosis.palette import learn_palettes
from offmap_models.engines.selection import open_engine_for_logs
from offmap_models.logs.episode import Episode, piece_rows
from offmap_models.monitoring.replay import logs_h, replay
from offmap_models.scores.graph_io import Engine
from offmap_models.storage.calibration_file import Calibration
from offmap_models.storage.model_folder import Model
from offmap_models.tasks.fitting import fit_task
from offmap_models.training.command_limits import fit_commands
from offmap_models.training.cross_fitting import Fold, cross_fit
from offmap_models.training.failures import before_run_up, early_ends, failed
from offmap_models.training.splitting import distinct, in_order_of_time, named, unseen

logger = logging.getLogger(__name__)


class Calibrated(NamedTuple):
    """With a fold's sources in place of its own, the calibration can be tried on that fold's episodes.

    `specs` are those of its channels, and the `rule`'s blocks are numbered as the `episodes`.
    """

    calibration: Calibration
    folds: list[Fold]
    specs: list[ScoreSpec]
    rule: FittedRule
    episodes: list[Episode]
    engine: Engine
    """It remembers the frames that it has encoded, which the drill sees again."""


def calibrate(
    model: Model,
    episodes: Sequence[Episode],
    budget: Budget | None,
    device: str = "cpu",
    regimes: Sequence[set[str]] = (),
) -> dict[Source, Calibration]:
    made = calibrate_sources(model, episodes, budget, device, regimes)
    return {source: each.calibration for source, each in made.items()}


def calibrate_sources(
    model: Model,
    episodes: Sequence[Episode],
    budget: Budget | None,
    device: str = "cpu",
    regimes: Sequence[set[str]] = (),
    false_failure_rate: float | None = None,
    rule: RuleSettings | None = None,
) -> dict[Source, Calibrated]:
    """A calibration for the model's own h and, if the episodes log one, another for the agent's.

    Without a budget, it is the default or else the best that the episodes allow.
    `regimes` groups the episodes' identities, if they come from different worlds. The budget then holds in each.
    """
    episodes = distinct([episode for episode in episodes if not episode.failed], model.spaces)
    before = model.calibrations["model"].task if "model" in model.calibrations else None
    fresh = unseen(episodes, model.trained_on())
    left_out = f"left out {len(episodes) - len(fresh)} episodes that the model was trained on"
    lengths = [episode.rows for episode in fresh]
    budget = budget or default_budget(lengths)
    if problem := shortfall(lengths, budget, model.spaces.rate):
        raise InputError(problem if len(fresh) == len(episodes) else f"{problem} ({left_out})")
    if len(fresh) < len(episodes):
        logger.warning(left_out)
    made: dict[Source, Calibrated] = {"model": calibrate_source(model, fresh, budget, 0, device, regimes, rule)}
    if any("h" in episode.columns for episode in fresh):
        if problem := _why_not_agents_h(model, fresh, device):
            logger.warning("not calibrated for an agent's own h: %s", problem)
        else:
            made["agent"] = calibrate_source(model, fresh, budget, model.h_size, device, regimes, rule)
    task = fit_task(model.spaces, episodes, false_failure_rate, like=before)
    return {source: each._replace(calibration=replace(each.calibration, task=task)) for source, each in made.items()}


def _why_not_agents_h(model: Model, episodes: Sequence[Episode], device: str) -> str | None:
    if not all(logs_h(model, episode) for episode in episodes):
        return f"not every episode logs one of size {model.h_size}"
    if lag := h_lag(model, episodes, device):
        return (
            f"h is logged one row {'late' if lag > 0 else 'early'}. Row t needs h_t: the recurrent state "
            "after it has taken in the action that led to x_t, and before it has seen x_t"
        )
    return None


def calibrate_source(
    model: Model,
    episodes: Sequence[Episode],
    budget: Budget,
    h_size: int = 0,
    device: str = "cpu",
    regimes: Sequence[set[str]] = (),
    rule: RuleSettings | None = None,
) -> Calibrated:
    episodes = in_order_of_time(episodes)
    lengths = [episode.rows for episode in episodes]
    if problem := shortfall(lengths, budget, model.spaces.rate):
        raise InputError(problem)
    known = {identity: number for number, regime in enumerate(regimes) for identity in regime}
    numbers = [known.get(episode.identity, 0) for episode in episodes]
    engine = open_engine_for_logs(model, h_size, device)
    fitted = cross_fit(engine, model.spaces, episodes, h_size, numbers, f"model {model.name}")
    columns = [index for index, spec in enumerate(fitted.specs) if spec.may_halt]
    if not columns:
        raise InputError("nothing can be predicted in these episodes without a network: choose another --arch")
    specs, scores = [fitted.specs[column] for column in columns], [values[:, columns] for values in fitted.scores]

    def fit_without(run_ups: Sequence[int]) -> tuple[FittedRule, list[Array]]:
        kept = [before_run_up(each, model.spaces.rate) if i in run_ups else each for i, each in enumerate(scores)]
        kept = scores if shortfall(list(map(len, kept)), budget) else kept
        return fit_rule(kept, budget, specs, numbers, settings=rule or RuleSettings()), kept

    falls = ends = early_ends(episodes)
    limits, kept = fit_without(ends)
    if ends:
        usual = max(path.max() for path in limits.thresholds.statistics(kept))
        falls = failed(ends, [path.max() for path in limits.thresholds.statistics(scores[i] for i in ends)], usual)
        limits = limits if falls == ends else fit_without(falls)[0]
    if falls:
        logger.warning(
            "these episodes end in a failure, whose run-up sets no limit: %s", named(episodes[i] for i in falls)
        )
    size = piece_rows(fitted.runs[0].steps.itemsize)
    pieces = (run.steps[start : start + size] for run in fitted.runs for start in range(0, len(run.steps), size))
    palettes = learn_palettes(model.spaces, pieces, sum(lengths)) if "image" in fitted.fits else {}
    before = model.calibrations.get("model")
    calibration = Calibration(
        channels=tuple(spec.name for spec in specs),
        thresholds=limits.thresholds,
        fits=fitted.fits,
        episodes=len(episodes),
        steps=sum(lengths),
        longest_episode=max(lengths),
        palettes=palettes,
        fitted_on=tuple(episode.identity for episode in episodes),
        peaks=limits.peaks,
        commands=fit_commands(model.spaces, (run.steps["action"] for run in fitted.runs)),
        columns=before.columns if before else {},
        bound_rate=bound_rate([spec.name for spec in fitted.specs], fitted.scores),
    )
    upright = [Fold(fold.fits, [run for run in fold.runs if run.episode not in falls]) for fold in fitted.folds]
    return Calibrated(calibration, upright, specs, limits, episodes, engine)


def require_catches(
    model: Model,
    calibrations: Mapping[Source, Calibration],
    incidents: Sequence[Episode],
    device: str = "cpu",
) -> None:
    """A check, never a fit: each known incident must be halted."""
    replays = replay(replace(model, calibrations=calibrations), incidents, device=device)
    if missed := [result.episode.name for result in replays if result.halt_step is None]:
        raise InputError(f"this calibration misses {len(missed)} of {len(incidents)} incidents, first {missed[0]}")
