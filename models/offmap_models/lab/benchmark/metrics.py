"""From halts to the published figures. Every interval is at 95%."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy import stats

from offmap.spaces import Array
from offmap_models.detection.budget import rank
from offmap_models.drills.trials import first_halt
from offmap_models.lab.benchmark.methods import Decided, methods
from offmap_models.lab.benchmark.paper import published
from offmap_models.lab.benchmark.playing import NOMINAL
from offmap_models.lab.benchmark.scores import Scores
from offmap_models.lab.benchmark.suites import DEVELOPMENT

Interval: TypeAlias = tuple[float, float]
_CONFIDENCE_OF_THE_TEST = 0.999


@dataclass(frozen=True)
class Catches:
    """A catch is a first halt from the onset to a window after it. A halt before the onset is a miss, and `early`.

    `delay` is the mean over the catches; `charged_delay` also counts each miss, as a whole window.
    """

    episodes: int
    caught: float
    caught_interval: Interval
    delay: float | None
    delay_interval: Interval | None
    charged_delay: float
    early: int


@dataclass(frozen=True)
class FalseHalts:
    """On fresh nominal episodes. A correct rule halts more than `false_halts_allowed` once in a thousand runs."""

    nominal_episodes: int
    false_halts: int
    false_halts_allowed: int | None
    false_per_episode: float
    false_per_episode_interval: Interval
    false_per_step: float


@dataclass(frozen=True)
class Row:
    """One method on one novelty. `accuracy` is the share of rows on which firing and being novel agree."""

    env: str
    novelty: str
    arch: str
    method: str
    held_out: bool
    catches: Catches
    nominal: FalseHalts
    auc: float
    auc_interval: Interval | None
    accuracy: float
    microseconds: float
    paper_delay: float | None
    paper_auc: float | None


def labeller(rows: Sequence[Row], field: str) -> Callable[[Row], str]:
    """Names a row by one field, and by its model too if some environment has several."""
    several = len({(row.env, row.arch) for row in rows}) > len({row.env for row in rows})
    return lambda row: getattr(row, field) + (f" ({row.arch})" if several else "")


def share_interval(hits: int, trials: int) -> Interval:
    interval = stats.binomtest(hits, trials).proportion_ci(method="exact")
    return float(interval.low), float(interval.high)


def mean_interval(values: Sequence[float]) -> Interval | None:
    """A percentile bootstrap over episodes, so that the interval stays within the range of the values."""
    if len(values) < 2:
        return None
    rng = np.random.default_rng(0)
    low, high = stats.bootstrap([values], np.mean, n_resamples=1000, method="percentile", rng=rng).confidence_interval
    return float(low), float(high)


def catches(halts: Sequence[int | None], onsets: Sequence[int], window: int) -> Catches:
    gaps = [halt - onset for halt, onset in zip(halts, onsets, strict=True) if halt is not None]
    delays, count = [gap for gap in gaps if 0 <= gap <= window], len(onsets)
    return Catches(
        episodes=count,
        caught=len(delays) / count,
        caught_interval=share_interval(len(delays), count),
        delay=float(np.mean(delays)) if delays else None,
        delay_interval=mean_interval(delays),
        charged_delay=(sum(delays) + window * (count - len(delays))) / count,
        early=sum(gap < 0 for gap in gaps),
    )


def false_halts_allowed(episodes: int, maxima: int, rate: float) -> int:
    """A calibration's true rate is Beta distributed, so that its count of false halts is beta-binomial."""
    below = rank(maxima, rate)
    return int(stats.betabinom.ppf(_CONFIDENCE_OF_THE_TEST, episodes, maxima + 1 - below, below))


def false_halts(fired: Sequence[Array], allowed: int | None) -> FalseHalts:
    halted, count = sum(bool(each.any()) for each in fired), len(fired)
    per_step = float(np.concatenate(fired).mean())
    return FalseHalts(count, halted, allowed, halted / count, share_interval(halted, count), per_step)


def auc(novel: Array, nominal: Array) -> float:
    """The chance that a novel score exceeds a nominal one, with ties as a half. `nominal` is sorted."""
    return float((nominal.searchsorted(novel, "left") + nominal.searchsorted(novel, "right")).mean() / 2 / len(nominal))


def evaluate(scores: Scores, rate: float) -> Iterator[Row]:
    facts, suite = scores.facts, scores.facts.suite
    for method in methods(scores, rate):
        fresh = method.decide(scores.groups[NOMINAL])
        allowed = false_halts_allowed(len(fresh), method.maxima, rate) if method.maxima else None
        nominal = false_halts([each.fired for each in fresh], allowed)
        usual = np.sort(np.concatenate([each.score[1:] for each in fresh]))
        for novelty in suite.novelties:
            episodes = scores.groups[novelty]
            pairs: list[tuple[Decided, Array]] = [
                (decided, episode.novel) for decided, episode in zip(method.decide(episodes), episodes, strict=True)
            ]
            halts, areas = [first_halt(each.fired) for each, _ in pairs], [auc(d.score[n], usual) for d, n in pairs]
            paper_delay, paper_auc = published(suite.name, novelty, method.name, facts.arch)
            yield Row(
                env=suite.name,
                novelty=novelty,
                arch=facts.arch,
                method=method.name,
                held_out=suite.env not in DEVELOPMENT,
                catches=catches(halts, [episode.onset for episode in episodes], suite.window),
                nominal=nominal,
                auc=float(np.mean(areas)),
                auc_interval=mean_interval(areas),
                accuracy=float(np.concatenate([each.fired == novel for each, novel in pairs]).mean()),
                microseconds=facts.microseconds[method.source],
                paper_delay=paper_delay,
                paper_auc=paper_auc,
            )
