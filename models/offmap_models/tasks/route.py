"""Following an attempt through the stages. Each score is near 1 at the most that good attempts showed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from offmap.spaces import Array
from offmap_models.common.compiled import Floats1, Floats2, Floats3, Ints1, compiled, floats
from offmap_models.tasks.stages import TAIL, Stages

SCORES = ("no_progress", "skipped", "off_course", "out_of_range")
TOP = 0.98
"""The quantile of the good attempts that counts as their most, so that a rare odd one blinds nothing."""
# In units of a feature's spread. A move of this size beyond where the attempt has been in its stage is progress.
_NEW_GROUND = 0.3
# One move of that size over old ground may be a robot that comes to rest.
_FEWEST_SWINGS = 2
# Margins on what good attempts showed: as a share of an attempt's length, a distance, and a share of the range.
_PAUSE_MARGIN, _DISTANCE_MARGIN, _RANGE_MARGIN = 0.1, 1.0, 0.04
# Margins are wide with this few attempts, and a range's edge is judged by at most this many of the outermost.
_FEW_ATTEMPTS, _OUTERMOST = 8, 5
_AVERAGED_SHARE = 0.04

_STAGE, _PAUSE, _DISTANCE, _BEYOND, _SWINGS, _SWINGING, _SCALARS = range(7)
_BY_STAGE, _BY_FEATURE = 4, 3


class Usual(NamedTuple):
    """For each stage, the longest `pauses` and the widest `misses` of its mean. For each feature, [low side, high
    side] of the `edges` that few attempts pass, and of the `leeways` beyond. `distance` holds the largest distance from
    every stage, and the gain of its average.
    """

    pauses: Array
    misses: Array
    edges: Array
    leeways: Array
    distance: Array


class Cause(NamedTuple):
    """A finding whose feature is a number. It began `steps` ago."""

    kind: str
    feature: int | None = None
    observed: float | None = None
    expected: float | None = None
    steps: int = 1


class Route:
    def __init__(self, stages: Stages, usual: Usual) -> None:
        self.stages, self.usual = stages, usual
        self._count, self._width = stages.means.shape
        self.state_size: int = _SCALARS + _BY_STAGE * self._count + _BY_FEATURE * self._width

    @classmethod
    def fit(cls, stages: Stages, attempts: Sequence[Array]) -> "Route":
        count, length = len(stages.means), np.median([len(attempt) for attempt in attempts])
        sides = np.array([(-each.min(0), each.max(0)) for each in attempts])[:, :, stages.features]
        edges, tops = np.quantile(sides, [max(0.9, 1 - _OUTERMOST / len(attempts)), 1], axis=0)
        # Few attempts show little of how far the next one may go.
        leeways = tops - edges + max(_RANGE_MARGIN, _FEW_ATTEMPTS / len(attempts)) * (tops.sum(0) + stages.spread)
        gain = min(1, 1 / (_AVERAGED_SHARE * length))
        raw = cls(stages, Usual(*map(floats, (np.ones(count), np.ones(count), edges, leeways, (1, gain)))))
        pauses, misses, distances = np.zeros((len(attempts), count)), [], []
        for own, attempt in zip(pauses, attempts, strict=True):
            scores, reached, state = raw.play(attempt)
            np.maximum.at(own, reached, scores[:, 0])
            misses.append(raw._parts(state)[1][1] * (np.arange(count) <= reached[-1]))
            distances.append(scores[:, 2].max())
        # An attempt may pause on either side of the line between two stages.
        beside = np.pad(pauses, ((0, 0), (1, 1)))
        pauses = np.max([beside[:, :-2], pauses, beside[:, 2:]], axis=0)
        few = 1 + _FEW_ATTEMPTS / len(attempts)
        usual = raw.usual._replace(
            pauses=floats(np.quantile(pauses, TOP, axis=0) + _PAUSE_MARGIN * length),
            misses=floats(np.quantile(misses, TOP, axis=0) + few * _DISTANCE_MARGIN),
            distance=floats((np.quantile(distances, TOP) + few * _DISTANCE_MARGIN, gain)),
        )
        return cls(stages, usual)

    def fits(self, readings: int) -> bool:
        """Compiled code does not check its indices."""
        count, width, features = self._count, self._width, self.stages.features
        shapes = [(width,)] * 3 + [(count, width), (count, width, width)] + [(count,)] * 3 + [(2, width)] * 2 + [(2,)]
        return [each.shape for each in (*self.stages, *self.usual)] == shapes and set(features) <= set(range(readings))

    def advance(self, states: Array, start: int, agents: Array, readings: Array) -> tuple[Array, Array]:
        """Row by row, the scores and the stage reached. Each row moves on `states[agents[row], start:]` in place."""
        scores, reached = np.empty((len(agents), len(SCORES)), np.float32), np.empty(len(agents), np.int64)
        _advance(states, start, agents, readings, *self.stages, *self.usual, TAIL, scores, reached)
        return scores, reached

    def play(self, readings: Array) -> tuple[Array, Array, Array]:
        """As `advance` for one attempt, and the state after it."""
        state = np.zeros((1, self.state_size), np.float32)
        return *self.advance(state, 0, np.zeros(len(readings), np.int64), readings), state[0]

    def _parts(self, state: Array) -> tuple[int, Array]:
        by_stage = state[_SCALARS : _SCALARS + _BY_STAGE * self._count].reshape(_BY_STAGE, -1)
        return int(state[_STAGE]), by_stage

    def cause(self, score: str, state: Array, readings: Array) -> Cause:
        """Why a score is high, from the state after these readings."""
        (features, centre, spread, means, whiteners, _), usual = self.stages, self.usual
        stage, (_, nearest, worst, values) = self._parts(state)
        own = readings[features]
        if score == "no_progress":
            pause, swinging = int(state[_PAUSE]), int(features[int(state[_SWINGING])])
            if state[_SWINGS] < _FEWEST_SWINGS:
                return Cause(score, expected=float(usual.pauses[stage]), steps=pause)
            return Cause("circling", swinging, float(readings[swinging]), float(usual.pauses[stage]), pause)
        if score == "skipped":
            # The first stage that was missed: the later ones were only hurried through.
            stage = int(np.argmax(np.minimum(nearest / usual.misses, 1)[: stage - 1]))
            index, observed = int(worst[stage]), values[stage]
        else:
            beyond = ((np.array([-own, own]) - usual.edges) / usual.leeways).max(0)
            errors = (own - centre) / spread - means[stage]
            shares = errors * (errors @ whiteners[stage].T @ whiteners[stage])
            index = int(np.argmax(beyond if score == "out_of_range" else shares))
            score, observed = "off_course", own[index]
        return Cause(score, int(features[index]), float(observed), float((centre + spread * means[stage])[index]))


@compiled
def _advance(
    states: Floats2,
    start: int,
    agents: Ints1,
    readings: Floats2,
    features: Ints1,
    centre: Floats1,
    spread: Floats1,
    means: Floats2,
    whiteners: Floats3,
    sizes: Floats1,
    pauses: Floats1,
    misses: Floats1,
    edges: Floats2,
    leeways: Floats2,
    distance: Floats1,
    tail: float,
    scores: Floats2,
    reached: Ints1,
) -> None:
    count, width = means.shape
    pose, errors = np.empty(width, np.float32), np.empty(width, np.float32)
    for row in range(len(agents)):
        state = states[agents[row], start:]
        # For each stage: the cost of the cheapest way to it, the nearest approach, and that one's worst feature.
        costs, nearest = state[_SCALARS:], state[_SCALARS + count :]
        worst, values = nearest[count:], nearest[2 * count :]
        # For each feature: the ground covered in this stage, and the pose after the last such move.
        low = values[count:]
        high, anchor = low[width:], low[2 * width :]
        first, stage, beyond = state[_PAUSE] == 0, int(state[_STAGE]), 0.0
        for index in range(width):
            value = readings[row, features[index]]
            pose[index] = min(max((value - centre[index]) / spread[index], -1e6), 1e6)
            beyond = max(beyond, (-value - edges[0, index]) / leeways[0, index])
            beyond = max(beyond, (value - edges[1, index]) / leeways[1, index])

        best, closest = count - 1, math.inf
        for each in range(count - 1, -1, -1):
            for index in range(width):
                errors[index] = pose[index] - means[each, index]
            squares = np.float32(0)
            for axis in range(width):
                error = np.float32(0)
                for index in range(width):
                    error += whiteners[each, axis, index] * errors[index]
                squares += error * error
            before = 1e9 * each if first else min(costs[each], costs[max(each - 1, 0)])
            costs[each] = before + sizes[each] + (width + tail) / 2 * math.log1p(squares / tail)
            best = each if costs[each] <= costs[best] else best
            away = math.sqrt(squares / width)
            closest = min(closest, away)
            # The way back may pass where the way out did, so a stage far ahead is not yet approached.
            if first or away < nearest[each] or each > stage + 2:
                largest = 0
                for index in range(width):
                    largest = index if abs(errors[index]) > abs(errors[largest]) else largest
                nearest[each], worst[each], values[each] = away, largest, readings[row, features[largest]]
        least, missed = costs[best], 0.0
        for each in range(count):
            costs[each] -= least
            missed = max(missed, nearest[each] / misses[each]) if each < max(stage, best) - 1 else missed

        progress = moved_on = first or best > stage
        for index in range(width):
            if moved_on:
                low[index] = high[index] = pose[index]
            elif not low[index] - _NEW_GROUND < pose[index] < high[index] + _NEW_GROUND:
                low[index], high[index], progress = min(low[index], pose[index]), max(high[index], pose[index]), True
        for index in range(width):
            if progress:
                anchor[index], state[_SWINGS], state[_PAUSE] = pose[index], 0, 0
            elif abs(pose[index] - anchor[index]) > _NEW_GROUND:
                anchor[:width], state[_SWINGING] = pose, index
                state[_SWINGS] += 1
        state[_STAGE] = reached[row] = max(stage, best)
        state[_PAUSE] += 1
        state[_DISTANCE] += distance[1] * (closest - state[_DISTANCE])
        # It rises slowly, so that a brief spike counts for little.
        state[_BEYOND] = min(beyond, state[_BEYOND] + distance[1])
        scores[row, 0], scores[row, 1] = state[_PAUSE] / pauses[reached[row]], missed
        scores[row, 2], scores[row, 3] = state[_DISTANCE] / distance[0], state[_BEYOND]
