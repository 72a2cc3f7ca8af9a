"""Fitting a model's halting rule to nominal episodes."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from offmap.errors import InputError
from offmap.spaces import Array, Steps
from offmap_models.checks.states import h_lag
from offmap_models.common.progress import tracked
from offmap_models.detection.budget import Budget
from offmap_models.detection.thresholds import fit_thresholds, reference_rows, shortfall
from offmap_models.diagnosis.palette import learn_palettes
from offmap_models.engines.selection import open_engine
from offmap_models.logs.episode import Episode
from offmap_models.monitoring.episode_batches import EpisodeCursor, run_batched
from offmap_models.monitoring.replay import logs_h, replay
from offmap_models.scores.graph_io import Engine
from offmap_models.scores.patches import fit_patch_scales, score_floors
from offmap_models.scores.scorer import Scorer
from offmap_models.scores.vector import FeatureFit, features, fit_features, vector_keys
from offmap_models.storage.model_folder import Calibration, Model, Source

logger = logging.getLogger(__name__)
_MOST_FEATURE_ROWS = 100_000
_MOST_PATCH_ERRORS = 20_000_000


def calibrate(
    model: Model, episodes: Sequence[Episode], budget: Budget, device: str = "cpu", regimes: Sequence[set[str]] = ()
) -> dict[Source, Calibration]:
    """A calibration for the model's own h and, if the episodes log one, another for the agent's.

    `regimes` groups the episodes' identities, if they come from different worlds. The budget then holds in each.
    """
    trained_on = model.trained_on()
    fresh = [episode for episode in episodes if episode.identity not in trained_on]
    left_out = f"left out {len(episodes) - len(fresh)} episodes that the model was trained on"
    if problem := shortfall([episode.rows for episode in fresh], budget):
        raise InputError(problem if len(fresh) == len(episodes) else f"{problem} ({left_out})")
    if len(fresh) < len(episodes):
        logger.warning(left_out)
    calibrations: dict[Source, Calibration] = {"model": calibrate_source(model, fresh, budget, 0, device, regimes)}
    if any("h" in episode.columns for episode in fresh):
        if problem := _why_not_agents_h(model, fresh, device):
            logger.warning("not calibrated for an agent's own h: %s", problem)
        else:
            calibrations["agent"] = calibrate_source(model, fresh, budget, model.h_size, device, regimes)
    return calibrations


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
) -> Calibration:
    lengths = [episode.rows for episode in episodes]
    engine = open_engine(model, h_size, device)
    fit, patch_scales = fit_scales(engine, model, episodes, budget, h_size, regimes)
    scorer = Scorer(engine, model.spaces, fit, patch_scales)
    # The bound is no measure of strangeness: novelty lowers it.
    channels = tuple(name for name in scorer.names if name != "kl_bound")
    columns = [scorer.names.index(channel) for channel in channels]

    def step(states: Array, steps: Steps, rows: Array) -> tuple[Array, dict[str, Array]]:
        scored = scorer.score(states, steps, rows == 0)
        return scored.states, {"channels": scored.scores[:, columns].astype(np.float32)}

    results = run_batched(step, (_track(scorer, _steps(model, episode, h_size)) for episode in episodes))
    values = [np.array(result["channels"]) for result in tracked(results, "calibrating", len(episodes))]
    for episode, scores in zip(episodes, values, strict=True):
        if not np.isfinite(scores).all():
            raise InputError(f"{episode.name}: the model's scores are not finite")
    pieces = (steps for episode in episodes for steps in _steps(model, episode, h_size))
    palettes = learn_palettes(model.spaces, pieces, sum(lengths))
    thresholds = fit_thresholds(
        values, budget, _regime_numbers(episodes, regimes).tolist(), floors=score_floors(channels)
    )
    return Calibration(channels, thresholds, fit, len(episodes), sum(lengths), max(lengths), palettes, patch_scales)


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


def _steps(model: Model, episode: Episode, h_size: int) -> Iterator[Steps]:
    return episode.valid_steps(model.spaces, h_size, f"model {model.name}")


def _track(scorer: Scorer, pieces: Iterator[Steps]) -> EpisodeCursor:
    return EpisodeCursor(pieces, np.zeros(scorer.state_size, np.float32))


def fit_scales(
    engine: Engine,
    model: Model,
    episodes: Sequence[Episode],
    budget: Budget,
    h_size: int = 0,
    regimes: Sequence[set[str]] = (),
) -> tuple[FeatureFit | None, dict[str, list[float]]]:
    """What a `Scorer` standardises features and patches by, from the rows that the threshold will not use."""
    keys, maps, scorer = vector_keys(model.spaces), engine.layout.patch_maps, Scorer(engine, model.spaces)
    if not keys and not maps:
        return None, {}
    heads = zip(episodes, reference_rows([episode.rows for episode in episodes], budget), strict=True)
    if not (chosen := [(episode, head) for episode, head in heads if head > 1]):
        raise InputError("the episodes are too short to calibrate on")

    def step(states: Array, steps: Steps, rows: Array) -> tuple[Array, dict[str, Array]]:
        scored = scorer.score(states, steps, rows == 0)
        known = {} if scored.patches is None else {"patches": scored.patches.astype(np.float16)}
        if keys:
            previous = states[:, scorer.model_state_size :]
            known |= {"observed": features(steps, keys), "previous": previous, "action": scored.action_code}
        return scored.states, known | scored.predicted

    most = max(2, (_MOST_PATCH_ERRORS // sum(maps.values()) if maps else _MOST_FEATURE_ROWS) // len(chosen))
    tracks = (_track(scorer, _steps(model, episode.head(min(head, most)), h_size)) for episode, head in chosen)
    results = list(run_batched(step, tracks))
    patch_scales = _patch_scales(maps, [result.pop("patches") for result in results]) if maps else {}
    if not keys:
        return None, patch_scales
    numbers = _regime_numbers([episode for episode, _ in chosen], regimes)
    fit, *others = (_fit_features(list(compress(results, numbers == number))) for number in np.unique(numbers))
    return replace(fit, others=others), patch_scales


def _regime_numbers(episodes: Sequence[Episode], regimes: Sequence[set[str]]) -> Array:
    numbers = {identity: number for number, regime in enumerate(regimes) for identity in regime}
    return np.array([numbers[episode.identity] if regimes else 0 for episode in episodes])


def _patch_scales(maps: Mapping[str, int], errors: list[Array]) -> dict[str, list[float]]:
    parts = np.split(np.concatenate(errors, dtype=np.float32), np.cumsum(list(maps.values()))[:-1], axis=1)
    return dict(zip(maps, map(fit_patch_scales, parts), strict=True))


def _fit_features(results: Sequence[dict[str, Array]]) -> FeatureFit:
    rows = {name: np.concatenate([result[name][1:] for result in results]) for name in results[0]}
    return fit_features(rows.pop("observed"), rows.pop("previous"), rows.pop("action"), rows)
