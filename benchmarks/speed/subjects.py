"""The models and episodes that are timed."""

from pathlib import Path

import numpy as np

from offmap.envs.recorder import Recorded
from offmap.spaces import Steps
from offmap_models.detection.budget import Budget
from offmap_models.drills.playing import play
from offmap_models.lab import doorkey
from offmap_models.lab.catalog import make_policy
from offmap_models.loading.open_model import open_model
from offmap_models.logs.episode import Episode
from offmap_models.logs.formats import find_episodes
from offmap_models.storage.model_folder import Model, create_model
from offmap_models.training.calibration import calibrate
from offmap_models.worlds import families


def episodes(folder: Path, count: int, policy: str = "random") -> list[Episode]:
    """DoorKey logs, recorded once. A random policy's mostly last the full 360 steps."""
    if not folder.exists():
        with Recorded(doorkey.make(), folder) as env:
            act = make_policy(policy, env, 0)
            for seed in range(count):
                list(play(env, act, seed))
    return find_episodes([folder])


def short_episodes(scratch: Path) -> list[Episode]:
    return episodes(scratch / "short", 24, "shortest-path")


def steps(scratch: Path) -> Steps:
    """One nominal episode, which every agent plays over and over."""
    return np.concatenate(list(short_episodes(scratch)[0].steps(open_model("doorkey").spaces)))


def model(size: str, scratch: Path) -> Model:
    """The shipped model, or an untrained one of the paper's size: time does not depend on the weights."""
    shipped, folder = open_model("doorkey"), scratch / size
    if size == "small":
        return shipped
    if not folder.exists():
        preset = families.PRESETS[size]
        world = families.build(preset.family, shipped.spaces, preset.config)
        made = create_model(folder, world, preset.family, preset.config, origin={})
        made.save(folder, calibrate(made, short_episodes(scratch), Budget(0.1)))
    return open_model(folder)
