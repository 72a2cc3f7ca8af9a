"""Whether a model is fit to monitor the world that some nominal episodes come from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import poisson

from offmap.errors import InputError
from offmap_models.checks.sampling import sample
from offmap_models.logs.episode import Episode
from offmap_models.monitoring.replay import Replay, replay
from offmap_models.storage.model_folder import Model

# Figure 1 of Zollicoffer et al. 2025 has the bound well above the surprise. It gives no number.
_SEPARATION = 2
_MOST_EPISODES = 100
_MOST_ROWS = 20_000


@dataclass(frozen=True)
class Fitness:
    """`fit` is None where nothing can be said. The means are over valid rows from 1 on."""

    fit: bool | None
    reasons: list[str]
    episodes: int
    rows: int
    kl: float | None
    kl_bound: float | None
    bound_violations: float | None
    halted: int | None
    trained_on: int


def assess(model: Model, episodes: Sequence[Episode], device: str = "cpu") -> Fitness:
    """On a sample, of episodes that the model was not trained on if there are any."""
    seen = model.trained_on()
    fresh = [episode for episode in episodes if episode.identity not in seen]
    chosen = sample(fresh or episodes, _MOST_EPISODES, _MOST_ROWS)
    results = list(replay(model, chosen, device=device))
    if not any((~result.invalid[1:]).any() for result in results):
        raise InputError(f"there is no step to score: {results[0].reason or 'each episode has one row'}")
    kl, bound = _scores(results, "kl"), _scores(results, "kl_bound")
    halted = sum(bool(result.fired.any()) for result in results) if model.calibrations else None
    findings = [_ordering(float(kl.mean()), float(bound.mean()))] if len(bound) else []
    findings += [] if halted is None else [_halts(model, results, halted)]
    faults = [reason for passed, reason in findings if not passed]
    return Fitness(
        fit=not faults if findings else None,
        reasons=faults or [reason for _, reason in findings] or ["it has neither a KL bound nor a calibration"],
        episodes=len(chosen),
        rows=sum(episode.rows for episode in chosen),
        kl=float(kl.mean()) if len(kl) else None,
        kl_bound=float(bound.mean()) if len(bound) else None,
        bound_violations=float((kl > bound).mean()) if len(bound) else None,
        halted=halted,
        trained_on=0 if fresh else len(chosen),
    )


def _scores(results: list[Replay], name: str) -> np.ndarray:
    if name not in results[0].scores:
        return np.empty(0)
    return np.concatenate([result.scores[name][1:][~result.invalid[1:]] for result in results])


def _ordering(kl: float, bound: float) -> tuple[bool, str]:
    if kl > bound:
        return False, "its surprise is above its bound, so its latent state takes these episodes for novel"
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
    if fitness.fit is False:
        yield "  a calibrated rule also uses residuals, which may catch changes even so: replay known incidents to see"
