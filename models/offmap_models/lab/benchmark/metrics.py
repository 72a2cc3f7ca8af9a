"""From halts to the published figures. Every interval is at 95%."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from offmap.spaces import Array
from offmap_models.drills.catches import (
    Catches,
    FalseHalts,
    Interval,
    catches,
    false_halts,
    false_halts_allowed,
    mean_interval,
)
from offmap_models.drills.trials import first_halt
from offmap_models.lab.benchmark.methods import methods
from offmap_models.lab.benchmark.paper import published
from offmap_models.lab.benchmark.playing import NOMINAL
from offmap_models.lab.benchmark.scores import Scores
from offmap_models.lab.benchmark.suites import FRESH


@dataclass(frozen=True)
class Row:
    """One method on one novelty. `accuracy` is the share of rows on which firing and being novel agree."""

    env: str
    novelty: str
    arch: str
    method: str
    repeat: int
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
            pairs = list(zip(method.decide(episodes), (episode.novel for episode in episodes), strict=True))
            halts, areas = [first_halt(each.fired) for each, _ in pairs], [auc(d.score[n], usual) for d, n in pairs]
            paper_delay, paper_auc = published(suite.name, novelty, method.name, facts.arch)
            yield Row(
                env=suite.name,
                novelty=novelty,
                arch=facts.arch,
                method=method.name,
                repeat=facts.repeat,
                held_out=novelty in FRESH.get(suite.name, ()),
                catches=catches(halts, [episode.onset for episode in episodes], suite.window),
                nominal=nominal,
                auc=float(np.mean(areas)),
                auc_interval=mean_interval(areas),
                accuracy=float(np.concatenate([each.fired == novel for each, novel in pairs]).mean()),
                microseconds=facts.microseconds[method.source],
                paper_delay=paper_delay,
                paper_auc=paper_auc,
            )
