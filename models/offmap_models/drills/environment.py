"""Trying a calibrated model as it is, in an environment with and without faults. Nothing is fitted."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import islice, tee
from typing import Any

import numpy as np

from offmap.errors import InputError
from offmap.spaces import Array
from offmap_models.common.progress import tracked
from offmap_models.common.user_code import resolve
from offmap_models.drills.catches import (
    Catches,
    FalseHalts,
    catches,
    caught_text,
    false_halts,
    false_halts_allowed,
    figure,
    table,
)
from offmap_models.drills.faults.environments import FAULTS, GRADED_FAULTS, Fault, OwnFault, measure_spreads
from offmap_models.drills.playing import Env, Policy, play
from offmap_models.drills.trials import Trial, firings, first_halt, trial
from offmap_models.monitoring.detector import Detector

_ATTEMPTS_AN_EPISODE = 5
_SAMPLE_EPISODES = 5
_LONGEST_DELAY = 1000


@dataclass(frozen=True)
class Outcome:
    """`terminations` has an entry for each episode that the environment ended, under "nominal" and under each fault:
    the steps from the first halt to the end, or None without a halt. After a fault, only halts from its onset count.
    """

    nominal: FalseHalts
    novelties: Mapping[str, Catches | None]
    terminations: Mapping[str, list[int | None]] = field(default_factory=dict)

    def as_text(self) -> str:
        header = ["Novelty", "Episodes", "Caught (interval)", "Delay", "with misses", "Halted before onset"]
        header += ["Terminated", "Halted first", "Steps ahead"]
        halts, allowed = self.nominal.false_halts, self.nominal.false_halts_allowed
        text = f"false halts: {halts} of {self.nominal.nominal_episodes} nominal episodes"
        if allowed is not None:
            text += f" (its budget explains up to {allowed})"
            text += "" if halts <= allowed else ": these episodes are unlike the calibration's in policy or length"
        if ended := self.terminations.get("nominal"):
            halted = sum(ahead is not None for ahead in ended)
            text = f"{len(ended)} nominal episodes terminated, and {halted} of them were halted\n{text}"
        return table(header, map(self._line, self.novelties)) + text

    def _line(self, name: str) -> list[object]:
        if (result := self.novelties[name]) is None:
            return [name, "0", "never took effect", *"------"]
        ended, delays = self.terminations.get(name, []), map(figure, (result.delay, result.charged_delay))
        ahead = sorted(steps for steps in ended if steps)
        warning = f"{np.median(ahead):g} ({ahead[0]}-{ahead[-1]})" if ahead else "-"
        return [name, result.episodes, caught_text(result), *delays, result.early, len(ended), len(ahead), warning]


@dataclass(frozen=True)
class Drill:
    """A halt is only counted, so each episode runs to its end, or to `max_steps`."""

    detector: Detector
    policy: Callable[[Env, int], Policy]
    window: int
    max_steps: int | None
    seed: int
    h: Callable[[Any, Any], Array] | None = None

    def run(self, env: Env, novel: Mapping[str, Env | Callable[[], Env]], episodes: int, nominal: int) -> Outcome:
        """A novelty that is given as a function gets a new environment for each episode."""
        false, ended = self._nominal(env, nominal)
        results = {name: self._novel(name, each, episodes) for name, each in novel.items()}
        terminations = {"nominal": ended} | {name: result[1] for name, result in results.items()}
        return Outcome(false, {name: result[0] for name, result in results.items()}, terminations)

    def trials(self, name: str, source: Env | Callable[[], Env], count: int) -> Iterator[Trial]:
        """Their seeds depend on the name, and not on the model."""
        policy_seed, *seeds = np.random.SeedSequence([self.seed, zlib.crc32(name.encode())]).generate_state(count + 1)

        def one(env: Env, policy: Policy, seed: int) -> Trial:
            return trial(env, policy, self.detector.model.spaces, seed, max_steps=self.max_steps, h=self.h)

        if callable(source):
            for seed in map(int, seeds):
                with source() as env:
                    yield one(env, self.policy(env, seed), seed)
        else:
            policy = self.policy(source, int(policy_seed))
            yield from (one(source, policy, int(seed)) for seed in seeds)

    def _scored(self, name: str, trials: Iterable[Trial], count: int) -> Iterator[tuple[Trial, Array]]:
        played, scored = tee(trials)
        return tracked(zip(played, firings(self.detector, scored), strict=True), name, count)

    def _nominal(self, env: Env, episodes: int) -> tuple[FalseHalts, list[int | None]]:
        fired, ended = [], []
        for each, rows in self._scored("nominal", self.trials("nominal", env, episodes), episodes):
            fired.append(rows)
            ended += [_steps_ahead(rows)] if each.terminated else []
        calibration = self.detector.model.calibrations.get(self.detector.source)
        rate = calibration and self.detector.rule == "cusum" and calibration.thresholds.budget.false_halt_rate
        allowed = false_halts_allowed(episodes, calibration.thresholds.blocks, rate) if calibration and rate else None
        return false_halts(fired, allowed), ended

    def _novel(self, name: str, env: Env | Callable[[], Env], episodes: int) -> tuple[Catches | None, list[int | None]]:
        """Episodes in which the novelty changes nothing do not count. If it never does, there is no result."""
        shown = (each for each in self.trials(name, env, _ATTEMPTS_AN_EPISODE * episodes) if each.onset is not None)
        halts, onsets, ended = [], [], []
        for each, rows in self._scored(name, islice(shown, episodes), episodes):
            halts.append(first_halt(rows))
            onsets.append(each.onset or 0)
            ended += [_steps_ahead(rows[each.onset :])] if each.terminated else []
        return catches(halts, onsets, self.window) if onsets else None, ended


def _steps_ahead(fired: Array) -> int | None:
    halt = first_halt(fired)
    return None if halt is None else len(fired) - 1 - halt


def faulty(
    drill: Drill, env: Env, make_env: Callable[[], Env], names: Sequence[str], onset: int | None
) -> dict[str, Env | Callable[[], Env]]:
    """`env` under each fault named, or under all that apply. Only sensors that the model watches fail."""
    own = {name: resolve(name) for name in names if ":" in name}
    wanted = names or [*FAULTS, *GRADED_FAULTS]
    kinds = {label: kind for name in wanted if name not in own for label, kind in _parse(name).items()}
    if onset and drill.max_steps and onset > drill.max_steps:
        raise InputError(f"the onset ({onset}) must come before the episode's end ({drill.max_steps} steps)")
    model, policy = drill.detector.model, drill.policy(env, drill.seed)
    runs = [[deepcopy(row[1]) for row in play(env, policy, seed, drill.max_steps)] for seed in range(_SAMPLE_EPISODES)]
    model.spaces.pack(runs[0][0], env.action_space.sample(), taker=f"model {model.name}")
    spreads = measure_spreads(env, [observation for run in runs for observation in run])
    if len(spreads) > 1:
        spreads = {name: spread for name, spread in spreads.items() if name in model.spaces.observations}
    start = onset or max(1, int(np.median([len(run) for run in runs])) // 3)
    faults = {name: kind(env, start, spreads, strength=strength) for name, (kind, strength) in kinds.items()}
    if names and (unfit := [name for name, fault in faults.items() if not fault.applies()]):
        raise InputError(f"the model watches no sensor or motor that the fault {unfit[0]} could strike")

    def struck(name: str) -> Callable[[], Env]:
        return lambda: OwnFault(make_env(), start, own[name])

    return {**{name: each for name, each in faults.items() if each.applies()}, **{name: struck(name) for name in own}}


def _parse(name: str) -> dict[str, tuple[type[Fault], float]]:
    """`motor` is that fault in each of its usual strengths, and `motor=0.6` in one."""
    if name in FAULTS:
        return {name: (FAULTS[name], 1)}
    base, has_strength, text = name.partition("=")
    if base not in GRADED_FAULTS:
        known = ", ".join([*FAULTS, *(f"{each}[=STRENGTH]" for each in GRADED_FAULTS)])
        raise InputError(f"unknown fault {name}: use {known} or module:function")
    kind, strengths = GRADED_FAULTS[base]
    if has_strength:
        strength = math.nan
        with suppress(ValueError):
            strength = float(text)
        if not math.isfinite(strength):
            raise InputError(f"the strength of the fault {name} is not a number")
        if base == "delay" and not (strength.is_integer() and 1 <= strength <= _LONGEST_DELAY):
            raise InputError(f"the fault {name} needs a whole number of steps, from 1 to {_LONGEST_DELAY}")
        strengths = (strength,)
    return {f"{base}={strength:g}": (kind, strength) for strength in strengths}
