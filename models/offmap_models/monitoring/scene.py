"""The steps around a halt, with what the model expected in each."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from offmap.protocol.finding import Finding
from offmap.spaces import Array, Steps
from offmap_models.detection.calibrated_rule import CalibratedRule
from offmap_models.detection.spec import ScoreSpec
from offmap_models.diagnosis.heat import FAINT
from offmap_models.diagnosis.place import heat_map
from offmap_models.monitoring.detector import Detector
from offmap_models.scores.cameras.features import PatchScores
from offmap_models.scores.cameras.per_camera import PerCamera
from offmap_models.scores.features import feature_names, features, vector_keys

_BATCH = 8
# Without a floor, a step in which nothing is wrong would glow. In multiples of the nominal high.
_LEAST_FULL_DEPARTURE = 2.0


class Comparison(NamedTuple):
    """For each step, an image to compare with and a map of the difference. `full` is the map's top of scale."""

    expected: Array | None
    heat: Array
    full: float


class Picture(NamedTuple):
    """An image key. It is compared with the model's `prior` and `post` images, or with the `nearest` nominal frame."""

    key: str
    seen: Array
    comparisons: dict[str, Comparison]


class Feature(NamedTuple):
    """`commanded` is NaN if no command drives it."""

    name: str
    measured: Array
    expected: Array
    commanded: Array


