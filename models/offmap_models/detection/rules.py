"""The halting rules that `--rule` names. A rule's memory of one agent is a short vector, zero at row 0."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Protocol

import msgspec

from offmap.errors import InputError
from offmap.spaces import Array
from offmap_models.detection.calibrated_rule import CalibratedRule
from offmap_models.detection.page_hinkley import MEMORY_SIZE, PageHinkley


class Rule(Protocol):
    name: str
    memory_size: int

    def update(self, memory: Array, scores: Array, rows: Array) -> tuple[Array, Array]:
        """The next memories, and for each agent whether the rule fires."""


def _column(names: Sequence[str], score: str, rule: str, lack: str) -> int:
    if score not in names:
        raise InputError(f"the rule {rule} needs the score {score}, which this model lacks: it has no {lack}")
    return names.index(score)


class KLBound:
    """Zollicoffer et al.'s rule, which has no threshold. At row 0 there is no history to compare with."""

    name = "kl-bound"
    memory_size = 0

    def __init__(self, names: Sequence[str]) -> None:
        self._kl = _column(names, "kl", self.name, "latent state")
        self._bound = _column(names, "kl_bound", self.name, "posterior under an empty history")

    def update(self, memory: Array, scores: Array, rows: Array) -> tuple[Array, Array]:
        return memory, (scores[:, self._kl] > scores[:, self._bound]) & (rows > 0)


class PPMare:
    """A fixed limit on PP-Mare, from row 1 on."""

    memory_size = 0

    def __init__(self, names: Sequence[str], limit: float) -> None:
        self.name = f"pp-mare:{limit:g}"
        self._column = _column(names, "pp_mare", "pp-mare", "decoder")
        self.limit = limit

    def update(self, memory: Array, scores: Array, rows: Array) -> tuple[Array, Array]:
        return memory, (scores[:, self._column] > self.limit) & (rows > 0)


class PageHinkleyRule:
    """JANUS's rule: the Page-Hinkley test on an episode's `kl`, which for a tabular model is -log T(s'|s, a)."""

    memory_size = MEMORY_SIZE

    def __init__(self, names: Sequence[str], test: PageHinkley) -> None:
        usual = asdict(PageHinkley())
        changed = ",".join(f"{name}={value}" for name, value in asdict(test).items() if value != usual[name])
        self.name = f"page-hinkley:{changed}".removesuffix(":")
        self._column = _column(names, "kl", "page-hinkley", "latent state")
        self.test = test

    def update(self, memory: Array, scores: Array, rows: Array) -> tuple[Array, Array]:
        memory = self.test.advance(memory, scores[:, self._column])
        return memory, self.test.signals(memory)


def choose_rule(text: str | None, names: Sequence[str], calibrated: CalibratedRule | None) -> Rule | None:
    """By default the calibrated rule, or none at all for a model without a calibration."""
    name, _, argument = (text or "").partition(":")
    if text is None or (text == CalibratedRule.name and calibrated):
        return calibrated
    if text == CalibratedRule.name:
        raise InputError("the rule cusum needs a calibration: run `offmap calibrate`")
    if text == KLBound.name:
        return KLBound(names)
    if name == "pp-mare":
        return PPMare(names, _positive(argument, "pp-mare:THRESHOLD"))
    if name == "page-hinkley":
        return PageHinkleyRule(names, _page_hinkley(argument))
    raise InputError(f"unknown rule {text!r}: use cusum, kl-bound, pp-mare:THRESHOLD or page-hinkley[:THRESHOLD]")


def _page_hinkley(text: str) -> PageHinkley:
    """From `NAME=VALUE,...`, in which a bare value is the threshold."""
    known = asdict(PageHinkley())
    form = f"write the rule as page-hinkley:THRESHOLD or page-hinkley:NAME=VALUE,... with {', '.join(known)}"
    pairs = [part.rpartition("=") for part in text.split(",") if part]
    settings = {name.strip() or "threshold": value.strip() for name, _, value in pairs}
    if len(settings) < len(pairs) or settings.keys() - known.keys():
        raise InputError(form)
    try:
        return msgspec.convert({name: type(known[name])(value) for name, value in settings.items()}, PageHinkley)
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"{form} ({error})") from error


def _positive(text: str, form: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise InputError(f"write the rule as {form}, with a positive number")
    return value
