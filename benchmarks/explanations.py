"""Whether a halt's explanation points at the cause: the heat map at lava, and the ranking at a stuck sensor."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from itertools import count, islice
from pathlib import Path

import click
import numpy as np

from offmap.spaces import Array, Steps
from offmap_models.diagnosis.place import peak, subject_and_side
from offmap_models.drills.env_faults import Stuck
from offmap_models.drills.trials import Trial, first_halts, trial
from offmap_models.lab import doorkey
from offmap_models.lab.catalog import make_env, make_policy
from offmap_models.loading.open_model import open_model
from offmap_models.monitoring.detector import Detector
from offmap_models.monitoring.scene import Scene
from offmap_models.scores.features import feature_names, features, vector_keys
from offmap_models.storage.model_folder import Model

WINDOW = 15
TILE = 8
FIRST_SEED = 2_000_000
SENSED_TASKS = ("CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCarContinuous-v0")
LONGEST_EPISODE = 60


def halted_scenes(detector: Detector, play: Callable[[int], Trial], episodes: int) -> Iterator[tuple[Trial, Scene]]:
    """Of `episodes` in which the novelty shows, those that are halted from its onset on."""
    played = map(play, count(FIRST_SEED))
    trials = list(islice((each for each in played if each.onset is not None), episodes))
    for each, halt in zip(trials, first_halts(detector, trials), strict=True):
        if halt is not None and each.onset is not None and halt >= each.onset:
            yield each, Scene.play(detector, [each.steps], (0, detector.initial_state()), halt, before=WINDOW)


def peak_is_on_lava(scene: Scene) -> bool:
    """In the picture that the console opens with."""
    channel = scene.channel() or ""
    [picture], (_, side) = scene.pictures(channel), subject_and_side(channel)
    seen = picture.seen[scene.focus]
    x, y = (pixel // TILE * TILE for pixel in peak(picture.heat(side)[scene.focus]))
    return is_lava(seen[y : y + TILE, x : x + TILE])


def is_lava(tile: Array) -> bool:
    """Nothing else in the room is orange all over."""
    red, green, blue = np.median(tile, axis=(0, 1))
    return bool(red > green + 30 > blue + 60)


def stuck_feature(detector: Detector, steps: Steps, onset: int) -> str:
    values = features(steps, vector_keys(detector.model.spaces))[onset - 1 :]
    [index] = np.flatnonzero((values == values[0]).all(0))
    return feature_names(detector.model.spaces)[index]


def trained(task: str, folder: Path) -> Model:
    """By the commands that a user would type."""
    logs, model = folder / f"{task}-logs", folder / task
    if not model.exists():
        record = ["record", task, "--policy", "random", "--episodes", 200, "--max-steps", LONGEST_EPISODE]
        for command in ([*record, "--seed", 1, "--out", logs], ["train", logs, "--updates", 100, "--out", model]):
            subprocess.run([sys.executable, "-m", "offmap", *map(str, command)], check=True, stdout=subprocess.DEVNULL)
    return open_model(model)


def show(name: str, hits: list[bool], episodes: int) -> None:
    share = f"{np.mean(hits):.1%}" if hits else "-"
    click.echo(f"{name:34} {len(hits)} of {episodes} halted; right in {sum(hits)} ({share})")


@click.group()
def main() -> None: ...


@main.command()
@click.argument("model_name", metavar="[MODEL]", default="doorkey")
@click.option("--episodes", default=300)
def lava(model_name: str, episodes: int) -> None:
    detector, env = Detector(open_model(model_name)), doorkey.make("LavaGap")
    policy = make_policy("competent", env, FIRST_SEED)
    scenes = halted_scenes(detector, lambda seed: trial(env, policy, detector.model.spaces, seed, WINDOW), episodes)
    show("LavaGap", [peak_is_on_lava(scene) for _, scene in scenes], episodes)


@main.command()
@click.argument("tasks", nargs=-1)
@click.option("--episodes", default=200)
@click.option("--keep", type=click.Path(path_type=Path), help="A folder for the models, to use them again.")
def stuck(tasks: tuple[str, ...], episodes: int, keep: Path | None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for task in tasks or SENSED_TASKS:
            show(f"stuck: {task}", stuck_hits(task, Detector(trained(task, keep or Path(scratch))), episodes), episodes)


def stuck_hits(task: str, detector: Detector, episodes: int) -> list[bool]:
    env = Stuck(make_env(task), start=1)
    policy = make_policy("random", env, FIRST_SEED)

    def play(seed: int) -> Trial:
        env.start = 5 + seed % (LONGEST_EPISODE - WINDOW - 5)
        return trial(env, policy, detector.model.spaces, seed, WINDOW)

    return [
        scene.features(scene.channel())[0].name == stuck_feature(detector, each.steps, each.onset or 1)
        for each, scene in halted_scenes(detector, play, episodes)
    ]


if __name__ == "__main__":
    main()
