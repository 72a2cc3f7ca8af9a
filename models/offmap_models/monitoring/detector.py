"""A model's scorer and its halting rule together: steps in, decisions out.

A detector holds nothing about any agent. All that is known of one is a flat state vector, which the caller keeps:
[the scorer's, the calibrated rule's sums, another rule's memory, the task's, the clock's].
"""

import hashlib
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, get_args

import msgspec
import numpy as np

from offmap.errors import InputError
from offmap.protocol.finding import Finding
from offmap.protocol.messages import Source
from offmap.spaces import Array, Steps
from offmap_models.detection.calibrated_rule import CalibratedRule
from offmap_models.detection.rules import KLBound, Rule, choose_rule
from offmap_models.diagnosis.actions import action_names
from offmap_models.diagnosis.blame import Blame, blame
from offmap_models.diagnosis.place import locate
from offmap_models.diagnosis.sentences import sentence
from offmap_models.engines.selection import open_engine
from offmap_models.monitoring import clock
from offmap_models.scores.graph_io import Engine
from offmap_models.scores.scorer import Scorer
from offmap_models.storage.calibration_file import Calibration
from offmap_models.storage.model_folder import Model
from offmap_models.tasks.watcher import Watcher


class Decisions(NamedTuple):
    """One entry for each step. An invalid one keeps its state, has NaN scores, and has not `fired`.

    A `mistimed` step fired because of a gap or another rate, which is no novelty. `nearness` passes 1 where the
    calibrated rule fires, and unlike `cusum` it is not 0 for most nominal steps.
    """

    states: Array
    scores: Array
    cusum: Array | None
    fired: Array
    invalid: Array
    mistimed: Array | None = None
    nearness: Array | None = None
    ratios: Array | None = None
    """Each of the calibrated rule's statistics over its limit, [batch, statistics]."""
    failed: Array | None = None
    """Whether the attempt at the task has failed, for a model that knows its task."""


