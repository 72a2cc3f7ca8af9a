"""The steps around a halt, with what the model expected in each."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from offmap.spaces import Array, Steps
from offmap_models.detection.blame import Blame
from offmap_models.detection.surprise import Signals
from offmap_models.diagnosis.place import emphasis, heat, subject_and_side, suspects
from offmap_models.monitoring.detector import Detector
from offmap_models.scores.vector import feature_names, features, vector_keys

_BATCH = 8


@dataclass(frozen=True)
class Picture:
    """An image key. `expected` holds the `prior` and `post` decodings, as far as the model has them."""

    key: str
    seen: Array
    expected: dict[str, Array]
    weights: Array

    def heat(self, side: str) -> Array:
        return heat(self.expected[side], self.seen, self.weights)


@dataclass(frozen=True)
class Feature:
    """`deviation` and `stuck` are those of the scene's focus."""

    name: str
    observed: Array
    predicted: Array
    deviation: float
    stuck: bool


@dataclass(frozen=True)
class Scene:
    """Consecutive steps and the states before them. `focus` is the index of the step to be explained."""

    detector: Detector
    steps: Steps
    rows: Array
    states: Array
    scores: Array
    cusum: Array | None
    fired: Array
    focus: int

    @classmethod
    def play(
        cls,
        detector: Detector,
        pieces: Iterable[Steps],
        start: tuple[int, Array],
        focus: int,
        before: int,
        after: int = 0,
    ) -> "Scene":
        """Judges `pieces` from `start`, a row and its state, and keeps the steps around number `focus` of them."""
        first_row, state = start[0], start[1][None]
        skipped = max(0, focus - before)
        singles = chain.from_iterable(piece[:, None] for piece in pieces)
        kept = []
        for index, step in enumerate(islice(singles, focus + after + 1)):
            row = np.array([first_row + index])
            judged = detector.step(state, step, row)
            if index >= skipped:
                cusum = np.full(1, np.nan) if judged.cusum is None else judged.cusum
                kept.append((step, row, state, judged.scores, cusum, judged.fired))
            state = judged.states
        steps, rows, states, scores, cusum, fired = map(np.concatenate, zip(*kept, strict=True))
        calibrated = detector.threshold is not None
        return cls(detector, steps, rows, states, scores, cusum if calibrated else None, fired, focus - skipped)

    def blame(self) -> Blame | None:
        """What the rule blames for the focus, if it fired there."""
        if not self.fired[self.focus]:
            return None
        one = slice(self.focus, self.focus + 1)
        judged = self.detector.step(self.states[one], self.steps[one], self.rows[one])
        return self.detector.blame(judged.states[0], judged.scores[0], int(self.rows[self.focus]))

    def channel(self) -> str | None:
        return blame.channel if (blame := self.blame()) else None

    def nominal_highs(self) -> dict[str, list[float]]:
        """For each calibrated score and step, the value that about one nominal step in a hundred exceeds."""
        if (calibration := self.detector.model.calibrations.get(self.detector.source)) is None:
            return {}
        signals = Signals(calibration.thresholds.references)
        return {name: [signals.tail_start(row, i) for row in self.rows] for i, name in enumerate(calibration.channels)}

    def pictures(self, channel: str | None) -> list[Picture]:
        keys = [name for name, key in self.detector.model.spaces.observations.items() if key.kind == "image"]
        batches = [self.detector.scorer.pictures(*batch) for batch in self._batches()] if keys else []
        pictures = []
        for key in keys:
            sides = [side for side, decoded in batches[0].items() if key in decoded]
            expected = {side: np.concatenate([batch[side][key] for batch in batches]) for side in sides}
            seen = self.steps["observation"][key]
            weights = emphasis(self.detector.scorer, self.detector.palettes, channel or "", key, seen)
            pictures.append(Picture(key, seen, expected, weights))
        return pictures

    def features(self, channel: str | None) -> list[Feature]:
        """The vector keys' features, the likeliest cause first, by the prediction that `channel` tests."""
        spaces, scorer = self.detector.model.spaces, self.detector.scorer
        if not (keys := vector_keys(spaces)):
            return []
        with np.errstate(all="ignore"):
            batches = [scorer.score(*batch).predicted for batch in self._batches()]
            tested = [subject_and_side(channel)[1]] if channel else []
            if not (sides := [side for side in (*tested, "linear", "prior", "post") if side in batches[0]]):
                return []
            observed, predicted = features(self.steps, keys), np.concatenate([batch[sides[0]] for batch in batches])
            at = self.focus
            state = self.states[at] if self.rows[at] else None
            ranked = suspects(scorer, sides[0], state, predicted[at], observed[at])
        names = feature_names(spaces)
        return [Feature(names[i], observed[:, i], predicted[:, i], deviation, stuck) for i, deviation, stuck in ranked]

    def _batches(self) -> list[tuple[Array, Steps, Array]]:
        """Small ones, because the engine keeps the memory of its largest batch for good."""
        parts = (slice(start, start + _BATCH) for start in range(0, len(self.steps), _BATCH))
        return [(self.states[part], self.steps[part], self.rows[part] == 0) for part in parts]
