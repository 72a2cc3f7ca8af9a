"""Playing episodes in memory, and measuring how a detector does on them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from offmap.spaces import Array, Spaces, Steps
from offmap_models.drills.playing import Env, Policy, play
from offmap_models.monitoring.detector import Detector
from offmap_models.monitoring.episode_batches import EpisodeCursor, run_batched


@dataclass(frozen=True)
class Trial:
    """An episode, and the first row in which its novelty shows, if any does."""

    steps: Steps
    onset: int | None
    terminated: bool = False
    """Whether the environment ended it, and did not call that a success."""
    struck: tuple[str, int] | None = None
    """As in `Fault`."""


def trial(
    env: Env,
    policy: Policy,
    spaces: Spaces,
    seed: int,
    window: int | None = None,
    *,
    max_steps: int | None = None,
    h: Callable[[Any, Any], Array] | None = None,
) -> Trial:
    """The episode is cut `window` rows after the onset, which the environment reports as `info["novel"]`."""
    packed: list[bytes] = []
    onset, h_size = None, 0
    for row, (action, observation, info) in enumerate(play(env, policy, seed, max_steps)):
        own = h(observation, action) if h else None
        h_size = 0 if own is None else own.size
        packed.append(spaces.pack(observation, action, own, h_size=h_size).tobytes())
        onset = row if onset is None and info.get("novel") else onset
        if onset is not None and row - onset == window:
            break
    terminated = bool(info.get("terminated")) and not info.get("is_success")
    return Trial(np.frombuffer(b"".join(packed), spaces.dtype(h_size)), onset, terminated, info.get("struck"))


def firings(detector: Detector, trials: Iterable[Trial]) -> Iterator[Array]:
    """For each trial, the rows in which it would be halted."""

    def step(states: Array, steps: Steps, rows: Array) -> tuple[Array, dict[str, Array]]:
        decided = detector.step(states, steps, rows)
        return decided.states, {"halts": decided.fired | decided.invalid}

    for result in run_batched(step, (EpisodeCursor(iter([each.steps]), detector.initial_state()) for each in trials)):
        yield result["halts"]


def first_halt(fired: Array) -> int | None:
    return int(fired.argmax()) if fired.any() else None


def first_halts(detector: Detector, trials: Iterable[Trial]) -> Iterator[int | None]:
    return map(first_halt, firings(detector, trials))


def delays(trials: Iterable[Trial], halts: Iterable[int | None], window: int) -> list[int]:
    """Rows from onset to halt, for each trial that was caught. A halt before the onset is no catch."""
    return [
        halt - each.onset
        for each, halt in zip(trials, halts, strict=True)
        if halt is not None and each.onset is not None and 0 <= halt - each.onset <= window
    ]
