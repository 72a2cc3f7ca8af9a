"""From a model and two regimes' episodes to a calibrated child and its report."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from offmap.errors import InputError
from offmap.files import write_atomically
from offmap_models.adaptation import gate
from offmap_models.adaptation.measures import feature_spreads, measure
from offmap_models.adaptation.method import Method
from offmap_models.adaptation.paired_drill import compare, losses
from offmap_models.adaptation.planning import Imagination, check_env, intervene
from offmap_models.adaptation.regimes import Regime, Way, share_out, way_of
from offmap_models.adaptation.report import REPORT, REPORT_FORMAT, Effect, Report, forgetting
from offmap_models.adaptation.tuning import Tuner, copy_of, load_rssm, with_new_network
from offmap_models.detection.budget import Budget, default_budget, shortfall
from offmap_models.drills.held_out import drilled, of_folds
from offmap_models.drills.log_drill import HeldOut
from offmap_models.drills.playing import Env
from offmap_models.engines.eager import torch_device
from offmap_models.logs.episode import Episode
from offmap_models.monitoring.detector import Detector
from offmap_models.storage.model_folder import Model, require_free
from offmap_models.tasks.fitting import fit_task
from offmap_models.training.calibration import calibrate_source, calibrate_sources, require_catches
from offmap_models.training.choice import default_effort
from offmap_models.training.cross_fitting import Fold
from offmap_models.training.descent.buffer import Buffer
from offmap_models.training.effort import Effort
from offmap_models.training.splitting import between_gaps
from offmap_models.training.training import check_readable, scratch_folder
from offmap_models.worlds.families import PRESETS

logger = logging.getLogger(__name__)
_TUNING_EFFORT = Effort(minutes=2, updates=800)
_MOST_REPORTED, _MOST_REPORTED_BYTES = 500, 256 << 20


@dataclass(frozen=True)
class Evidence:
    """What the report holds besides the errors and halts, and what the child must pass. `envs` are by regime."""

    naive: bool = True
    envs: Mapping[str, Env] = field(default_factory=dict)
    planned_episodes: int = 8
    must_catch: Sequence[Episode] = ()
    accept_loss: bool = False


class _Made(NamedTuple):
    """`held_out` is the child's, by regime."""

    child: Model
    held_out: dict[str, list[HeldOut]]
    naive: Model | None
    planning: dict[str, dict[str, Effect]]


def adapt(
    parent: Model,
    old: Sequence[Episode],
    new: Sequence[Episode],
    out: Path,
    *,
    method: Method,
    effort: Effort | None,
    budget: Budget | None,
    evidence: Evidence,
    device: str = "auto",
) -> tuple[Model, Report]:
    """`out` appears only when the weights, the calibration and the report are all there."""
    require_free(out)
    if out.resolve().is_relative_to(parent.folder.resolve()):
        raise InputError(f"{out} is inside model {parent.name}, which is never changed: choose another --out")
    way = way_of(parent)
    old, new = ([episode for episode in regime if not episode.failed] for regime in (old, new))
    if evidence.envs and way is not Way.FINE_TUNE:
        raise InputError(f"--env and --keep-env need an RSSM to plan with, and model {parent.name} is none")
    for episode in (*new[:1], *old[:1]):
        next(episode.valid_steps(parent.spaces, taker=f"model {parent.name}"), None)
    budget = budget or default_budget([episode.rows for episode in (*old, *new)])
    regimes = share_out(parent, old, new, budget, method.seed)
    _check(parent, regimes, evidence)
    with scratch_folder(out) as folder:
        name = out.resolve().name
        if way is Way.FINE_TUNE:
            place, buffer = torch_device(device), partial(Buffer, spaces=parent.spaces, folder=folder)
            with buffer(regimes["old"].training) as old_rows, buffer(regimes["new"].training) as new_rows:
                tuner = Tuner(parent, regimes, {"old": old_rows, "new": new_rows}, place)
                made = _fine_tuned(tuner, method, effort or _TUNING_EFFORT, budget, evidence, folder, name)
        elif way is Way.NEW_NETWORK:
            training = regimes["new"].training
            effort = effort or default_effort(PRESETS["dynamics"], training)
            child = with_new_network(parent, training, method, effort, folder, folder / "models" / name, device)
            made = _refitted(child, regimes, budget)
        else:
            made = _refitted(copy_of(parent, folder / "models" / name), regimes, budget)
        made = made._replace(child=_with_task(made.child, parent, [*old, *new]))
        require_catches(made.child, made.child.calibrations, evidence.must_catch)
        report = _report(parent, made, method)
        measured = losses(report.drill) if report.drill else None
        accepted = gate.check(parent, made.child, accept_loss=evidence.accept_loss, measured=measured)
        report = replace(report, accepted=accepted)
        write_atomically(made.child.folder / REPORT, msgspec.json.format(msgspec.json.encode(report)) + b"\n")
        return made.child.save(out, made.child.calibrations), report


