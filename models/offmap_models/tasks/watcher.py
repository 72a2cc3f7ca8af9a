"""Judging attempts at a task, step by step. A watcher holds nothing about any agent.

An agent's state is [the task that it was told, then for each task: whether it failed, its route and its contacts].
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from offmap.errors import InputError
from offmap.protocol.finding import Finding
from offmap.spaces import Array, Spaces, Steps
from offmap_models.common.compiled import floats
from offmap_models.scores.features import feature_keys, feature_names, features, vector_keys
from offmap_models.scores.source import Fit
from offmap_models.tasks import contacts, route
from offmap_models.tasks.contacts import Contacts, Joints
from offmap_models.tasks.route import Cause, Route, Usual
from offmap_models.tasks.stages import Stages

FAILURES = (*route.SCORES, "overtime", *contacts.SCORES[:2])
"""The scores that fail an attempt, above limits that are calibrated. The others halt the agent, above 1."""
FAILURE_KINDS = ("empty_grasp", "dropped", "skipped", "no_progress", "circling", "overtime", "off_course")
SCORES = (*FAILURES, "pressing", "overrun")
_OVERTIME, _PRESSING, _OVERRUN = map(SCORES.index, ("overtime", "pressing", "overrun"))
# As multiples of the longest good attempt.
_OVERTIME_FACTOR, _OVERRUN_FACTOR = 1.5, 3
_UNTOLD, _UNWATCHED = 0, -1


class Facts(msgspec.Struct, frozen=True):
    """About one task. Lengths are in steps."""

    name: str | None
    attempts: int
    longest: int = 0
    moment: int = 0
    final_stage: int | None = None
    """Where a time limit ended most good attempts: the stage that all of them had reached by then."""
    left_out: str | None = None
    """Why the task is not watched, if it is not."""


class Summary(msgspec.Struct, frozen=True):
    tasks: list[Facts]
    false_failure_rate: float
    asked_rate: float | None = None


class Task(NamedTuple):
    facts: Facts
    route: Route
    contacts: Contacts

    @property
    def state_size(self) -> int:
        return 1 + self.route.state_size + self.contacts.state_size

    def advance(self, states: Array, start: int, agents: Array, rows: Array, readings: Array, commands: Array) -> Array:
        """[rows, `SCORES`]. Each row moves on `states[agents[row], start:]` in place."""
        scores, longest = np.empty((len(rows), len(SCORES)), np.float32), self.facts.longest
        scores[:, :_OVERTIME], stages = self.route.advance(states, start + 1, agents, readings)
        start_of_contacts = start + 1 + self.route.state_size
        scores[:, _OVERTIME + 1 : _OVERRUN] = self.contacts.advance(
            states, start_of_contacts, agents, readings, commands
        )
        scores[:, _OVERTIME] = rows / (_OVERTIME_FACTOR * longest)
        scores[:, _OVERRUN] = rows / (_OVERRUN_FACTOR * longest)
        if self.facts.final_stage is not None and rows.max() >= longest:
            # Nothing is known of what follows the time limit, and an agent that has done its task may go on for ever.
            done = (rows >= longest) & (stages >= self.facts.final_stage)
            scores[done, :_PRESSING] = scores[done, _OVERRUN] = 0
        return scores

    def play(self, readings: Array, commands: Array) -> tuple[Array, Array]:
        """One attempt's scores, and the state after it."""
        state, rows = np.zeros((1, self.state_size), np.float32), np.arange(len(readings))
        return self.advance(state, 0, np.zeros_like(rows), rows, readings, commands), state[0]

    def cause(self, score: str, state: Array, row: int, readings: Array, commands: Array) -> Cause:
        if score in ("overtime", "overrun"):
            return Cause(score, expected=self.facts.longest, steps=row + 1)
        # Whichever score passed its limit first, an empty gripper is best described as that.
        touch = self.contacts.cause(score, state[1 + self.route.state_size :], readings, commands)
        return touch or self.route.cause(score, state[1:], readings)


def pack(summary: Summary, tasks: Sequence[Task | None], limits: Array) -> Fit:
    fit = {"summary": np.frombuffer(msgspec.json.encode(summary), np.uint8), "limits": floats(limits)}
    for number, task in enumerate(tasks):
        for part in (task.route.stages, task.route.usual, task.contacts.joints) if task else ():
            fit |= {f"{number}.{name}": values for name, values in part._asdict().items()}
    return fit


def summary_of(fit: Fit) -> Summary:
    return msgspec.json.decode(fit["summary"].tobytes(), type=Summary)


def _unpack(fit: Fit, number: int, facts: Facts, spaces: Spaces) -> Task:
    stages, usual, joints = (
        [np.array(fit[f"{number}.{name}"], order="C") for name in part._fields] for part in (Stages, Usual, Joints)
    )
    task = Task(facts, Route(Stages(*stages), Usual(*usual)), Contacts(Joints(*joints), facts.moment))
    width = len(feature_names(spaces))
    if not (task.route.fits(width) and task.contacts.fits(width, len(spaces.actions.low))):
        raise InputError("the model of the task does not fit this model's readings and commands")
    return task


class Judged(NamedTuple):
    """One entry for each step. `failed` stays set until the next row 0."""

    states: Array
    failed: Array
    halts: Array


