"""Fitting a tabular model, which takes one pass over the episodes and no gradients."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from offmap.spaces import Array, Key, Spaces
from offmap_models.common.progress import tracked
from offmap_models.logs.episode import Episode
from offmap_models.storage.model_folder import TRAINED_ON, Model, create_model
from offmap_models.worlds.tabular import Tabular, TabularConfig


def count_table(episodes: Sequence[Episode], spaces: Spaces, folder: Path) -> Model:
    started = time.monotonic()
    world = Tabular(_as_discrete(episodes, spaces), TabularConfig())
    counts, starts = np.zeros(world.counts.shape), np.zeros(world.starts.shape)
    for episode in tracked(episodes, "counting"):
        states, actions = _path(episode, world.spaces)
        starts[states[0]] += 1
        np.add.at(counts, (states[:-1], actions[1:], states[1:]), 1)
    world.fill(torch.from_numpy(counts), torch.from_numpy(starts))
    origin = {"episodes": len(episodes), "steps": sum(episode.rows for episode in episodes)}
    origin |= {"updates": int(counts.sum()), "seconds": round(time.monotonic() - started)}
    notes = {TRAINED_ON: "".join(sorted(f"{episode.identity}\n" for episode in episodes))}
    return create_model(folder, world, "tabular", world.config.model_dump(), origin=origin, notes=notes)


def _path(episode: Episode, spaces: Spaces) -> tuple[Array, Array]:
    steps, [name] = np.concatenate(list(episode.valid_steps(spaces))), spaces.observations
    return steps["observation"][name].astype(int), (steps["action"][:, 0] - spaces.actions.low[0]).astype(int)


def _as_discrete(episodes: Sequence[Episode], spaces: Spaces) -> Spaces:
    """A log that declares no spaces has its states as plain numbers: the largest one then ends the table."""
    (name, key), *others = spaces.observations.items()
    if others or key.shape != (1,):
        return spaces
    pieces = [steps["observation"][name] for episode in episodes for steps in episode.valid_steps(spaces)]
    values = np.concatenate(pieces)
    if values.min() < 0 or (values != np.rint(values)).any():
        return spaces
    return replace(spaces, observations={name: Key("discrete", (), classes=int(values.max()) + 1)})
