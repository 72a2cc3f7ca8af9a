"""The steps around a halt, with what the model expected in each."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from offmap.spaces import Array, Steps
from offmap_models.detection.blame import Blame
from offmap_models.diagnosis.place import emphasis, heat
from offmap_models.monitoring.detector import Detector, Explanation
from offmap_models.scores.features import feature_names, features, vector_keys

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
    commanded: Array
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
        if (rule := self.detector.calibrated) is None:
            return {}
        highs = [rule.nominal_highs(row) for row in self.rows]
        return {name: [each[name] for each in highs] for name in highs[0]}

    def pictures(self, channel: str | None) -> list[Picture]:
        keys = [name for name, key in self.detector.model.spaces.observations.items() if key.kind == "image"]
        batches = (
            [self.detector.scorer.pictures(states, steps, rows == 0) for states, steps, rows in self._batches()]
            if keys
            else []
        )
        pictures = []
        for key in keys:
            sides = [side for side, decoded in batches[0].items() if key in decoded]
            expected = {side: np.concatenate([batch[side][key] for batch in batches]) for side in sides}
            seen = self.steps["observation"][key]
            weights = emphasis(
                self.detector.scorer, self.detector.palettes, self.detector.specs.get(channel or ""), key, seen
            )
            pictures.append(Picture(key, seen, expected, weights))
        return pictures

    def explanation(self) -> Explanation:
        one = slice(self.focus, self.focus + 1)
        return self.detector.explain(self.states[one], self.steps[one], int(self.rows[self.focus]))

    def features(self, channel: str | None) -> list[Feature]:
        """The vector keys' features, the likeliest cause first, by the prediction that `channel` tests."""
        spaces = self.detector.model.spaces
        if not (keys := vector_keys(spaces)):
            return []
        with np.errstate(all="ignore"):
            batches = [traces for batch in self._batches() if (traces := self.detector.scorer.trace(channel, *batch))]
        if not batches:
            return []
        expected, commanded, deviations = map(np.concatenate, zip(*batches, strict=True))
        observed, names = features(self.steps, keys), feature_names(spaces)
        finding = self.explanation().finding if self.fired[self.focus] else None
        named = np.array(names) == (finding and finding.feature)
        stuck = named & bool(finding and finding.kind in ("stuck", "repeats"))
        # A NaN spoils every prediction that reads it, but only the feature that holds it is at fault.
        sizes = np.where(np.isfinite(observed[self.focus]), np.nan_to_num(deviations[self.focus]), np.inf)
        return [
            Feature(names[i], observed[:, i], expected[:, i], commanded[:, i], float(sizes[i]), bool(stuck[i]))
            for i in np.lexsort((-sizes, ~named))
        ]

    def _batches(self) -> list[tuple[Array, Steps, Array]]:
        """Small ones, because the engine keeps the memory of its largest batch for good."""
        states, rows, _ = self.detector.before(self.states, self.steps, self.rows)
        parts = (slice(start, start + _BATCH) for start in range(0, len(self.steps), _BATCH))
        return [(states[part], self.steps[part], rows[part]) for part in parts]