class Explanation(NamedTuple):
    finding: Finding | None
    reason: str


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
        self.model, self.source, self.actions = model, source, action_names(model)
        self.h_size = model.h_size if source == "agent" else 0
        self.dtype = model.spaces.dtype(self.h_size)
        engine = engine or open_engine(model, self.h_size, device)
        self.scorer = Scorer(engine, model.spaces, calibration.fits if calibration else None)
        self.names, self.specs = self.scorer.names, {spec.name: spec for spec in self.scorer.specs}
        self.palettes = calibration.palettes if calibration else {}
        self._rule_text, self._by_agent = rule, dict[str, Detector]()
        self._watcher = Watcher.load(model.spaces, calibration.task) if calibration else None
        self.tasks = self._watcher.names if self._watcher else ()
        self._excuse = self._watcher and self._watcher.excuser([spec.feature for spec in self.scorer.specs])
        self._set_rules(calibration)

    def _set_rules(self, calibration: Calibration | None) -> None:
        model, source = self.model, self.source
        self.calibration = calibration
        self.calibrated = (
            CalibratedRule(self.scorer.specs, calibration.channels, calibration.thresholds) if calibration else None
        )
        self._rule = choose_rule(self._rule_text, self.names, self.calibrated)
        self.rule = self._rule.name if self._rule else None
        self.statistic_names = self.calibrated.statistic_names if self.calibrated else ()
        specs = self.calibrated.statistic_specs if self.calibrated else ()
        self.statistic_features = [spec.feature or spec.key for spec in specs]
        self.limits = calibration.thresholds.limits if calibration else np.zeros(0)
        self.threshold = self.warning_level = self.longest_episode = fitted = None
        if calibration:
            thresholds = calibration.thresholds
            self.threshold, self.warning_level = thresholds.threshold, thresholds.warning_level
            # Where the limits do not rise after it, a longer episode breaks the budget, and the agent is warned.
            if thresholds.budget.false_halt_rate and not thresholds.longest_episode:
                self.longest_episode = calibration.longest_episode
            # Of chosen fields, so that a field added later does not stop stored evidence from resuming its state.
            fitted = [calibration.channels, thresholds.weights, self.threshold, *thresholds.plain_weights]
            fitted += [self._watcher.digest] if self._watcher else []
        self.digest = hashlib.sha256(msgspec.json.encode([model.digest, source, self.rule, fitted])).hexdigest()
        self._memories: dict[Rule, slice] = {}
        self._state_size = self.scorer.state_size
        for each in filter(None, dict.fromkeys([self.calibrated, self._rule])):
            self._memories[each] = slice(self._state_size, self._state_size + each.memory_size)
            self._state_size += each.memory_size
        self._task = slice(self._state_size, self._state_size + (self._watcher.state_size if self._watcher else 0))
        self._state_size = self._task.stop
        self._state_size += clock.STATE_SIZE if model.spaces.rate else 0
        self.step(self.initial_state()[None], np.zeros(1, self.dtype), np.zeros(1, int))

    def for_agent(self, agent: str) -> "Detector":
        """With the agent's own limits, if it has any. Its states fit this detector too, but its `digest` differs."""
        if self.calibration is None or agent not in self.calibration.agent_limits:
            return self
        if agent not in self._by_agent:
            own, thresholds = copy(self), self.calibration.thresholds.with_limits(self.calibration.agent_limits[agent])
            own._set_rules(replace(self.calibration, thresholds=thresholds, agent_limits={}))
            self._by_agent[agent] = own
        return self._by_agent[agent]

    @cached_property
    def statistics_digest(self) -> str:
        """Equal for two detectors whose statistics are the same, whatever their limits."""
        references = self.calibration.thresholds.references if self.calibration else None
        digest = hashlib.sha256(msgspec.json.encode([self.model.digest, self.source, self.statistic_names, references]))
        for fit in self.scorer.fits.values():
            for name in sorted(fit):
                digest.update(np.asarray(fit[name]).tobytes())
        return digest.hexdigest()

    def initial_state(self, task: str | None = None, midway: bool = False) -> Array:
        """For an attempt at one of `tasks`. One that is joined `midway`, as after a reconnection, is not judged."""
        state = np.zeros(self._state_size, np.float32)
        if self._watcher:
            state[self._task] = self._watcher.initial_state(task, midway)
        return state

    def before(self, states: Array, steps: Steps, rows: Array) -> tuple[Array, Array, clock.Timing | None]:
        """The states and rows that the scorer is given, which start afresh at row 0 and after a gap."""
        timing = None
        if rate := self.model.spaces.rate:
            timing = clock.check_timing(rate, states[:, -clock.STATE_SIZE :], steps["time"], rows)
            rows = timing.rows
        return states if rows.all() else np.where(rows[:, None] == 0, 0, states), rows, timing

    def step(self, states: Array, steps: Steps, rows: Array) -> Decisions:
        """One step each of a batch of agents. At row 0 the action is ignored, and all of the state but its task."""
        # Rows never mix, so a NaN spoils only its own, which is then discarded.
        with np.errstate(all="ignore"):
            kept, own_rows, timing = self.before(states, steps, rows)
            state, scores, _ = self.scorer.score(kept, steps, own_rows)
            parts, fired = [state], np.zeros(len(rows), bool)
            cusum = nearness = ratios = mistimed = failed = None
            if self._watcher and self._excuse:
                # An attempt goes on across a gap, so it is given the states and rows that no gap has restarted.
                attempts, failed, stuck = self._watcher.step(states[:, self._task], steps, rows)
                self._excuse(attempts, scores)
            for rule, place in self._memories.items():
                if rule is self.calibrated:
                    memory, cusum, nearness, ratios = self.calibrated.advance(kept[:, place], scores, own_rows)
                    fires = cusum > self.threshold
                else:
                    memory, fires = rule.update(kept[:, place], scores, own_rows)
                parts.append(memory)
                fired = fires if rule is self._rule else fired
            if self._watcher:
                parts.append(attempts)
                fired = fired | stuck if self._rule is self.calibrated else fired
            if timing:
                parts.append(timing.state)
                fired = fired | timing.halts
                mistimed = fired & timing.suspect
            following = np.concatenate(parts, axis=1, dtype=np.float32)
            invalid = ~(self.model.spaces.valid(steps, rows == 0) & np.isfinite(scores).all(1))
        if np.count_nonzero(invalid):
            following[invalid], scores[invalid], fired[invalid] = states[invalid], np.nan, False
            cusum, nearness = (None if each is None else np.where(invalid, np.nan, each) for each in (cusum, nearness))
            ratios = None if ratios is None else np.where(invalid[:, None], np.nan, ratios)
            failed = None if failed is None else failed & ~invalid
        return Decisions(following, scores, cusum, fired, invalid, mistimed, nearness, ratios, failed)

    def explain(self, states: Array, steps: Steps, row: int, step: int | None = None) -> Explanation:
        """Why one step fired or is invalid. `states` and `steps` have length 1, and the state is the one before.

        `step` is its number in the episode, if that differs from its `row`.
        """
        rows, rate = np.array([row]), self.model.spaces.rate
        decided, step = self.step(states, steps, rows), int(row if step is None else step)
        if decided.invalid[0]:
            fault = self.model.spaces.fault(steps, row == 0)
            return Explanation(None, str(fault or "the model's scores for this step are not finite"))
        if rate and decided.mistimed is not None and decided.mistimed[0]:
            late = clock.timing_finding(rate, decided.states[0, -clock.STATE_SIZE :], step)
            return Explanation(late, sentence(late, step, rate))
        if self._rule is None:
            return Explanation(None, "no rule is in force")
        within_limits = self._rule is self.calibrated and decided.ratios is not None and decided.ratios.max() <= 1
        if within_limits and (stuck := self.explain_failure(states, steps, row, step, halt=True)).finding:
            return stuck
        kept, rows, _ = self.before(states, steps, rows)
        blamed = self.blame(decided.states[0], decided.scores[0], int(rows[0]))
        with np.errstate(all="ignore"):
            found = self._find(blamed, kept, steps, rows)
        finding = replace(
            found, first_step=step if found.first_step is None else found.first_step + step - int(rows[0])
        )
        reason = sentence(finding, step, rate)
        # A finding that says so little is of little use without its figures, and so is a rule that the user chose.
        if self._rule is not self.calibrated or finding.kind in ("surprise", "calm"):
            reason = f"{reason}: {blamed.channel} {blamed.detail}"
        return Explanation(finding, reason)

    def explain_failure(
        self, states: Array, steps: Steps, row: int, step: int | None = None, halt: bool = False
    ) -> Explanation:
        """As `explain`, for the first step of an attempt that has `failed`, or for a `halt` by the task's model."""
        step = int(row if step is None else step)
        found = self._watcher.explain(states[:, self._task], steps, row, step, halt) if self._watcher else None
        return Explanation(
            found, sentence(found, step, self.model.spaces.rate) if found else "the attempt has not failed"
        )

    def _find(self, blamed: Blame, states: Array, steps: Steps, rows: Array) -> Finding:
        spec = self.specs[blamed.channel]
        if not blamed.is_error:
            return Finding(kind="calm", key=spec.key)
        found = locate(self.scorer, self.model.spaces, states, steps, int(rows[0]), spec, self.palettes, self.actions)
        return found or self.scorer.explain(spec.name, states, steps, rows) or Finding(kind="surprise", key=spec.key)

    def blame(self, state: Array, scores: Array, row: int) -> Blame:
        """For one step that fired, from its scores and the state after it."""
        assert self._rule is not None
        return blame(self._rule, state[self._memories[self._rule]], dict(zip(self.names, scores, strict=True)), row)


