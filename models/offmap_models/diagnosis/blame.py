"""Which score made a rule fire, and its figures."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from offmap.spaces import Array
from offmap_models.detection.calibrated_rule import CalibratedRule
from offmap_models.detection.rules import PageHinkleyRule, PPMare, Rule

# Noise raises all patches about alike. One strange object raises its own far more than the others.
_EVEN_RATIO = 10


class Blame(NamedTuple):
    """The score at fault, and its figures. One that was too *low* is no error, and has no place."""

    channel: str
    detail: str
    is_error: bool = True


def blame(rule: Rule, memory: Array, scores: Mapping[str, float], row: int) -> Blame:
    """For one agent, from all its scores in their order, and the rule's memory after the step."""
    if isinstance(rule, CalibratedRule):
        return _calibrated(rule, memory, scores, row)
    if isinstance(rule, PPMare):
        return Blame("pp_mare", f"is {scores['pp_mare']:.3g}, above the limit of {rule.limit:g}")
    if isinstance(rule, PageHinkleyRule):
        figures = f"(Page-Hinkley {rule.test.statistic(memory[None])[0]:.1f}, threshold {rule.test.threshold:g})"
        return Blame("kl", f"is {scores['kl']:.3g} and has drifted from its mean {figures}")
    return Blame("kl", f"is {scores['kl']:.3g}, above its bound of {scores['kl_bound']:.3g}")


def _calibrated(rule: CalibratedRule, memory: Array, scores: Mapping[str, float], row: int) -> Blame:
    weighted = rule.weighted(memory[None], np.array([list(scores.values())]), np.array([row]))[0]
    culprit, thresholds = _culprit(rule, weighted, scores), rule.thresholds
    name = rule.statistic_specs[culprit].name
    value, usual = scores[name], rule.nominal_highs(row)[name]
    figures = f"(cusum {weighted.max():.1f}, threshold {thresholds.threshold:.1f})"
    if culprit >= rule.memory_size:
        return Blame(name, f"is {value:.3g}, above its limit of {usual:.3g} {figures}")
    kind = thresholds.sums[culprit // len(thresholds.summed)]
    if kind.signal == "level":
        ratio, rising = np.exp(memory[culprit] * np.sign(kind.gain)), kind.gain > 0
        size = f"{ratio:.1f}x" if rising else f"only {ratio:.2f}x"
        return Blame(name, f"has averaged {size} its usual size over about {kind.span} steps {figures}", rising)
    if kind.keep and value < 2 * usual:
        now = f"{value:.3g} against a nominal high of {usual:.3g}"
        return Blame(name, f"has been high for many steps, and is {now} {figures}")
    size = f"{value / usual:.1f}x" if 0 < usual > value / 1000 else "far above"
    return Blame(name, f"is {value:.3g}, {size} its nominal high of {usual:.3g} {figures}")


def _culprit(rule: CalibratedRule, weighted: Array, scores: Mapping[str, float]) -> int:
    """A plain score if one fired, since those name one joint or camera. Otherwise the largest sum, unless that may
    be a side effect of a patch that the model cannot draw.
    """
    thresholds, sums = rule.thresholds, rule.memory_size
    threshold, specs = thresholds.threshold, rule.statistic_specs[:sums]
    if weighted[:sums].max(initial=0) <= threshold < weighted.max() or not sums:
        return sums + int(weighted[sums:].argmax())
    if (plain := weighted[sums:] * [not spec.general for spec in rule.statistic_specs[sums:]]).max(
        initial=0
    ) > threshold:
        return sums + int(plain.argmax())
    rising = np.repeat([kind.gain > 0 for kind in thresholds.sums], len(thresholds.summed))
    of_patches = [bool(spec.key) and spec.side == "post" and spec.statistic in ("worst", "local") for spec in specs]
    undrawable, largest = np.where(rising & of_patches, weighted[:sums], 0), int(weighted[:sums].argmax())
    blamed = specs[largest]
    if blamed.statistic == "least":
        side_effect = scores[f"{blamed.key}.post_worst"] > _EVEN_RATIO * scores[blamed.name]
    else:
        side_effect = blamed.side not in ("post", "linear")
    return int(undrawable.argmax()) if side_effect and undrawable.max() > threshold else largest
