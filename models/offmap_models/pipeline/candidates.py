"""Calibrated models with their drills, and the choice between two of them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from offmap_models.detection.budget import Budget, default_budget, shortfall
from offmap_models.detection.fitting import set_limits
from offmap_models.drills.faults import commands as command_faults
from offmap_models.drills.held_out import drilled
from offmap_models.drills.log_drill import Drill
from offmap_models.logs.episode import Episode
from offmap_models.pipeline.settings import Settings
from offmap_models.storage.model_folder import Model
from offmap_models.training.calibration import Calibrated, calibrate_source
from offmap_models.training.choice import default_effort, may_need_dynamics
from offmap_models.training.fitting import train
from offmap_models.training.splitting import hold_out
from offmap_models.worlds.families import PRESETS


class Candidate(NamedTuple):
    model: Model
    made: Calibrated
    drill: Drill

    @classmethod
    def of(cls, model: Model, made: Calibrated, seed: int) -> "Candidate":
        calibration, drill = drilled(model, made, seed)
        return cls(replace(model, calibrations={"model": calibration}), made._replace(calibration=calibration), drill)

    def caught_at(self, budget: Budget, settings: Settings) -> float:
        """What it would catch under this budget."""
        calibration = self.made.calibration
        thresholds = replace(calibration.thresholds, budget=budget)
        thresholds = set_limits(thresholds, self.made.specs, calibration.peaks, settings=settings.rule)
        return balanced_share(replace(calibration, thresholds=thresholds).drill)


def balanced_share(drill: dict[str, tuple[int, int]]) -> float:
    """Faults of the commands and of the readings count half each, however many kinds there are of either."""
    shares = {name: caught / trials for name, (caught, trials) in drill.items()}
    halves = [[shares[name] for name in shares if (name in command_faults.FAULTS) == own] for own in (True, False)]
    return float(np.mean([sum(half) / len(half) for half in halves if half] or [0.0]))


def better(first: Candidate, rival: Candidate, settings: Settings) -> tuple[Candidate, str]:
    """And why. A tie goes to the dynamics model, which also sees what cannot be staged, such as a load."""
    budget = rival.made.calibration.thresholds.budget
    own, other = (each.caught_at(budget, settings) for each in (first, rival))
    chosen = rival if other >= own else first
    figures = f"{own:.0%} with --arch none and {other:.0%} with --arch dynamics"
    return chosen, f"at the same budget, the drill caught {figures}: chose {chosen.model.family}"


def try_dynamics(first: Model, episodes: Sequence[Episode], settings: Settings, folder: Path) -> Candidate | None:
    """None where it has no prospect, or where its share of the episodes cannot back the budget."""
    asked, seed = settings.budget(first.spaces.rate), settings.seed
    trained_on, held_out = hold_out(episodes, asked, seed)
    lengths = [episode.rows for episode in held_out]
    budget = asked or default_budget(lengths)
    if shortfall(lengths, budget) or not may_need_dynamics(first, trained_on):
        return None
    preset = PRESETS["dynamics"]
    folder.mkdir(exist_ok=True)
    effort = default_effort(preset, trained_on)
    model = train(trained_on, first.spaces, preset, effort, folder, device=settings.device, seed=seed)
    return Candidate.of(model, calibrate_source(model, held_out, budget, rule=settings.rule), seed)
