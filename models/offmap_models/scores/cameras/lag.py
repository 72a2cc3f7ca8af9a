"""A camera that has fallen behind the joints.

A regression gives the picture's motion from the joints' speeds. The score sums the evidence that the picture follows
what the joints did some tenths of a second ago better than what they do now.
"""

from collections.abc import Sequence

import numpy as np

from offmap.protocol.finding import Finding
from offmap.spaces import Array, Steps
from offmap_models.common.regression import principal_axes, ridge, spreads
from offmap_models.detection.accumulators import average, average_path, cusum, repeat
from offmap_models.detection.spec import ScoreSpec
from offmap_models.scores.cameras import pictures
from offmap_models.scores.cameras.per_camera import Camera, StateFields, per_camera, spread_runs
from offmap_models.scores.source import Fit, Outputs, Run

_LAGS_SECONDS = (0.1, 0.27, 0.43, 0.7)
_USUAL_DELAYS_SECONDS = (0.0, 0.035, 0.07, 0.1, 0.14, 0.2, 0.3)
_SMOOTHING_SECONDS = 0.13
_STALLED_SECONDS = 0.2
_POSE_AXES, _SPEED_AXES, _MOTION_AXES = 6, 10, 6
_PENALTY = 0.02
_DRIFT = 0.1
_SCALE, _FLOOR = 10.0, 3.0
_MOST_ROWS = 12_000
_SHORTEST_SIDE = 8


def _greys(frames: Array) -> Array:
    greys = pictures.grey(pictures.thumbnails(frames))
    return np.asarray(greys / pictures.level(greys))


def _inputs(fit: Fit, joints: Array, speeds: Array) -> Array:
    """Speeds, and speeds times the pose, since the pose decides where and which way a joint moves the picture."""
    pose = np.c_[np.ones(len(joints)), 2 * np.tanh((joints - fit["pose_mean"]) @ fit["pose_axes"] / 2)]
    return np.asarray(((speeds @ fit["speed_axes"])[:, :, None] * pose[:, None]).reshape(len(joints), -1), np.float32)


def _fit(camera: Camera, nominal: Sequence[Run]) -> Fit | None:
    key = camera.key
    if key.content not in ("camera", "depth") or min(key.shape[:2]) < _SHORTEST_SIDE:
        return None
    if not camera.joints(nominal[0].steps[:1]).size:
        return None
    share = 1 / camera.steps_in(_SMOOTHING_SECONDS)
    runs = []
    for run in spread_runs(nominal, _MOST_ROWS):
        greys = np.concatenate([_greys(part) for part in pictures.in_parts(camera.frames(run.steps))])
        pose = camera.joints(run.steps)
        changes = np.diff(pose, axis=0, prepend=pose[:1]), pictures.flow(np.r_[greys[:1], greys[:-1]], greys)
        runs.append((pose, *(average_path(change, share) for change in changes)))
    joints, speeds, motion = (np.concatenate(parts).astype(np.float32) for parts in zip(*runs, strict=True))

    squares, axes = principal_axes((joints - joints.mean(0)) / spreads(joints))
    pose_axes = (axes / np.sqrt(squares + 1e-3) / spreads(joints)[:, None])[:, :_POSE_AXES]
    scaled = speeds / spreads(speeds)

    def delayed(values: Array, delay: int) -> Array:
        return np.concatenate([np.zeros_like(values[:delay]), values[: max(len(values) - delay, 0)]])

    def misfit(delay: int) -> float:
        return float(((motion - delayed(scaled, delay) @ ridge(delayed(scaled, delay), motion, _PENALTY)) ** 2).sum())

    delay = min(sorted({round(seconds * camera.rate) for seconds in _USUAL_DELAYS_SECONDS}), key=misfit)
    weights = ridge(delayed(scaled, delay), motion, _PENALTY)
    speed_axes = weights @ principal_axes(scaled @ weights)[1][:, :_SPEED_AXES] / spreads(speeds)[:, None]
    fit = {"pose_mean": joints.mean(0), "pose_axes": pose_axes, "speed_axes": speed_axes / spreads(speeds @ speed_axes)}
    inputs = delayed(_inputs(fit, joints, speeds), delay)
    weights = ridge(inputs, motion, _PENALTY)
    errors = motion - inputs @ weights
    # Keeps the directions of motion that the joints explain best, in units of their errors.
    squares, axes = principal_axes(errors)
    whitening = axes / np.sqrt(squares + 0.3 * squares.mean() + 1e-12)
    motion_axes = whitening @ principal_axes(inputs @ (weights @ whitening))[1][:, :_MOTION_AXES]
    sizes = ((errors @ motion_axes) ** 2).sum(1)
    noise = np.array(max(np.median(sizes), 0.1 * sizes.mean(), 1e-6))
    return fit | {
        "motion_axes": motion_axes,
        "weights": weights @ motion_axes,
        "noise": noise,
        "delay": np.array(delay),
    }


class _Lag:
    def __init__(self, camera: Camera, fit: Fit) -> None:
        self._camera, self._fit = camera, fit
        self.specs: tuple[ScoreSpec, ...] = (camera.spec("lagging", _FLOOR),)
        self._lags = np.unique([0, *map(camera.steps_in, _LAGS_SECONDS)])
        self._ages = self._lags + int(fit["delay"])
        axes = fit["weights"].shape[1]
        self._fields = StateFields(
            last=_greys(np.zeros((1, *camera.key.shape), np.uint8)).shape[1:],
            joints=fit["pose_mean"].shape,
            speeds=fit["pose_mean"].shape,
            motion=(axes,),
            expected=(self._ages[-1] + 1, axes),
            sums=(len(self._lags) - 1,),
            stalled=(),
        )
        self.state_size = self._fields.size

    def step(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> tuple[Array, Array]:
        camera, fit, state = self._camera, self._fit, state.copy()
        kept, greys, joints = self._fields(state), _greys(camera.frames(steps)), camera.joints(steps)
        first = (rows == 0) | (kept["last"][:, 0, 0] == 0)
        kept["last"][first], kept["joints"][first] = greys[first], joints[first]
        flow, share = pictures.flow(kept["last"], greys), 1 / camera.steps_in(_SMOOTHING_SECONDS)
        kept["speeds"][:] = average(kept["speeds"], joints - kept["joints"], share)
        kept["motion"][:] = average(kept["motion"], flow @ fit["motion_axes"], share)
        kept["expected"][:, 1:] = kept["expected"][:, :-1]
        kept["expected"][:, 0] = _inputs(fit, joints, kept["speeds"]) @ fit["weights"]
        errors = ((kept["motion"][:, None] - kept["expected"][:, self._ages]) ** 2).sum(2) + fit["noise"]
        evidence = (np.log(errors[:, :2].min(1, keepdims=True) / errors[:, 1:]) - _DRIFT) / camera.rate
        # A picture that has stopped is frozen, which another score reports.
        kept["stalled"][:] = repeat(kept["stalled"], 1, np.count_nonzero(flow, axis=1) == 0)
        evidence *= kept["stalled"][:, None] <= camera.steps_in(_STALLED_SECONDS)
        kept["sums"][:] = cusum(kept["sums"], evidence)
        kept["last"][:], kept["joints"][:] = greys, joints
        return state, _SCALE * kept["sums"].max(1, keepdims=True)

    def explain(self, index: int, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> Finding:
        sums = self._fields(self.step(state, steps, rows, prediction)[0])["sums"][0]
        behind = float(self._lags[1 + sums.argmax()] / self._camera.rate)
        return Finding(kind="camera_lagging", key=self._camera.name, observed=behind)


fit, load = per_camera(_fit, _Lag)