@dataclass(frozen=True)
class Scene:
    """Consecutive steps and the states before them. `focus` is the index of the step to be explained.

    `reported` is the finding that a halt or a failure was raised with. It stands, whatever the steps score now.
    """

    detector: Detector
    steps: Steps
    rows: Array
    states: Array
    scores: Array
    nearness: Array
    fired: Array
    focus: int
    reported: Finding | None = None

    @classmethod
    def play(
        cls,
        detector: Detector,
        pieces: Iterable[Steps],
        start: tuple[int, Array],
        focus: int,
        before: int,
        after: int = 0,
        reported: Finding | None = None,
    ) -> "Scene":
        """Scores `pieces` from `start`, a row and its state, and keeps the steps around number `focus` of them."""
        first_row, state = start[0], start[1][None]
        skipped = max(0, focus - before)
        singles = chain.from_iterable(piece[:, None] for piece in pieces)
        kept = []
        for index, step in enumerate(islice(singles, focus + after + 1)):
            row = np.array([first_row + index])
            decided = detector.step(state, step, row)
            if index >= skipped:
                nearness = np.full(1, np.nan) if decided.nearness is None else decided.nearness
                kept.append((step, row, state, decided.scores, nearness, decided.fired))
            state = decided.states
        steps, rows, states, scores, nearness, fired = map(np.concatenate, zip(*kept, strict=True))
        return cls(detector, steps, rows, states, scores, nearness, fired, focus - skipped, reported)

    def at_focus(self) -> "Scene":
        """Only the step to be explained."""
        series = ("steps", "rows", "states", "scores", "nearness", "fired")
        return replace(self, focus=0, **{name: getattr(self, name)[self.focus : self.focus + 1] for name in series})

    @cached_property
    def finding(self) -> Finding | None:
        if self.reported or not self.fired[self.focus]:
            return self.reported
        one = slice(self.focus, self.focus + 1)
        return self.detector.explain(self.states[one], self.steps[one], int(self.rows[self.focus])).finding

    @cached_property
    def blamed(self) -> ScoreSpec | None:
        """The score that fired at the focus, if one did."""
        one = slice(self.focus, self.focus + 1)
        decided = self.detector.step(self.states[one], self.steps[one], self.rows[one])
        if not decided.fired[0] or (decided.mistimed is not None and decided.mistimed[0]):
            return None
        # The task model halts too, with no score over its limit.
        if self.detector.rule == CalibratedRule.name and decided.ratios is not None and decided.ratios.max() <= 1:
            return None
        blame = self.detector.blame(decided.states[0], decided.scores[0], int(self._inputs[1][self.focus]))
        return self.detector.specs[blame.channel]

    def nominal_highs(self) -> dict[str, list[float]]:
        """For each calibrated score and step, the value that about one nominal step in a hundred exceeds."""
        if (rule := self.detector.calibrated) is None:
            return {}
        highs = [rule.nominal_highs(row) for row in self._inputs[1]]
        return {name: [each[name] for each in highs] for name in highs[0]}

    def pictures(self) -> list[Picture]:
        """The camera that the finding names comes first."""
        scorer, named = self.detector.scorer, self.finding and self.finding.key
        images = self.detector.model.spaces.observations.items()
        keys = [name for name, key in images if key.kind == "image" and key.content != "features"]
        batches = [scorer.pictures(states, steps, rows == 0) for states, steps, rows in self._batches() if keys]
        pictures = []
        for key in sorted(keys, key=lambda key: key != named):
            sides = [side for side, drawn in batches[0].items() if key in drawn]
            comparisons = {side: self._drawn(key, np.concatenate([b[side][key] for b in batches])) for side in sides}
            if not comparisons and key == named and (nearest := self._nearest(key)):
                comparisons["nearest"] = nearest
            pictures.append(Picture(key, self.steps["observation"][key], comparisons))
        return pictures

    def _drawn(self, key: str, expected: Array) -> Comparison:
        scorer, palettes = self.detector.scorer, self.detector.palettes
        pairs = zip(expected, self.steps["observation"][key], strict=True)
        heat = np.array([heat_map(scorer, palettes, self.blamed, key, drawn, seen) for drawn, seen in pairs])
        return Comparison(expected, heat, max(float(heat[self.focus].max()), FAINT))

    def _nearest(self, key: str) -> Comparison | None:
        """The encoder runs on only some steps. The others show the view of the last step on which it did."""
        scorer = self.detector.scorer
        source = scorer.sources.get("camera_features")
        if not isinstance(source, PerCamera) or key not in source.parts:
            return None
        camera, span = source.parts[key]
        assert isinstance(camera, PatchScores)
        states, rows = self._inputs
        views = {}
        for index in range(len(rows)):
            one = slice(index, index + 1)
            prediction = scorer.predict(states[one], self.steps[one], rows[one])[1]
            if view := camera.view(scorer.state_of(source, states[one])[:, span], self.steps[one], prediction):
                views[index] = view
        if not views:
            return None
        shown = [views[max((i for i in views if i <= index), default=min(views))] for index in range(len(rows))]
        frames, heat = [view.nearest for view in shown], np.array([view.departure for view in shown])
        expected = None if any(frame is None for frame in frames) else np.array(frames)
        return Comparison(expected, heat, max(float(heat[self.focus].max()), _LEAST_FULL_DEPARTURE))

    def features(self) -> list[Feature]:
        """The vector keys' features: the one that the finding names, then by their error at the focus."""
        spaces, score = self.detector.model.spaces, self.blamed.name if self.blamed else None
        if not (keys := vector_keys(spaces)):
            return []
        measured, names = features(self.steps, keys), feature_names(spaces)
        with np.errstate(all="ignore"):
            batches = [traces for batch in self._batches() if (traces := self.detector.scorer.trace(score, *batch))]
        unknown = (np.full(measured.shape, np.nan),) * 3
        expected, commanded, deviations = map(np.concatenate, zip(*batches, strict=True)) if batches else unknown
        named = np.array([self.finding is not None and name == self.finding.feature for name in names])
        # A NaN spoils every prediction that reads it, but only the feature that holds it is at fault.
        sizes = np.where(np.isfinite(measured[self.focus]), np.nan_to_num(deviations[self.focus]), np.inf)
        return [
            Feature(names[i], measured[:, i], expected[:, i], commanded[:, i]) for i in np.lexsort((-sizes, ~named))
        ]

    @cached_property
    def _inputs(self) -> tuple[Array, Array]:
        """The states and rows as the scorer is given them."""
        states, rows, _ = self.detector.before(self.states, self.steps, self.rows)
        return states, rows

    def _batches(self) -> list[tuple[Array, Steps, Array]]:
        """Small ones, because the engine keeps the memory of its largest batch for good."""
        states, rows = self._inputs
        parts = (slice(start, start + _BATCH) for start in range(0, len(self.steps), _BATCH))
        return [(states[part], self.steps[part], rows[part]) for part in parts]