class Watcher:
    def __init__(self, spaces: Spaces, fit: Fit) -> None:
        self._spaces, self._keys, self.summary = spaces, vector_keys(spaces), summary_of(fit)
        self.names = tuple(facts.name for facts in self.summary.tasks if facts.name is not None)
        self.digest = hashlib.sha256(b"".join(fit[name].tobytes() for name in sorted(fit))).hexdigest()
        self._limits = np.append(fit["limits"], floats([1, 1]))
        self.tasks = {
            number: _unpack(fit, number, facts, spaces)
            for number, facts in enumerate(self.summary.tasks)
            if not facts.left_out
        }
        ends = np.cumsum([1, *(task.state_size for task in self.tasks.values())]).tolist()
        self._starts, self.state_size = dict(zip(self.tasks, ends, strict=False)), ends[-1]

    @classmethod
    def load(cls, spaces: Spaces, fit: Fit) -> "Watcher | None":
        """None if there is no task to watch."""
        return cls(spaces, fit) if fit and not all(facts.left_out for facts in summary_of(fit).tasks) else None

    def initial_state(self, task: str | None = None, midway: bool = False) -> Array:
        """An attempt that is joined `midway` is not judged. One that names no task fails only if it fails them all."""
        state, names = np.zeros(self.state_size, np.float32), [facts.name for facts in self.summary.tasks]
        if task is not None and self.names:
            if task not in self.names:
                raise InputError(f'the model knows no task "{task:.80}": it knows {", ".join(self.names):.300}')
            state[0] = names.index(task) + 1
        if midway or (state[0] - 1 not in self.tasks if state[0] else len(self.tasks) < len(names)):
            state[0] = _UNWATCHED
        return state

    def excuser(self, scored_features: Sequence[str | None]) -> Callable[[Array, Array], None]:
        """For scores of these features: a function of the states after a step and its scores, which zeroes those of
        a gripper while it meets an object, or none. That is no fault of the robot.
        """
        names = feature_names(self._spaces)
        excuses = {
            self._starts[number] + 1 + task.route.state_size + place: names[feature]
            for number, task in self.tasks.items()
            for feature, place in task.contacts.excuses
        }
        places = np.array(list(excuses), int)
        columns = floats([[own == each for own in scored_features] for each in excuses.values()])

        def excuse(states: Array, scores: Array) -> None:
            if excuses:
                scores[states[:, places] @ columns > 0] = 0

        return excuse

    def number_of(self, task: str | None) -> int | None:
        """None if that task is not watched."""
        return next((n for n, each in self.tasks.items() if each.facts.name == task or not self.names), None)

    def first_failure(self, number: int, readings: Array, commands: Array) -> tuple[int, str] | None:
        """The row at which a whole attempt fails, and the finding's kind."""
        task = self.tasks[number]
        ratios = (task.play(readings, commands)[0] / self._limits)[:, :_PRESSING]
        if ratios.max() <= 1:
            return None
        row = int(np.argmax(ratios.max(1) > 1))
        _, state = task.play(readings[: row + 1], commands[: row + 1])
        return row, task.cause(SCORES[ratios[row].argmax()], state, row, readings[row], commands[row]).kind

    def step(self, states: Array, steps: Steps, rows: Array) -> Judged:
        """At row 0 the state is ignored, but for the task that it names."""
        return self._step(states, steps, rows)[0]

    def _step(self, states: Array, steps: Steps, rows: Array) -> tuple[Judged, dict[int, Array]]:
        states, told = floats(states), states[:, 0]
        if not rows.all():
            states[rows == 0, 1:] = 0
        readings, commands = features(steps, self._keys), floats(steps["action"])
        failed, ratios = told != _UNWATCHED, {}
        halts = failed.copy()
        for number, task in self.tasks.items():
            agents, start = np.flatnonzero((told <= _UNTOLD) | (told == number + 1)), self._starts[number]
            if len(agents):
                own = slice(None) if len(agents) == len(rows) else agents
                ratios[number] = task.advance(states, start, agents, rows[own], readings[own], commands[own])
                ratios[number] /= self._limits
                if (over := ratios[number] > 1).any():
                    states[agents[over[:, :_PRESSING].any(1)], start] = 1
                failed[own] &= states[own, start] > 0
                halts[own] &= over[:, _PRESSING:].any(1)
        return Judged(states, failed, halts), ratios

    def explain(self, states: Array, steps: Steps, row: int, step: int, halt: bool = False) -> Finding | None:
        """Why a single step failed its attempt, or else was a `halt`. The state is the one before it."""
        judged, ratios = self._step(states, steps, np.array([row]))
        if not (judged.halts if halt else judged.failed)[0]:
            return None
        first, last = (_PRESSING, len(SCORES)) if halt else (0, _PRESSING)
        # Among several tasks, the one that held out longest is the one that was attempted.
        number = min(ratios, key=lambda each: states[0, self._starts[each]] * (row > 0))
        score = SCORES[first + int(ratios[number][0, first:last].argmax())]
        state, readings = judged.states[0, self._starts[number] :], features(steps, self._keys)[0]
        kind, feature, observed, expected, age = self.tasks[number].cause(
            score, state, row, readings, steps["action"][0]
        )
        return Finding(
            kind=kind,
            key=None if feature is None else feature_keys(self._spaces)[feature],
            feature=None if feature is None else feature_names(self._spaces)[feature],
            first_step=step + 1 - age,
            observed=observed,
            expected=expected,
        )
