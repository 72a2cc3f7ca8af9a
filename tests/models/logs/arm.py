"""A damped arm under random commands, and tables of it."""

import csv

import numpy as np

from offmap_models.logs.formats import find_episodes
from offmap_models.logs.options import ReadOptions


def arm(rows, seed=0):
    """Each row's two joints, and the commands chosen next."""
    rng = np.random.default_rng(seed)
    states, actions = [rng.normal(0, 0.5, 2)], rng.uniform(-1, 1, (rows, 2))
    for action in actions[:-1]:
        states.append(0.95 * states[-1] + 0.1 * action + rng.normal(0, 0.002, 2))
    return np.array(states, np.float32), actions.astype(np.float32)


def arms(episodes=3, rows=30):
    """Several episodes, end to end."""
    return map(np.concatenate, zip(*(arm(rows, seed) for seed in range(episodes)), strict=True))


def write(path, columns):
    """A CSV file, from its columns by name, or else plain arrays."""
    if path.suffix == ".npz":
        np.savez(path, **columns)
    else:
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return path


def table(states, actions):
    return {"q0": states[:, 0], "q1": states[:, 1], "action0": actions[:, 0], "action1": actions[:, 1]}


def read(path, spaces=None, **options):
    return find_episodes([path], ReadOptions(**options), spaces)


def column(episode, name):
    return np.concatenate([rows[name] for rows in episode.read([name])])