def _check(parent: Model, regimes: Mapping[str, Regime], evidence: Evidence) -> None:
    for name, env in evidence.envs.items():
        check_env(env, parent.spaces, f"the {name} regime's environment")
        if unpaid := [episode.name for episode in regimes[name].training if "reward" not in episode.columns]:
            raise InputError(f'{unpaid[0]} has no "reward", which planning needs')
    for regime in regimes.values():
        for episode in regime.training + regime.calibration + regime.held_out:
            between_gaps(episode, parent.spaces.rate)
        if regimes["new"].training:
            check_readable(regime.calibration + regime.held_out, parent.spaces)


def _with_task(child: Model, parent: Model, episodes: Sequence[Episode]) -> Model:
    """The task is fitted on both regimes as the parent's was, and tables are read as for the parent."""
    if (before := parent.calibrations.get("model")) is None:
        return child
    task = fit_task(child.spaces, episodes, like=before.task)
    calibrations = {name: replace(each, task=task, columns=before.columns) for name, each in child.calibrations.items()}
    return replace(child, calibrations=calibrations)


def _refitted(child: Model, regimes: Mapping[str, Regime], budget: Budget) -> _Made:
    """Each episode is reported on with sources that were fitted on other episodes."""
    episodes, identities = _pooled([regime.calibration for regime in regimes.values()])
    made = calibrate_source(child, episodes, budget, regimes=identities)
    child, held_out, folds = replace(child, calibrations={"model": drilled(child, made)[0]}), {}, made.folds
    for number, name in enumerate(regimes):
        own = [[run for run in fold.runs if run.regime == number] for fold in folds]
        size = sum(run.steps.nbytes for runs in own for run in runs)
        stride = 1 + max(sum(map(len, own)) // _MOST_REPORTED, size // _MOST_REPORTED_BYTES)
        held_out[name] = of_folds(
            child, [Fold(fold.fits, runs[::stride]) for fold, runs in zip(folds, own, strict=True)], made.engine
        )
    return _Made(child, held_out, None, {})


def _fine_tuned(
    tuner: Tuner, method: Method, effort: Effort, budget: Budget, evidence: Evidence, folder: Path, name: str
) -> _Made:
    parent, (old, new) = tuner.parent, (regime.calibration for regime in tuner.regimes.values())
    child, naive = recalibrate(tuner.tune(method, effort, folder, name), [old, new], budget), None
    if "agent" in parent.calibrations and "agent" not in child.calibrations:
        logger.warning("unlike its parent, the new model will refuse an agent's own h: that needs episodes that log it")
    if evidence.naive:
        same = Effort(updates=child.description.origin["updates"])
        naive = tuner.tune(replace(method, ewc=0, rehearsal=0), same, folder / "naive", "naive")
        naive = recalibrate(naive, [old, new] if shortfall([each.rows for each in new], budget) else [new], budget)
    models, planning = {"before": parent, "after": child} | ({"naive": naive} if naive else {}), {}
    for regime, env in evidence.envs.items():
        logged = tuner.buffers[regime]
        minds = {label: Imagination(load_rssm(model), logged, method.seed) for label, model in models.items()}
        planning[regime] = intervene(env, minds, evidence.planned_episodes, method.seed)
    held_out = {regime: [_in_memory(child, each.held_out)] for regime, each in tuner.regimes.items()}
    return _Made(child, held_out, naive, planning)


def _in_memory(model: Model, episodes: Sequence[Episode]) -> HeldOut:
    sizes = np.cumsum([episode.rows for episode in episodes]) * model.spaces.dtype().itemsize
    chosen = episodes[: max(1, int(np.sum(sizes <= _MOST_REPORTED_BYTES)))]
    return HeldOut(Detector(model), [np.concatenate(list(episode.valid_steps(model.spaces))) for episode in chosen])


def recalibrate(model: Model, regimes: Sequence[Sequence[Episode]], budget: Budget) -> Model:
    episodes, identities = _pooled(regimes)
    made = calibrate_sources(model, episodes, budget, regimes=identities)
    calibrations = {source: each.calibration for source, each in made.items()}
    return replace(model, calibrations={**calibrations, "model": drilled(model, made["model"])[0]})


def _pooled(regimes: Sequence[Sequence[Episode]]) -> tuple[list[Episode], list[set[str]]]:
    return [each for regime in regimes for each in regime], [{each.identity for each in regime} for regime in regimes]


def _report(parent: Model, made: _Made, method: Method) -> Report:
    calibrated = "model" in parent.calibrations
    before = Detector(parent if calibrated else replace(parent, calibrations={}))
    tried = {"before": _tried_by(before, made), "after": made.held_out}
    tried |= {"naive": _tried_by(Detector(made.naive), made)} if made.naive else {}
    spreads = feature_spreads(made.held_out["old"])
    measures = {name: {regime: measure(each, spreads) for regime, each in own.items()} for name, own in tried.items()}
    drill = compare(before, made.held_out["old"], made.held_out["new"], method.seed) if calibrated else {}
    if calibrated and not drill:
        logger.warning("the two models were not compared: no fault could be staged in the old episodes")
    updates = made.child.description.origin["updates"]
    return Report(
        REPORT_FORMAT, parent.name, parent.digest, method, updates, measures, forgetting(measures), made.planning, drill
    )


def _tried_by(detector: Detector, made: _Made) -> dict[str, list[HeldOut]]:
    return {
        regime: [HeldOut(detector, [steps for _, episodes in own for steps in episodes])]
        for regime, own in made.held_out.items()
    }
