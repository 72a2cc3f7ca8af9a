"""The paper's tables from a study of many seeds, with intervals, beside the paper's own figures."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import stats

from offmap.spaces import Array
from offmap_models.common.progress import tracked
from offmap_models.lab.janus.changes import detect_change
from offmap_models.lab.janus.grid import REGIMES
from offmap_models.lab.janus.study import EPISODES, LEARNERS, Study, run_study

READINGS = {"flat": (1.0, 1.0, 1.0), "mild": (8.0, 1.0, 1.0)}
"""The paper does not give its Dirichlet parameters. The first reading is the headline."""

PAPER: dict[str, Any] = {
    "returns": {
        "janus": [-1.4886, -6.6611, -4.9429, -2.4976, -3.8975],
        "naive": [-1.3343, -7.6879, -4.7035, -2.7003, -4.1065],
        "oracle": [-0.7115, -0.5624, -0.5548, -0.5898, -0.6046],
        "random": [-8.9195, -9.2104, -9.4705, -6.9093, -8.6274],
    },
    "ace": {
        "janus": [7.4309, 2.5493, 4.5276, 4.4117, 4.7299],
        "naive": [7.5852, 1.5224, 4.7669, 4.209, 4.5209],
        "oracle": [8.208, 8.648, 8.9157, 6.3195, 8.0228],
    },
    "ncs": {"janus": [0.9053, 0.2948, 0.5078, 0.6981, 0.6015], "naive": [0.9241, 0.176, 0.5347, 0.666, 0.5752]},
    "forgetting": {"janus": [-1.4886, -1.4988, 0.0102], "naive": [-1.3343, -1.5676, 0.2333]},
    "gain": 0.0509,
    "forgetting_drop": 0.956,
    "page_hinkley_alarms": 597,
}
_RESAMPLES = 2000


def benchmark(seeds: int) -> dict[str, Any]:
    readings = {name: summarise(run_study(range(seeds), each)) for name, each in tracked(READINGS.items(), "JANUS")}
    headline = readings["flat"]
    return {
        "seeds": seeds,
        "ncs": headline["ncs"]["janus"][-1]["mean"],
        "changes_found": headline["detection"]["all"]["changes_found"]["mean"],
        "false_alarms_per_episode": headline["detection"]["all"]["false_alarms_per_episode"]["mean"],
        "concentrations": READINGS,
        "readings": readings,
        "paper": PAPER,
    }


def estimate(*samples: Array, statistic: Callable[..., Array] = np.asarray) -> dict[str, float]:
    """A statistic of the samples' means, with its 95% bootstrap interval. The seeds are resampled, in pairs."""

    def of_means(*resampled: Array, axis: int = 0) -> Array:
        return statistic(*(each.mean(axis) for each in resampled))

    # A ratio whose denominator is zero, such as the drop in forgetting where nothing is forgotten, gives NaN.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        low, high = stats.bootstrap(
            samples, of_means, n_resamples=_RESAMPLES, paired=True, method="percentile", rng=np.random.default_rng(0)
        ).confidence_interval
        value = of_means(*samples)
    return {name: round(float(each), 5) for name, each in {"mean": value, "low": low, "high": high}.items()}


def summarise(study: Study) -> dict[str, Any]:
    """Lists by regime end with the average over the regimes."""
    means = {name: returns.mean(2) for name, returns in study.returns.items()}
    ace = {name: means[name] - means["random"] for name in (*LEARNERS, "oracle")}
    finals = {name: returns.mean(1) for name, returns in study.final_returns.items()}
    lost = {name: means[name][:, 0] - finals[name] for name in LEARNERS}
    overall = [means[name].mean(1) for name in LEARNERS]
    alarms = study.curves["alarms"]["janus"].sum(1)
    return {
        "returns": {name: _by_regime(values) for name, values in means.items()},
        "return_deviations": {name: each.std(2).mean(0).round(4).tolist() for name, each in study.returns.items()},
        "ace": {name: _by_regime(values) for name, values in ace.items()},
        "ncs": {name: _ncs(ace[name], ace["oracle"]) for name in LEARNERS},
        "forgetting": {name: list(map(estimate, (means[name][:, 0], finals[name], lost[name]))) for name in LEARNERS},
        "gain": estimate(*overall, statistic=lambda janus, naive: (janus - naive) / np.abs(naive)),
        "forgetting_drop": estimate(*lost.values(), statistic=lambda janus, naive: 1 - janus / naive),
        "page_hinkley_alarms": estimate(alarms),
        "page_hinkley_alarms_per_episode": estimate(alarms / (REGIMES * EPISODES)),
        "detection": _detection(study),
        "curves": {
            figure: {name: _curve(values) for name, values in curves.items()} for figure, curves in study.curves.items()
        },
    }


def _by_regime(values: Array) -> list[dict[str, float]]:
    return [estimate(column) for column in (*values.T, values.mean(1))]


def _ncs(learned: Array, oracle: Array) -> list[dict[str, float]]:
    """Ratios of means over the seeds, since one seed's oracle may barely beat chance. Then their mean."""

    def mean_ratio(*aces: Array) -> Array:
        return np.asarray(np.mean(np.divide(aces[:REGIMES], aces[REGIMES:]), 0))

    regimes = [estimate(*pair, statistic=np.divide) for pair in zip(learned.T, oracle.T, strict=True)]
    return [*regimes, estimate(*learned.T, *oracle.T, statistic=mean_ratio)]


def _curve(values: Array) -> dict[str, Sequence[float]]:
    points = [estimate(column) for column in values.T]
    return {part: [round(point[part], 3) for point in points] for part in ("mean", "low", "high")}


def _detection(study: Study) -> dict[str, Any]:
    detections = [
        detect_change(policies[regime], slips[regime], slips[regime + 1], np.random.default_rng([seed, 3, regime]))
        for seed, (policies, slips) in enumerate(zip(study.policies, study.slips, strict=True))
        for regime in range(REGIMES - 1)
    ]
    figures = {
        name: np.array([each[name] for each in detections]).reshape(-1, REGIMES - 1, 2) for name in detections[0]
    }
    return {
        name: dict(zip(("changes_found", "false_alarms_per_episode"), map(estimate, values.mean(1).T), strict=True))
        for name, values in figures.items()
    }
