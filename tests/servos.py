"""Logs of position-controlled joints with lag and friction, as demonstrations give them."""

import numpy as np
from scipy.signal import lfilter

from offmap.protocol.episode_file import CLOCK
from offmap.spaces import Actions
from offmap_models.detection.budget import Budget
from offmap_models.logs.episode import Column, Episode
from offmap_models.training.calibration import calibrate
from offmap_models.training.effort import Effort
from offmap_models.training.fitting import train
from offmap_models.training.spaces import infer_spaces
from offmap_models.worlds.families import PRESETS

JOINTS = ("base", "shoulder", "elbow", "wrist")
RATE = 30


def demonstration(seed, rows=240):
    """The readings, and the command that led to each."""
    rng = np.random.default_rng(seed)
    commands = lfilter([0.02], [1, -1.9, 0.905], rng.normal(size=(rows + 100, len(JOINTS))), axis=0)[100:]
    readings = np.empty_like(commands)
    position = commands[0]
    for row, command in enumerate(commands):
        gap = command - position
        readings[row] = position = position + 0.3 * np.sign(gap) * np.maximum(np.abs(gap) - 0.01, 0)
    return readings + rng.normal(0, 5e-4, readings.shape), commands


def logged(name, readings, commands, times=None, rate=RATE, **more):
    arrays = {"state": readings, "action": commands, **more}
    if rate:
        arrays[CLOCK] = np.arange(len(readings)) / rate if times is None else times
    return Episode(
        name=name,
        identity=name,
        rows=len(readings),
        columns={key: Column(array.shape[1:], array.dtype) for key, array in arrays.items()},
        read=lambda names: iter([{key: arrays[key] for key in names}]),
        actions=Actions("continuous", (-1,) * commands.shape[1], (1,) * commands.shape[1], bounded=False),
        feature_names={"state": JOINTS[: readings.shape[1]]},
        rate=rate,
        timing_stated=True,
    )


def demonstrations(seeds, change=lambda readings, commands: (readings, commands), rows=240):
    return [logged(f"episode-{seed}", *change(*demonstration(seed, rows))) for seed in seeds]


def fit(episodes, folder, budget=None, keys=()):
    """As `offmap train --arch none` does."""

    model = train([], infer_spaces(episodes, keys), PRESETS["none"], Effort(), folder)
    return model.save(folder / "servos", calibrate(model, episodes, budget or Budget(0.05)))
