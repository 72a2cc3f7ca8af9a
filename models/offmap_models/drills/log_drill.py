"""What a model catches of the faults that are staged in copies of nominal episodes, and how soon."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import NamedTuple
from zlib import crc32

import numpy as np

from offmap.protocol.finding import Finding
from offmap.protocol.step_data import as_sent
from offmap.spaces import Array, Steps
from offmap_models.common.threads import threaded
from offmap_models.drills.faults.joints import offset
from offmap_models.drills.faults.staging import Fault, Stage, Staged
from offmap_models.monitoring.detector import Detector
from offmap_models.monitoring.episode_batches import EpisodeCursor, run_batched
from offmap_models.scores.features import feature_names

_GROUP_BYTES = 256 << 20
_WIDTH, _FRAMES_AT_ONCE = 128, 6
# Pictures are slow, so a stored trial with them ends this far past a limit.
_FOLLOWED_WITH_IMAGES = 2.5
_OFFSET_SHARES = 2.0 ** np.arange(-10, 5)
_OFFSET_TRIALS, _OFFSET_MISSES = 5, 1


class HeldOut(NamedTuple):
    """A detector, and nominal episodes that it was not fitted on."""

    detector: Detector
    episodes: Sequence[Steps]


class Trial(NamedTuple):
    """`delay` is in steps from the onset. It is None for a miss, and for an episode that was halted before it."""

    delay: int | None
    finding: Finding | None = None
    named: bool = False
    placed: bool | None = None
    struck: str | None = None
    """The feature that the fault was staged in."""
    peaks: Array | None = None
    """Each statistic's, from the onset on. None if the episode was halted before it."""

    @property
    def spoiled(self) -> bool:
        return self.peaks is None


@dataclass
class Drill:
    """`smallest` holds each feature's least offset that is caught, in its own units, or None if none was."""

    rate: float | None
    episodes: int = 0
    rows: int = 0
    false_halts: int = 0
    trials: dict[str, list[Trial]] = field(default_factory=dict)
    smallest: dict[str, float | None] = field(default_factory=dict)

    def caught(self) -> dict[str, float]:
        """The share of each fault's trials."""
        return {name: float(np.mean([trial.delay is not None for trial in own])) for name, own in self.trials.items()}

    def peaks(self, statistics: int) -> dict[str, Array]:
        """As a calibration keeps them. A trial whose episode was halted before its onset has none, and is a miss."""
        none = np.zeros(statistics)
        return {
            name: np.array([none if each.peaks is None else each.peaks for each in own], np.float32)
            for name, own in self.trials.items()
        }


def stage_faults(
    stage: Stage, steps: Steps, faults: Mapping[str, Fault], repeats: int, seed: Sequence[int]
) -> list[tuple[str, Staged]]:
    """Each fault has its own random numbers, so that it strikes alike whichever others are staged."""
    rngs = {name: np.random.default_rng([*seed, crc32(name.encode())]) for name in faults}
    made = ((name, fault(stage, steps, rngs[name])) for name, fault in faults.items() for _ in range(repeats))
    return [(name, staged) for name, staged in made if staged]


def drill(
    held_out: Sequence[HeldOut],
    stage: Stage,
    faults: Mapping[str, Fault],
    repeats: int = 1,
    seed: int = 0,
    stored: bool = False,
) -> Drill:
    """A drill that is `stored` scores each trial past its halt, so that its result is known under other limits too."""
    result, by_fault = Drill(stage.spaces.rate), {name: list[Trial]() for name in faults}
    groups = [(detector, group) for detector, episodes in held_out for group in _groups(episodes, 2 * repeats)]
    firsts = list(accumulate((len(group) for _, group in groups), initial=0))
    images = any(key.kind == "image" for key in stage.spaces.observations.values())
    followed_to = (_FOLLOWED_WITH_IMAGES if images else np.inf) if stored else 0

    def run(number: int) -> tuple[list[int | None], list[tuple[str, Trial]]]:
        detector, group = groups[number][0], list(map(np.ascontiguousarray, groups[number][1]))
        staged = [
            stage_faults(stage, steps, faults, repeats, [seed, i]) for i, steps in enumerate(group, firsts[number])
        ]
        halted, trials = run_trials(detector, group, [[each for _, each in own] for own in staged], True, followed_to)
        return halted, list(zip((name for own in staged for name, _ in own), trials, strict=True))

    for halted, trials in threaded(run, range(len(groups)), "drilling"):
        for name, trial in trials:
            by_fault[name].append(trial)
        result.false_halts += sum(row is not None for row in halted)
    result.episodes, result.rows = firsts[-1], sum(len(steps) for _, group in groups for steps in group)
    result.trials = {name: trials for name, trials in by_fault.items() if trials}
    return result


def smallest_offsets(held_out: Sequence[HeldOut], stage: Stage, seed: int = 0) -> dict[str, float | None]:
    """By bisection over sizes that double, for all features at once."""
    detector, episodes = held_out[0]
    episodes = [steps[: 6 * stage.window(steps)] for steps in episodes[: 2 * _OFFSET_TRIALS] if len(steps) >= 6]
    halted, _ = run_trials(detector, episodes, [[] for _ in episodes])
    if not (clean := [steps for steps, row in zip(episodes, halted, strict=True) if row is None]):
        return {}
    low, high = np.zeros(len(stage.features), int), np.full(len(stage.features), len(_OFFSET_SHARES))
    while len(searching := np.flatnonzero(low < high)):
        middle, misses = (low + high) // 2, np.zeros(len(low), int)
        for attempt in range(_OFFSET_TRIALS):
            steps = clean[attempt % len(clean)]
            staged = [
                offset(
                    stage, steps, np.random.default_rng([seed, attempt]), stage.features[i], _OFFSET_SHARES[middle[i]]
                )
                for i in searching
            ]
            misses[searching] += [trial.delay is None for trial in run_trials(detector, [steps], [staged], False)[1]]
        seen = misses <= _OFFSET_MISSES
        high[searching], low[searching] = (
            np.where(seen, middle, high)[searching],
            np.where(seen, low, middle + 1)[searching],
        )
    names = feature_names(stage.spaces)
    return {
        names[feature]: float(_OFFSET_SHARES[level] * stage.spreads[feature]) if level < len(_OFFSET_SHARES) else None
        for feature, level in zip(stage.features, high, strict=True)
    }


