"""Scores over a pretrained encoder's patch features: what no episode showed, and what the robot's motion rules out."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from offmap.protocol.finding import Finding
from offmap.spaces import Array, Steps
from offmap_models.detection.accumulators import average
from offmap_models.scores.cameras import patch_bank, patch_dynamics, pictures
from offmap_models.scores.cameras.patch_dynamics import AXES, HORIZON, Seen
from offmap_models.scores.cameras.per_camera import Camera, StateFields, per_camera
from offmap_models.scores.source import Fit, Outputs, Run

_KINDS = {"unfamiliar": "unfamiliar_object", "pose": "unexpected_scene", "ahead": "unexpected_scene"}
_AVERAGED_FRAMES = np.array([2, 4, 2], np.float32)[:, None, None]
_FLOOR = 2.0
_OPENING_FRAMES = 3
_OPENING_WEIGHT = 0.6
_MOST_CELLS = 600_000
_SAMPLED_FRAMES = 600


class View(NamedTuple):
    departure: Array
    """[rows, columns]. Nominal frames reach about 1."""
    nearest: Array | None
    """The most alike of the nominal frames that the calibration keeps."""


def _output(camera: Camera) -> str:
    return f"patch_features_{camera.number}"


def _encoded(features: Array) -> Array:
    """The rows in which the encoder ran."""
    return np.flatnonzero(features[:, 0, 0].any(1))


def _poses(camera: Camera, steps: Steps, prediction: Outputs) -> Array:
    return np.column_stack([camera.joints(steps), prediction["action_code"]]).astype(np.float32)


def _fit(camera: Camera, nominal: Sequence[Run]) -> Fit | None:
    output = _output(camera)
    if output not in nominal[0].prediction:
        return None
    # Row 0 has no command.
    runs = [(run, rows[rows > 0]) for run in nominal for rows in [_encoded(run.prediction[output])]]
    most = _MOST_CELLS // math.prod(nominal[0].prediction[output].shape[1:3])
    runs = [(run, rows[: most // min(len(runs), 4)]) for run, rows in runs if len(rows)]
    if not runs:
        return None
    runs = runs[:: math.ceil(sum(len(rows) for _, rows in runs) / most)]
    places = [(run, row) for run, rows in runs for row in rows]
    places = [places[index] for index in np.random.default_rng(0).permutation(len(places))[:_SAMPLED_FRAMES]]
    sample = np.stack([run.prediction[output][row] for run, row in places])
    fit = patch_bank.fit_space(sample.reshape(-1, sample.shape[3]))
    sample = (sample - fit["mean"]) @ fit["axes"]
    fit |= patch_bank.fit_centres(sample.reshape(-1, sample.shape[3]))
    if camera.key.content != "features":
        chosen = patch_bank.varied_frames(sample)
        fit |= patch_bank.fit_frames(sample[chosen], [camera.frames(places[i][0].steps)[places[i][1]] for i in chosen])
    episodes = [
        Seen(
            _poses(camera, run.steps, run.prediction)[rows],
            (run.prediction[output][rows] - fit["mean"]) @ fit["axes"][:, :AXES],
        )
        for run, rows in runs
    ]
    return fit | patch_dynamics.fit_dynamics(episodes)


class PatchScores:
    def __init__(self, camera: Camera, fit: Fit) -> None:
        self._camera, self._fit = camera, fit
        self.specs = tuple(camera.spec(name, _FLOOR) for name in _KINDS)
        grid = fit["usual_grid"].shape
        # The last of the `grids` and `poses` is the episode's first. The others are the latest, newest first.
        self._fields = StateFields(
            grids=(HORIZON + 2, *grid),
            poses=(HORIZON + 1, len(fit["pose_mean"])),
            opening=grid[:2],
            cells=(len(_KINDS), *grid[:2]),
            frames=(),
        )
        self.state_size = self._fields.size

    def _patches(self, features: Array) -> Array:
        return np.asarray((features - self._fit["mean"]) @ self._fit["axes"])

    def _update(self, state: Array, features: Array, poses: Array) -> Array:
        kept, patches = self._fields(state), self._patches(features)
        now, first = Seen(poses, patches[..., :AXES]), kept["frames"] == 0
        kept["grids"][first], kept["poses"][first] = now.grids[first, None], poses[first, None]
        kept["frames"][:] = np.minimum(kept["frames"] + 1, _OPENING_FRAMES + 1)
        # What stood in view from the start counts for less, since every day's scene differs a little.
        unfamiliar, frames = patch_bank.unfamiliarity(self._fit, patches), kept["frames"][:, None, None]
        kept["opening"] += (frames <= _OPENING_FRAMES) * (unfamiliar - kept["opening"]) / frames
        unfamiliar -= _OPENING_WEIGHT * np.maximum(kept["opening"], 1)
        then, opening = (Seen(kept["poses"][:, age], kept["grids"][:, age]) for age in (HORIZON - 1, -1))
        errors = patch_dynamics.errors(self._fit, now, then, kept["grids"][:, HORIZON], opening)
        cells = [unfamiliar, *((error + pictures.spread(error, 1, np.add) / 9) / 2 for error in errors)]
        kept["cells"][:] = average(kept["cells"], np.stack(cells, 1), 1 / _AVERAGED_FRAMES)
        for name, value in (("grids", now.grids), ("poses", poses)):
            kept[name][:, 1:-1] = kept[name][:, :-2]
            kept[name][:, 0] = value
        return state

    def step(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> tuple[Array, Array]:
        """The scores keep their values between encoded frames."""
        state, features = state.copy(), prediction[_output(self._camera)]
        encoded = _encoded(features)
        if len(encoded := encoded[rows[encoded] > 0]):
            poses = _poses(self._camera, steps, prediction)[encoded]
            state[encoded] = self._update(state[encoded], features[encoded], poses)
        return state, self._fields(state)["cells"].max((2, 3))

    def _cells(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> Array:
        return np.asarray(self._fields(self.step(state, steps, rows, prediction)[0])["cells"][0])

    def explain(self, index: int, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> Finding:
        pixel = self._camera.pixel(self._cells(state, steps, rows, prediction)[index])
        return Finding(kind=list(_KINDS.values())[index], key=self._camera.name, pixel=pixel)

    def view(self, state: Array, step: Steps, prediction: Outputs) -> View | None:
        """Evidence for one agent's step, from the state before it. None if the camera was not encoded in it."""
        features = prediction[_output(self._camera)]
        if not len(_encoded(features)):
            return None
        departure = self._cells(state, step, np.ones(1, int), prediction).max(0) / 3
        return View(departure, patch_bank.nearest_frame(self._fit, self._patches(features)[0]))


fit, load = per_camera(_fit, PatchScores)