def detectors_by_source(
    model: Model, rule: str | None, device: str, make_detector: Callable[..., Detector] = Detector
) -> tuple[dict[Source, Detector], dict[Source, str]]:
    """A detector for each source of h that the model can serve, and why it cannot serve the others."""
    detectors, refused = {}, {}
    for source in get_args(Source):
        try:
            _check_bound(model, source, rule)
            detectors[source] = make_detector(model, source=source, rule=rule, device=device)
        except InputError as error:
            refused[source] = str(error)
    if not detectors:
        raise InputError(refused["model"])
    return detectors, refused


def _check_bound(model: Model, source: Source, rule: str | None) -> None:
    calibration = model.calibrations.get(source) or model.calibrations.get("model")
    rate = calibration.bound_rate if calibration else None
    if rule == KLBound.name and rate and rate.episodes > 0.5:
        raise InputError(
            f"the rule kl-bound would halt most good episodes of model {model.name}: {rate}. Use the default rule"
        )


def _check_source(model: Model, source: Source, rule: str | None) -> None:
    if source == "agent" and not model.h_size:
        raise InputError(f"model {model.name} cannot take an agent's own h")
    if model.calibrations and source not in model.calibrations and rule is None:
        logs = "episodes that log h" if source == "agent" else "any nominal episodes"
        raise InputError(f"model {model.name} has no calibration for h kept by the {source}: calibrate it on {logs}")
