"""A model's scorer and its halting rule together: steps in, decisions out.

A detector holds nothing about any agent. All that is known of one is a flat state vector,
[the scorer's, the calibrated rule's sums, another rule's memory], which the caller keeps.
"""

import hashlib
from collections.abc import Callable
from typing import NamedTuple, get_args

import msgspec
import numpy as np

from offmap.errors import InputError
from offmap.spaces import Array, Steps
from offmap_models.detection.blame import Blame
from offmap_models.detection.calibrated_rule import CalibratedRule
from offmap_models.detection.rules import Rule, choose_rule
from offmap_models.diagnosis.place import locate
from offmap_models.engines.selection import open_engine
from offmap_models.scores.graph_io import Engine
from offmap_models.scores.scorer import Scorer
from offmap_models.storage.model_folder import Model, Source


class Decisions(NamedTuple):
    """One entry for each step. An invalid one keeps its state, has NaN scores, and has not `fired`."""

    states: Array
    scores: Array
    cusum: Array | None
    fired: Array
    invalid: Array


class Detector:
    def __init__(
        self,
        model: Model,
        source: Source = "model",
        rule: str | None = None,
        device: str = "cpu",
        engine: Engine | None = None,
    ) -> None:
        _check_source(model, source, rule)
        calibration = model.calibrations.get(source)
        self.model, self.source = model, source
        self.h_size = model.h_size if source == "agent" else 0
        self.dtype = model.spaces.dtype(self.h_size)
        engine = engine or open_engine(model, self.h_size, device)
        scales = (calibration.features, calibration.patch_scales) if calibration else ()
        self.scorer = Scorer(engine, model.spaces, *scales)
        self.names = self.scorer.names
        self._cusum = CalibratedRule(self.names, calibration.channels, calibration.thresholds) if calibration else None
        self._rule = choose_rule(rule, self.names, self._cusum)
        self.rule = self._rule.name if self._rule else None
        self.palettes = calibration.palettes if calibration else {}
        self.threshold = calibration.thresholds.threshold if calibration else None
        self.warning_level = calibration.thresholds.warning_level if calibration else None
        per_episode = calibration and calibration.thresholds.budget.false_halt_rate
        self.longest_episode = calibration.longest_episode if calibration and per_episode else None
        # Of chosen fields, so that a field added later does not stop stored evidence from resuming its state.
        fitted = calibration and [calibration.channels, calibration.thresholds.weights, self.threshold]
        self.digest = hashlib.sha256(msgspec.json.encode([model.digest, source, self.rule, fitted])).hexdigest()
        self._memories: dict[Rule, slice] = {}
        self._state_size = self.scorer.state_size
        for each in filter(None, dict.fromkeys([self._cusum, self._rule])):
            self._memories[each] = slice(self._state_size, self._state_size + each.memory_size)
            self._state_size += each.memory_size
        self.step(self.initial_state()[None], np.zeros(1, self.dtype), np.zeros(1, int))

    def initial_state(self) -> Array:
        return np.zeros(self._state_size, np.float32)

    def step(self, states: Array, steps: Steps, rows: Array) -> Decisions:
        """Judge one step each of a batch of agents. At row 0 the state and the action are ignored."""
        first = rows == 0
        # Rows never mix, so a NaN spoils only its own, which is then discarded.
        with np.errstate(all="ignore"):
            scored = self.scorer.score(states, steps, first)
            parts, fired, cusum = [scored.states], np.zeros(len(rows), bool), None
            kept = np.where(first[:, None], 0, states) if np.count_nonzero(first) else states
            for rule, place in self._memories.items():
                if rule is self._cusum:
                    memory, cusum = self._cusum.advance(kept[:, place], scored.scores, rows)
                    fires = cusum > self.threshold
                else:
                    memory, fires = rule.update(kept[:, place], scored.scores, rows)
                parts.append(memory)
                fired = fires if rule is self._rule else fired
            following = np.concatenate(parts, axis=1, dtype=np.float32)
            scores = scored.scores.astype(np.float32, copy=False)
            invalid = ~(self.model.spaces.valid(steps, first) & np.isfinite(scores).all(1))
        if np.count_nonzero(invalid):
            following[invalid], scores[invalid], fired[invalid] = states[invalid], np.nan, False
            cusum = None if cusum is None else np.where(invalid, np.nan, cusum)
        return Decisions(following, scores, cusum, fired, invalid)

    def reason(self, states: Array, steps: Steps, row: int) -> str:
        """Why one step fired or is invalid. `states` and `steps` have length 1, and the state is the one before."""
        row = int(np.ravel(row)[0])
        judged = self.step(states, steps, np.array([row]))
        if judged.invalid[0]:
            return str(self.model.spaces.fault(steps, row == 0) or "the model's scores for this step are not finite")
        if self._rule is None:
            return "no rule is in force"
        channel, finding, is_error = self.blame(judged.states[0], judged.scores[0], row)
        place = is_error and locate(self.scorer, self.model.spaces, states, steps, row, channel, self.palettes)
        return f"{channel} {finding}; {place}" if place else f"{channel} {finding}"

    def blame(self, state: Array, scores: Array, row: int) -> Blame:
        """For one step that fired, from its scores and the state after it."""
        assert self._rule is not None
        return self._rule.blame(state[self._memories[self._rule]], scores, row)


def detectors_by_source(
    model: Model, rule: str | None, device: str, make_detector: Callable[..., Detector] = Detector
) -> tuple[dict[Source, Detector], dict[Source, str]]:
    """A detector for each source of h that the model can serve, and why it cannot serve the others."""
    detectors, refused = {}, {}
    for source in get_args(Source):
        try:
            detectors[source] = make_detector(model, source=source, rule=rule, device=device)
        except InputError as error:
            refused[source] = str(error)
    if not detectors:
        raise InputError(refused["model"])
    return detectors, refused


def _check_source(model: Model, source: Source, rule: str | None) -> None:
    if source == "agent" and not model.h_size:
        raise InputError(f"model {model.name} cannot take an agent's own h")
    if model.calibrations and source not in model.calibrations and rule is None:
        logs = "episodes that log h" if source == "agent" else "any nominal episodes"
        raise InputError(f"model {model.name} has no calibration for h kept by the {source}: calibrate it on {logs}")
