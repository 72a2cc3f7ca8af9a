"""Absence and slow change, for each rendered picture of a model with long episodes."""

from collections.abc import Iterator, Sequence

import numpy as np

from offmap.protocol.finding import Finding
from offmap.spaces import Array, Steps
from offmap_models.detection.accumulators import repeat
from offmap_models.scores.cameras.per_camera import Camera, StateFields, per_camera
from offmap_models.scores.motion import absence, slow_change
from offmap_models.scores.motion.frames import Moves, fitting_runs, packed, small, small_run, unpacked
from offmap_models.scores.source import Fit, Outputs, Run


def _still(before: Array, after: Array) -> Array:
    return np.asarray((before == after).all((1, 2, 3)))


def _moves(camera: Camera, runs: Sequence[Run]) -> Iterator[Moves]:
    for run in runs:
        after = small_run(camera, run)
        before = np.r_[after[:1], after[:-1]]
        yield Moves(before, after, run.prediction["action_code"], _still(before, after), np.arange(len(after)))


def _longest_repeat(actions: Array) -> int:
    changes = np.flatnonzero(np.r_[True, (actions[1:] != actions[:-1]).any(1), True])
    return int(np.diff(changes).max()) - 1


def _fit(camera: Camera, nominal: Sequence[Run]) -> Fit | None:
    if not (runs := fitting_runs(camera, nominal)):
        return None
    repeat = np.array(max(_longest_repeat(run.prediction["action_code"]) for run in runs))
    return absence.fit(_moves(camera, runs)) | slow_change.fit(_moves(camera, runs)) | {"longest_repeat": repeat}


class _Motion:
    def __init__(self, camera: Camera, fitted: Fit) -> None:
        self._camera, self._longest_repeat = camera, fitted["longest_repeat"]
        self._absence, self._slow = absence.Absence(camera, fitted), slow_change.SlowChange(camera, fitted)
        self.specs = self._absence.specs + self._slow.specs
        last = small(np.zeros((1, *camera.key.shape), np.uint8)).shape[2:]
        self._fields = StateFields(last=last, repeats=(), **self._absence.fields, **self._slow.fields)
        self.state_size = self._fields.size

    def step(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> tuple[Array, Array]:
        state, after, actions = state.copy(), small(self._camera.frames(steps)), prediction["action_code"]
        kept = self._fields(state)
        before = np.where((rows == 0)[:, None, None, None], after, unpacked(kept["last"]))
        kept["repeats"][:] = repeat(kept["repeats"], 1, (actions == kept["actions"][:, 0]).all(1) & (rows > 0))
        kept["last"][:] = packed(after)
        # An agent that holds one action for longer than it ever did has been told to wait.
        moves = Moves(before, after, actions, _still(before, after) | (kept["repeats"] > self._longest_repeat), rows)
        return state, np.concatenate([self._absence.step(kept, moves), self._slow.step(kept, moves)], 1)

    def explain(self, index: int, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> Finding | None:
        kept = self._fields(self.step(state, steps, rows, prediction)[0])
        return (self._slow if index else self._absence).explain(kept, int(rows[0]))


fit, load = per_camera(_fit, _Motion)
