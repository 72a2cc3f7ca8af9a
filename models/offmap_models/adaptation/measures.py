"""How well a model knows a regime, on episodes that it was neither trained nor calibrated on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from offmap.spaces import Array, Spaces, Steps
from offmap_models.logs.episode import Episode
from offmap_models.monitoring.detector import Detector
from offmap_models.monitoring.episode_batches import EpisodeCursor, run_batched

_SPREAD_ROWS = 4000


@dataclass(frozen=True)
class Measures:
    """`prediction_error` is None without a decoder, and the halts are None without a calibration."""

    prediction_error: float | None
    kl: float
    false_halts: int | None
    false_halt_rate: float | None
    episodes: int
    steps: int


def feature_spreads(episodes: Sequence[Episode], spaces: Spaces) -> dict[str, Array]:
    """The standard deviation of each feature of the vector keys, or 1 for a constant one."""
    names = [name for name, key in spaces.observations.items() if key.kind == "vector"]
    if not names:
        return {}
    most = max(2, _SPREAD_ROWS // len(episodes))
    firsts = (next(episode.valid_steps(spaces))["observation"] for episode in episodes)
    picked = np.concatenate([rows[:: max(1, len(rows) // most)].copy() for rows in firsts])
    spreads = {name: picked[name].astype(np.float64).std(0) for name in names}
    return {name: np.where(spread > 1e-9, spread, 1) for name, spread in spreads.items()}


def measure(detector: Detector, episodes: Sequence[Episode], spreads: dict[str, Array]) -> Measures:
    """The prediction error is the mean absolute error of the observation as predicted before it was seen.

    It is averaged over the keys, with pixels in 0..255 and features in units of `spreads`. Row 0 does not count.
    """
    spaces = detector.model.spaces

    def step(states: Array, steps: Steps, rows: Array) -> tuple[Array, dict[str, Array]]:
        judged, expected = (
            detector.step(states, steps, rows),
            detector.scorer.pictures(states, steps, rows == 0)["prior"],
        )
        results = {"halts": judged.fired | judged.invalid, "kl": judged.scores[:, detector.names.index("kl")]}
        errors = []
        for name, predicted in expected.items():
            observed, classes = steps["observation"][name], spaces.observations[name].classes
            gaps = np.abs(predicted - (observed[:, None] == np.arange(classes) if classes else observed))
            errors.append((gaps / spreads.get(name, 1)).reshape(len(rows), -1).mean(1))
        return judged.states, results | ({"error": np.mean(errors, 0)} if errors else {})

    results = list(
        run_batched(step, (EpisodeCursor(each.valid_steps(spaces), detector.initial_state()) for each in episodes))
    )
    means = {name: float(np.concatenate([result[name][1:] for result in results]).mean()) for name in results[0]}
    halted = sum(bool(result["halts"].any()) for result in results) if detector.rule else None
    rate = None if halted is None else halted / len(episodes)
    return Measures(means.get("error"), means["kl"], halted, rate, len(episodes), sum(e.rows - 1 for e in episodes))
