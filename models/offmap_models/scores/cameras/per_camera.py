"""Fits and runs one scorer for each camera, as a single source."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from offmap.protocol.finding import Finding
from offmap.spaces import Array, Key, Spaces, Steps
from offmap_models.detection.spec import ScoreSpec
from offmap_models.scores.source import Fit, Outputs, Run, ScoreSource

_ASSUMED_RATE = 30.0
_MOST_JOINTS = 128


class Camera(NamedTuple):
    """One image key of a model. `number` is its place among the observation keys."""

    spaces: Spaces
    name: str
    number: int

    @property
    def key(self) -> Key:
        return self.spaces.observations[self.name]

    @property
    def rate(self) -> float:
        return self.spaces.rate or _ASSUMED_RATE

    def steps_in(self, seconds: float) -> int:
        return max(1, round(seconds * self.rate))

    def frames(self, steps: Steps) -> Array:
        frames: Array = steps["observation"][self.name]
        return frames

    def joints(self, steps: Steps) -> Array:
        """The vector keys' features side by side, with each angle that wraps as its sine and cosine."""
        columns = [np.zeros((len(steps), 0))]
        for name, key in self.spaces.observations.items():
            if key.kind == "vector":
                values, periods = steps["observation"][name], np.array(key.periods or [0] * key.width)
                angles = values[:, periods > 0] * (2 * np.pi / periods[periods > 0])
                columns += [values[:, periods == 0], np.sin(angles), np.cos(angles)]
        return np.concatenate(columns, 1)[:, :_MOST_JOINTS]

    def spec(self, statistic: str, floor: float) -> ScoreSpec:
        # Otherwise the joints, which have many more scores, would set a real camera's level.
        group = "cameras" if self.key.content else ""
        return ScoreSpec(f"{self.name}.{statistic}", self.name, statistic=statistic, floor=floor, group=group)

    def pixel(self, cells: Array) -> tuple[int, int]:
        """The middle of the largest of a grid's `cells`, as (x, y)."""
        row, column = np.unravel_index(cells.argmax(), cells.shape)
        height, width = self.key.shape[:2]
        return int((column + 0.5) * width / cells.shape[1]), int((row + 0.5) * height / cells.shape[0])


class StateFields:
    """Names the parts of a flat state, so that they can be read and written in place."""

    def __init__(self, **shapes: tuple[int, ...]) -> None:
        self._shapes = shapes
        self._edges = np.cumsum([0, *(int(np.prod(shape)) for shape in shapes.values())])
        self.size = int(self._edges[-1])

    def __call__(self, state: Array) -> dict[str, Array]:
        spans = zip(self._shapes.items(), self._edges, self._edges[1:], strict=False)
        return {name: state[:, start:end].reshape(len(state), *shape) for (name, shape), start, end in spans}


def cameras(spaces: Spaces) -> list[Camera]:
    return [Camera(spaces, name, i) for i, (name, key) in enumerate(spaces.observations.items()) if key.kind == "image"]


def spread_runs(nominal: Sequence[Run], most_rows: int) -> Iterator[Run]:
    """The starts of evenly spread runs, with about `most_rows` rows in all, which bounds a fit's time and memory."""
    longest = max(most_rows // min(len(nominal), 8), 1)
    total = sum(min(len(run.steps), longest) for run in nominal)
    count = max(1, min(len(nominal), len(nominal) * most_rows // max(total, 1)))
    for index in np.linspace(0, len(nominal) - 1, count).round().astype(int):
        run = nominal[index]
        yield Run(run.steps[:longest], {name: values[:longest] for name, values in run.prediction.items()}, run.regime)


class PerCamera:
    """A `ScoreSource` whose state and scores are those of each camera's scorer, end to end."""

    def __init__(self, load: Callable[[Camera, Fit], ScoreSource], spaces: Spaces, fit: Fit) -> None:
        self.parts: dict[str, tuple[ScoreSource, slice]] = {}
        self.state_size = 0
        for camera in cameras(spaces):
            prefix = f"{camera.number}."
            if own := {name.removeprefix(prefix): array for name, array in fit.items() if name.startswith(prefix)}:
                scorer = load(camera, own)
                self.parts[camera.name] = scorer, slice(self.state_size, self.state_size + scorer.state_size)
                self.state_size += scorer.state_size
        self.specs = tuple(spec for scorer, _ in self.parts.values() for spec in scorer.specs)

    def step(self, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> tuple[Array, Array]:
        results = [scorer.step(state[:, span], steps, rows, prediction) for scorer, span in self.parts.values()]
        states, scores = zip(*results, strict=True)
        return np.concatenate(states, 1), np.concatenate(scores, 1, dtype=np.float32)

    def explain(self, index: int, state: Array, steps: Steps, rows: Array, prediction: Outputs) -> Finding | None:
        spec = self.specs[index]
        scorer, span = self.parts[spec.key or ""]
        return scorer.explain(scorer.specs.index(spec), state[:, span], steps, rows, prediction)


def per_camera(
    fit_one: Callable[[Camera, Sequence[Run]], Fit | None], load_one: Callable[[Camera, Fit], ScoreSource]
) -> tuple[Callable[[Spaces, Sequence[Run]], Fit | None], Callable[[Spaces, Fit], PerCamera]]:
    """A source's `fit` and `load`, from those for one camera."""

    def fit(spaces: Spaces, nominal: Sequence[Run]) -> Fit | None:
        fits = {camera.number: fit_one(camera, nominal) or {} for camera in cameras(spaces)}
        return {f"{number}.{name}": array for number, each in fits.items() for name, array in each.items()} or None

    return fit, partial(PerCamera, load_one)
