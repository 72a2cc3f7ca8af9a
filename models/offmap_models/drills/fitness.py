"""Whether a model is fit to monitor the world that some nominal episodes come from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.stats import poisson

from offmap.errors import InputError
from offmap_models.checks.sampling import sample
from offmap_models.detection.budget import Budget
from offmap_models.drills.held_out import NoneHeldOut, drill_all, find_held_out
from offmap_models.logs.episode import Episode
from offmap_models.monitoring.replay import Replay, replay
from offmap_models.storage.model_folder import Model
from offmap_models.training.calibration import calibrate_source
from offmap_models.training.splitting import unseen

# Figure 1 of Zollicoffer et al. 2025 has the bound well above the surprise. It gives no number.
_SEPARATION = 2
_MOST_EPISODES = 100
_MOST_ROWS = 20_000
_TRIALS = 20
# A model that sees anything catches the gross faults, which are more than this share of those staged.
_LEAST_CAUGHT = 0.2
_FEWEST_TO_CALIBRATE, _TRIAL_BUDGET = 30, Budget(0.05)


@dataclass(frozen=True)
class Fitness:
    """`fit` is None where nothing can be said. The means are over valid rows from 1 on.

    `caught` holds the share of each staged fault that was caught.
    """

    fit: bool | None
    reasons: list[str]
    episodes: int
    rows: int
    kl: float | None
    kl_bound: float | None
    bound_violations: float | None
    halted: int | None
    trained_on: int
    caught: dict[str, float]


def assess(model: Model, episodes: Sequence[Episode], device: str = "cpu") -> Fitness:
    """By its false halts and by the drill, on a sample of episodes that it was not trained on, if there are any."""
    fresh = unseen(episodes, model.trained_on())
    chosen = sample(fresh or episodes, _MOST_EPISODES, _MOST_ROWS)
    results = list(replay(model, chosen, device=device))
    if not any((~result.invalid[1:]).any() for result in results):
        raise InputError(f"there is no step to score: {results[0].reason or 'each episode has one row'}")
    kl, bound = _scores(results, "kl"), _scores(results, "kl_bound")
    halted = sum(result.cause == "novelty" for result in results) if model.calibrations else None
    findings = [] if halted is None else [_halts(model, results, halted)]
    clean = [result.episode for result in results if not result.invalid.any()]
    caught = _drill(model, clean, device) if fresh and all(passed for passed, _ in findings) else {}
    if caught:
        share = np.mean(list(caught.values()))
        findings.append((bool(share >= _LEAST_CAUGHT), f"it catches {share:.0%} of staged faults"))
    elif not findings and len(bound) and kl.mean() <= bound.mean():
        findings.append(_separation(float(kl.mean()), float(bound.mean())))
    faults = [reason for passed, reason in findings if not passed]
    unknown = f"it is not calibrated, and a drill needs {_FEWEST_TO_CALIBRATE} episodes that it was not trained on"
    return Fitness(
        fit=not faults if findings else None,
        reasons=faults or [reason for _, reason in findings] or [unknown],
        episodes=len(chosen),
        rows=sum(episode.rows for episode in chosen),
        kl=float(kl.mean()) if len(kl) else None,
        kl_bound=float(bound.mean()) if len(bound) else None,
        bound_violations=float((kl > bound).mean()) if len(bound) else None,
        halted=halted,
        trained_on=0 if fresh else len(chosen),
        caught=caught,
    )


def _drill(model: Model, episodes: Sequence[Episode], device: str) -> dict[str, float]:
    """An uncalibrated model is calibrated for the occasion, on other episodes than it is tried on."""
    if "model" not in model.calibrations:
        if len(episodes) < _FEWEST_TO_CALIBRATE:
            return {}
        split = len(episodes) * 2 // 3
        calibration = calibrate_source(model, episodes[:split], _TRIAL_BUDGET, device=device).calibration
        model, episodes = replace(model, calibrations={"model": calibration}), episodes[split:]
    try:
        return drill_all(find_held_out(model, episodes, device)[0], _TRIALS).caught()
    except NoneHeldOut:
        return {}


def _scores(results: list[Replay], name: str) -> np.ndarray:
    if name not in results[0].scores:
        return np.empty(0)
    return np.concatenate([result.scores[name][1:][~result.invalid[1:]] for result in results])


def _separation(kl: float, bound: float) -> tuple[bool, str]:
    """Where no drill can be run."""
    if bound <= _SEPARATION * kl:
        return False, "its bound has collapsed onto its surprise, so it takes what changes in these episodes for noise"
    return True, "its surprise is well below its bound"


def _halts(model: Model, results: list[Replay], halted: int) -> tuple[bool, str]:
    """Generous: one calibration's own rate may be a few times its budget, and an estimated one's ten times."""
    thresholds = model.calibrations[results[0].detector.source].thresholds
    blocks = sum(max(1, len(result.fired) / thresholds.block_rows) for result in results)
    expected = blocks * thresholds.block_rows / thresholds.steps_between_false_halts
    if poisson.sf(halted - 1, (10 if thresholds.estimated else 3) * expected) >= 1e-3:
        return True, "its halts are consistent with its budget"
    return False, "it halts far more than its budget allows: either the episodes are not nominal, or calibrate on them"


def fitness_lines(fitness: Fitness) -> Iterator[str]:
    verdict = {True: "FIT to monitor this data", False: "UNFIT to monitor this data", None: "fitness unknown"}
    yield f"{verdict[fitness.fit]}: {'; '.join(fitness.reasons)}"
    flattering = ", all of which it was trained on, which flatters it" if fitness.trained_on else ""
    yield f"  scored {fitness.rows:,} rows of {fitness.episodes} episodes{flattering}"
    if fitness.bound_violations is not None:
        means = f"mean kl {fitness.kl:.3g}, mean kl_bound {fitness.kl_bound:.3g}"
        yield f"  {means}; --rule kl-bound would flag {fitness.bound_violations:.1%} of steps"
    if fitness.halted is not None:
        yield f"  the calibrated rule halts {fitness.halted} of {fitness.episodes} episodes"
    if fitness.caught:
        yield "  staged faults caught: " + ", ".join(f"{name} {share:.0%}" for name, share in fitness.caught.items())