def run_trials(
    detector: Detector,
    episodes: Sequence[Steps],
    staged: Sequence[Sequence[Staged]],
    explain: bool = True,
    followed_to: float = 0,
) -> tuple[list[int | None], list[Trial]]:
    """The row of each episode's first false halt, and the trial of each of its staged faults.

    An episode is scored once, and each fault from the state at its onset.
    """
    wanted = {(number, each.onset) for number, own in enumerate(staged) for each in own}
    halts, states, _ = _first_halts(detector, [([steps], 0, detector.initial_state()) for steps in episodes], wanted)
    listed = [(number, each) for number, own in enumerate(staged) for each in own]
    reached = [i for i, (number, each) in enumerate(listed) if (halts[number] is None or halts[number] >= each.onset)]  # type: ignore[operator]
    starts = [
        (_sent(detector, each), each.onset, states[number, each.onset]) for number, each in (listed[i] for i in reached)
    ]
    caught, before, ratios = _first_halts(detector, starts, set(), followed_to)
    trials = [Trial(None, struck=fault.feature) for _, fault in listed]
    for number, (index, row) in enumerate(zip(reached, caught, strict=True)):
        fault, trial = listed[index][1], Trial(None)
        if row is not None:
            step = fault.steps[row - fault.onset :][:1]
            finding = detector.explain(before[number, row][None], step, row).finding if explain else None
            trial = Trial(row - fault.onset, finding, *_blame(fault, finding))
        trials[index] = trial._replace(struck=fault.feature, peaks=ratios[number] * detector.limits)
    return halts, trials


def _sent(detector: Detector, fault: Staged) -> Iterable[Steps]:
    spaces, steps = detector.model.spaces, fault.steps
    if fault.key not in spaces.cameras:
        return [steps]
    return (as_sent(spaces, steps[start : start + _FRAMES_AT_ONCE]) for start in range(0, len(steps), _FRAMES_AT_ONCE))


def _blame(fault: Staged, finding: Finding | None) -> tuple[bool, bool | None]:
    """Whether the finding names what failed, and whether its place, if both have one, lies in the changed region."""
    named = finding is not None and finding.key == fault.key and finding.feature == fault.feature
    named = named and finding is not None and fault.kind in (None, finding.kind)
    if finding is None or finding.pixel is None or fault.region is None:
        return named, None
    return named, named and bool(fault.region[finding.pixel[::-1]])


def _first_halts(
    detector: Detector,
    starts: Sequence[tuple[Iterable[Steps], int, Array]],
    wanted: set[tuple[int, int]],
    followed_to: float = 0,
) -> tuple[list[int | None], dict[tuple[int, int], Array], Array]:
    """From (pieces, row, state). Also the states before the `wanted` (number, row), and before each first halt.

    Last, each statistic's highest ratio to its limit. After a halt, scoring goes on until one passes `followed_to`.
    """
    halts: list[int | None] = [None] * len(starts)
    kept, ratios, done = {}, np.zeros((len(starts), len(detector.limits))), np.zeros(len(starts), bool)

    # The last column of each state is its episode's number.
    def step(numbered: Array, steps: Steps, rows: Array) -> tuple[Array, dict[str, Array]]:
        numbers = numbered[:, -1].astype(int)
        if not len(live := np.flatnonzero(~done[numbers])):
            return numbered, {}
        decided = detector.step(numbered[live, :-1], steps[live], rows[live])
        if decided.ratios is not None:
            ratios[numbers[live]] = np.fmax(ratios[numbers[live]], decided.ratios)
        for index, fired in zip(live, (decided.fired | decided.invalid).tolist(), strict=True):
            number, row = int(numbers[index]), int(rows[index])
            if halts[number] is None and (fired or (number, row) in wanted):
                kept[number, row], halts[number] = numbered[index, :-1].copy(), row if fired else None
            done[number] = halts[number] is not None and ratios[number].max(initial=0) >= followed_to
        numbered[live, :-1] = decided.states
        return numbered, {}

    def until_done(number: int, pieces: Iterator[Steps]) -> Iterator[Steps]:
        while not done[number] and (piece := next(pieces, None)) is not None:
            yield piece

    cursors = (
        EpisodeCursor(until_done(i, iter(pieces)), np.append(state, np.float32(i)), row)
        for i, (pieces, row, state) in enumerate(starts)
    )
    width = int(np.clip(_GROUP_BYTES // (32 * detector.dtype.itemsize), 4, _WIDTH))
    for _ in run_batched(step, cursors, width):
        pass
    return halts, kept, ratios


def _groups(episodes: Iterable[Steps], copies: int) -> Iterator[list[Steps]]:
    """As many episodes at a time as fit in memory with their faulty copies."""
    remaining = iter(episodes)
    for first in remaining:
        yield [first, *islice(remaining, min(_WIDTH, _GROUP_BYTES // (copies * first.nbytes)))]
