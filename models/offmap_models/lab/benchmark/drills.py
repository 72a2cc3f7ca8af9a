"""Trying a calibrated model as it is, on fresh episodes with and without novelties. Nothing is fitted."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from offmap.errors import InputError
from offmap.spaces import Array
from offmap_models.common.progress import tracked
from offmap_models.drills.env_faults import FAULTS, measure_spreads
from offmap_models.drills.playing import Env, Policy, play
from offmap_models.drills.trials import Trial, firings, first_halt, trial
from offmap_models.lab.benchmark.metrics import Catches, FalseHalts, catches, false_halts, false_halts_allowed
from offmap_models.lab.benchmark.report import caught_text, figure, table
from offmap_models.monitoring.detector import Detector

_ATTEMPTS_AN_EPISODE = 5
_SAMPLE_EPISODES = 5


@dataclass(frozen=True)
class Drill:
    detector: Detector
    policy: Callable[[Env, int], Policy]
    window: int
    max_steps: int | None
    seed: int
    h: Callable[[Any, Any], Array] | None = None

    def _trials(self, name: str, env: Env, count: int) -> Iterator[Trial]:
        policy_seed, *seeds = np.random.SeedSequence([self.seed, zlib.crc32(name.encode())]).generate_state(count + 1)
        one = partial(trial, env, self.policy(env, int(policy_seed)), self.detector.model.spaces)
        return (one(int(seed), self.window, max_steps=self.max_steps, h=self.h) for seed in seeds)

    def nominal(self, env: Env, episodes: int) -> FalseHalts:
        fired = list(tracked(firings(self.detector, self._trials("nominal", env, episodes)), "nominal", episodes))
        calibration = self.detector.model.calibrations.get(self.detector.source)
        rate = calibration and self.detector.rule == "cusum" and calibration.thresholds.budget.false_halt_rate
        allowed = false_halts_allowed(episodes, calibration.thresholds.blocks, rate) if calibration and rate else None
        return false_halts(fired, allowed)

    def novel(self, name: str, env: Env, episodes: int) -> Catches | None:
        """Episodes in which the novelty changes nothing do not count. If it never does, there is no result."""
        onsets = []

        def shown() -> Iterator[Trial]:
            for each in self._trials(name, env, _ATTEMPTS_AN_EPISODE * episodes):
                if each.onset is not None:
                    onsets.append(each.onset)
                    yield each

        halts = list(tracked(map(first_halt, firings(self.detector, islice(shown(), episodes))), name, episodes))
        return catches(halts, onsets, self.window) if onsets else None


def faulty(drill: Drill, env: Env, names: Sequence[str], onset: int | None) -> dict[str, Env]:
    """`env` under each fault named, or under all that apply. Only sensors that the model watches fail."""
    if unknown := [name for name in names if name not in FAULTS]:
        raise InputError(f"unknown fault {unknown[0]}: use {', '.join(FAULTS)}")
    if onset and drill.max_steps and onset > drill.max_steps:
        raise InputError(f"the onset ({onset}) must come before the episode's end ({drill.max_steps} steps)")
    model, policy = drill.detector.model, drill.policy(env, drill.seed)
    runs = [[deepcopy(row[1]) for row in play(env, policy, seed, drill.max_steps)] for seed in range(_SAMPLE_EPISODES)]
    model.spaces.pack(runs[0][0], env.action_space.sample(), taker=f"model {model.name}")
    spreads = measure_spreads(env, [observation for run in runs for observation in run])
    if len(spreads) > 1:
        spreads = {name: spread for name, spread in spreads.items() if name in model.spaces.observations}
    start = onset or max(1, int(np.median([len(run) for run in runs])) // 3)
    faults = {name: FAULTS[name](env, start, spreads) for name in names or FAULTS}
    if unfit := [name for name in names if not faults[name].applies()]:
        raise InputError(f"the model watches no sensor that the fault {unfit[0]} could strike")
    return {name: fault for name, fault in faults.items() if fault.applies()}


@dataclass(frozen=True)
class Outcome:
    nominal: FalseHalts
    novelties: Mapping[str, Catches | None]

    def as_text(self) -> str:
        def line(name: str, result: Catches | None) -> list[object]:
            if result is None:
                return [name, 0, "never took effect", "-", "-", "-"]
            delays = figure(result.delay), figure(result.charged_delay)
            return [name, result.episodes, caught_text(result), *delays, result.early]

        header = ["Novelty", "Episodes", "Caught (interval)", "Delay", "with misses", "Halted before onset"]
        halts, allowed = self.nominal.false_halts, self.nominal.false_halts_allowed
        text = f"false halts: {halts} of {self.nominal.nominal_episodes} nominal episodes"
        if allowed is not None:
            text += f" (its budget explains up to {allowed})"
            text += "" if halts <= allowed else ": these episodes are unlike the calibration's in policy or length"
        return f"{table(header, (line(*entry) for entry in self.novelties.items()))}{text}"
