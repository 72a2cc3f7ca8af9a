"""Finding regime changes with a frozen table and the calibrated rule, through the service's own scorer."""

from typing import NamedTuple

import numpy as np
import torch

from offmap.spaces import Actions, Array, Key, Spaces
from offmap_models.detection.budget import DEFAULT_RATE, Budget
from offmap_models.detection.fitting import fit_rule
from offmap_models.engines.eager import EagerEngine
from offmap_models.lab.janus.agents import draw_uniforms, walk
from offmap_models.lab.janus.grid import ACTIONS, MAX_STEPS, START, STATES
from offmap_models.lab.janus.study import EPISODES
from offmap_models.scores.graph import ScoringGraph
from offmap_models.scores.scorer import Scorer
from offmap_models.worlds.tabular import Tabular, TabularConfig

WINDOW = 5
CALIBRATION_EPISODES, NOMINAL_EPISODES, REPEATS = 400, 200, 10
SPACES = Spaces({"state": Key("discrete", (), classes=STATES)}, Actions("discrete", (0.0,), (ACTIONS - 1.0,)))


class Detection(NamedTuple):
    """The share of the repeats of a change that were found within WINDOW episodes, and of nominal episodes halted."""

    found: float
    false_alarms: float


def detect_change(policy: Array, before: Array, after: Array, rng: np.random.Generator) -> dict[str, Detection]:
    """With all the model's scores, and with the prediction error alone. Nothing is fitted on the slips `after`."""
    scorer = Scorer(EagerEngine(ScoringGraph(_frozen(policy, before, rng), 0), torch.device("cpu")), SPACES)
    known = _scores(scorer, policy, before, draw_uniforms(rng, CALIBRATION_EPISODES + NOMINAL_EPISODES))
    changed = _scores(scorer, policy, after, draw_uniforms(rng, REPEATS * WINDOW))
    detections = {}
    for name, columns in {"all": slice(None), "kl": slice(1)}.items():
        episodes = [scores[:, columns] for scores in known + changed]
        halted = _halted(episodes[:CALIBRATION_EPISODES], episodes[CALIBRATION_EPISODES:])
        found = halted[NOMINAL_EPISODES:].reshape(REPEATS, WINDOW).any(1)
        detections[name] = Detection(float(found.mean()), float(halted[:NOMINAL_EPISODES].mean()))
    return detections


def _frozen(policy: Array, slip: Array, rng: np.random.Generator) -> Tabular:
    counts = np.zeros((STATES, ACTIONS, STATES))
    for step in walk(policy[None], slip[None], np.zeros(EPISODES, int), draw_uniforms(rng, EPISODES)):
        np.add.at(counts, (step.states, step.actions, step.following), 1)
    world = Tabular(SPACES, TabularConfig())
    world.fill(torch.from_numpy(counts), EPISODES * torch.eye(STATES)[START])
    return world


def _scores(scorer: Scorer, policy: Array, slip: Array, uniforms: Array) -> list[Array]:
    """Each episode's scores, [rows, channels]."""
    episodes = np.arange(len(uniforms))
    rows = [(episodes, np.zeros(len(uniforms)), np.full(len(uniforms), START))]
    walked = walk(policy[None], slip[None], 0 * episodes, uniforms)
    rows += [(step.running, step.actions, step.following) for step in walked]
    states, lengths = np.zeros((len(uniforms), scorer.state_size), np.float32), np.zeros(len(uniforms), int)
    scores = np.zeros((len(uniforms), MAX_STEPS + 1, len(scorer.names)), np.float32)
    for row, (running, actions, observations) in enumerate(rows):
        steps = SPACES.pack_rows({"state": observations}, actions, first=False)
        scored = scorer.score(states[running], steps, np.full(len(running), row))
        states[running], scores[running, row], lengths[running] = scored.states, scored.scores, row + 1
    return [episode[:length] for episode, length in zip(scores, lengths, strict=True)]


def _halted(calibration: list[Array], episodes: list[Array]) -> Array:
    rule = fit_rule(calibration, Budget(DEFAULT_RATE)).thresholds
    return np.array([path.max() for path in rule.statistics(episodes)]) > rule.threshold
