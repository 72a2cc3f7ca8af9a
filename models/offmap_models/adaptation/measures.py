"""How well a model knows a regime, on episodes that its network and its score sources were not fitted on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from offmap.spaces import Array, Steps
from offmap_models.drills.log_drill import HeldOut
from offmap_models.monitoring.detector import Detector
from offmap_models.monitoring.episode_batches import EpisodeCursor, run_batched
from offmap_models.scores.features import vector_keys

_SPREAD_ROWS = 4000


@dataclass(frozen=True)
class Measures:
    """`prediction_error` is None without a decoder, `kl` without a latent state, the halts without a calibration."""

    prediction_error: float | None
    kl: float | None
    false_halts: int | None
    false_halt_rate: float | None
    episodes: int
    steps: int


def feature_spreads(held_out: Sequence[HeldOut]) -> dict[str, Array]:
    """The standard deviation of each feature of the vector keys, or 1 for a constant one."""
    episodes = [steps for _, own in held_out for steps in own]
    stride = max(1, sum(map(len, episodes)) // _SPREAD_ROWS)
    spreads = {
        name: np.concatenate([steps["observation"][name][::stride] for steps in episodes]).std(0, dtype=float)
        for name in vector_keys(held_out[0].detector.model.spaces)
    }
    return {name: np.where(spread > 1e-9, spread, 1) for name, spread in spreads.items()}


def measure(held_out: Sequence[HeldOut], spreads: dict[str, Array]) -> Measures:
    """The prediction error is the mean absolute error of the observation as predicted before it was seen.

    It is averaged over the keys, with pixels in 0..255 and features in units of `spreads`. Row 0 does not count.
    """
    results = [result for detector, episodes in held_out for result in _scored(detector, episodes, spreads)]
    means = {name: float(np.concatenate([result[name][1:] for result in results]).mean()) for name in results[0]}
    halted, steps = [bool(result["halts"].any()) for result in results], sum(len(r["halts"]) - 1 for r in results)
    count, rate = (sum(halted), float(np.mean(halted))) if held_out[0].detector.rule else (None, None)
    return Measures(means.get("error"), means.get("kl"), count, rate, len(results), steps)


def _scored(detector: Detector, episodes: Sequence[Steps], spreads: dict[str, Array]) -> Iterator[dict[str, Array]]:
    keys = detector.model.spaces.observations

    def step(states: Array, steps: Steps, rows: Array) -> tuple[Array, dict[str, Array]]:
        decided, errors = detector.step(states, steps, rows), []
        results = {"halts": decided.fired | decided.invalid}
        if "kl" in detector.names:
            results["kl"] = decided.scores[:, detector.names.index("kl")]
        for name, predicted in detector.scorer.pictures(states, steps, rows == 0)["prior"].items():
            observed, classes = steps["observation"][name], keys[name].classes
            gaps = np.abs(predicted - (observed[:, None] == np.arange(classes) if classes else observed))
            errors.append((gaps / spreads.get(name, 1)).reshape(len(rows), -1).mean(1))
        return decided.states, results | ({"error": np.mean(errors, 0)} if errors else {})

    cursors = (EpisodeCursor(iter([steps]), detector.initial_state()) for steps in episodes)
    return run_batched(step, cursors)
