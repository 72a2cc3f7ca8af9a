"""From a model and two regimes' episodes to a calibrated child and its report."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from offmap.errors import InputError
from offmap.files import write_atomically
from offmap_models.adaptation.measures import Measures, feature_spreads, measure
from offmap_models.adaptation.method import Method
from offmap_models.adaptation.planning import Env, Imagination, check_env, intervene
from offmap_models.adaptation.regimes import Regime, share_out
from offmap_models.adaptation.report import REPORT, REPORT_FORMAT, Effect, Report, forgetting
from offmap_models.adaptation.tuning import Tuner, load_rssm, open_tuner
from offmap_models.detection.budget import Budget, shortfall
from offmap_models.engines.eager import torch_device
from offmap_models.logs.episode import Episode
from offmap_models.monitoring.detector import Detector
from offmap_models.storage.model_folder import Model, require_free
from offmap_models.training.calibration import calibrate, require_catches
from offmap_models.training.loop import Effort
from offmap_models.training.training import check_readable, scratch_folder

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evidence:
    """What the report holds besides the errors and halts. `envs` are by regime."""

    naive: bool = True
    envs: Mapping[str, Env] = field(default_factory=dict)
    planned_episodes: int = 8
    must_catch: Sequence[Episode] = ()


def adapt(
    parent: Model,
    old: Sequence[Episode],
    new: Sequence[Episode],
    out: Path,
    *,
    method: Method,
    effort: Effort,
    budget: Budget,
    evidence: Evidence,
    device: str = "auto",
) -> tuple[Model, Report]:
    """`out` appears only when the weights, the calibration and the report are all there."""
    require_free(out)
    if out.resolve().is_relative_to(parent.folder.resolve()):
        raise InputError(f"{out} is inside model {parent.name}, which is never changed: choose another --out")
    load_rssm(parent)
    for episode in (*new[:1], *old[:1]):
        next(episode.valid_steps(parent.spaces, taker=f"model {parent.name}"), None)
    regimes = share_out(parent, old, new, budget, method.seed)
    _check(parent, regimes, evidence)
    with scratch_folder(out) as folder, open_tuner(parent, regimes, torch_device(device), folder) as tuner:
        child = _calibrated(tuner.tune(method, effort, folder, out.resolve().name), parent, regimes, budget)
        require_catches(child, child.calibrations, evidence.must_catch)
        models, updates = {"before": parent, "after": child}, child.description.origin["updates"]
        if evidence.naive:
            naive = tuner.tune(replace(method, ewc=0, rehearsal=0), Effort(updates=updates), folder / "naive", "naive")
            models["naive"] = _calibrated_naively(naive, regimes, budget)
        measures = _measures(models, regimes)
        planning = _planning(models, tuner, evidence, method.seed)
        report = Report(
            REPORT_FORMAT, parent.name, parent.digest, method, updates, measures, forgetting(measures), planning
        )
        write_atomically(child.folder / REPORT, msgspec.json.format(msgspec.json.encode(report)) + b"\n")
        return child.save(out, child.calibrations), report


def _check(parent: Model, regimes: Mapping[str, Regime], evidence: Evidence) -> None:
    for name, env in evidence.envs.items():
        check_env(env, parent.spaces, f"the {name} regime's environment")
        if unpaid := [episode.name for episode in regimes[name].training if "reward" not in episode.columns]:
            raise InputError(f'{unpaid[0]} has no "reward", which planning needs')
    unread = [episode for regime in regimes.values() for episode in regime.calibration + regime.held_out]
    check_readable(unread, parent.spaces)


def recalibrate(model: Model, regimes: Sequence[Sequence[Episode]], budget: Budget) -> Model:
    episodes = [episode for regime in regimes for episode in regime]
    identities = [{episode.identity for episode in regime} for regime in regimes]
    return replace(model, calibrations=calibrate(model, episodes, budget, regimes=identities))


def _calibrated(child: Model, parent: Model, regimes: Mapping[str, Regime], budget: Budget) -> Model:
    child = recalibrate(child, [regime.calibration for regime in regimes.values()], budget)
    if "agent" in parent.calibrations and "agent" not in child.calibrations:
        logger.warning("unlike its parent, the new model will refuse an agent's own h: that needs episodes that log it")
    return child


def _calibrated_naively(model: Model, regimes: Mapping[str, Regime], budget: Budget) -> Model:
    """On the new regime alone, if that has the episodes for it."""
    new = regimes["new"].calibration
    sets = [regimes["old"].calibration, new] if shortfall([episode.rows for episode in new], budget) else [new]
    return recalibrate(model, sets, budget)


def _measures(models: Mapping[str, Model], regimes: Mapping[str, Regime]) -> dict[str, dict[str, Measures]]:
    spreads = feature_spreads(regimes["old"].held_out, models["before"].spaces)
    detectors = {
        name: Detector(model if "model" in model.calibrations else replace(model, calibrations={}))
        for name, model in models.items()
    }
    return {
        name: {regime: measure(detector, each.held_out, spreads) for regime, each in regimes.items()}
        for name, detector in detectors.items()
    }


def _planning(models: Mapping[str, Model], tuner: Tuner, evidence: Evidence, seed: int) -> dict[str, dict[str, Effect]]:
    planning = {}
    for regime, env in evidence.envs.items():
        minds = {name: Imagination(load_rssm(model), tuner.buffers[regime], seed) for name, model in models.items()}
        planning[regime] = intervene(env, minds, evidence.planned_episodes, seed)
    return planning
