"""This checkout beside an earlier release: `python -m benchmarks.speed.release OLD_PYTHON`.

OLD_PYTHON is the interpreter of another environment, with that release and its `service` extra installed.
Each release trains its own default model on the same logs. The two take turns, and each figure is a median.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import click
import gymnasium as gym
import numpy as np

from benchmarks.speed import load, services, subjects
from offmap import Recorded, Recorder
from offmap_models.drills.catches import table
from offmap_models.drills.playing import play
from offmap_models.lab.catalog import make_policy
from offmap_models.logs.formats import find_episodes

Figures = dict[str, float]
_ENVS = 64
_REPLAYED = 1000
_CAMERA_EPISODES = 20


@dataclass(frozen=True)
class Release:
    python: tuple[str, ...]
    folder: Path
    """Holds this release's models, and is beside the logs."""
    training: tuple[str, ...] = ()

    def run(self, *arguments: object) -> str:
        result = subprocess.run([*self.python, *map(str, arguments)], capture_output=True, text=True)
        if result.returncode:
            raise click.ClickException(f"{' '.join(result.args)} failed:\n{result.stderr}")
        return result.stdout

    def seconds(self, *arguments: object) -> float:
        start = time.perf_counter()
        self.run("-m", "offmap", *arguments)
        return time.perf_counter() - start

    def probe(self, *arguments: object) -> Figures:
        return json.loads(self.run(Path(__file__).with_name("probe.py"), *arguments))

    def trained(self, logs: Path) -> Path:
        model = self.folder / logs.name
        if not model.exists():
            budget = ["--steps-between-false-halts", "1e5"]
            self.run("-m", "offmap", "train", logs, *self.training, *budget, "--out", model)
            click.echo(f"{model}: family {json.loads((model / 'model.json').read_text())['family']}", err=True)
        return model


class Data(NamedTuple):
    walker: Path | None
    robot: Path | None


def _recorded(logs: Path, env_id: str, episodes: int, **arguments: bool) -> Path:
    if not logs.exists():
        with Recorded(gym.make(env_id, **arguments), logs) as env:
            policy = make_policy("random", env, 0)
            for seed in range(episodes):
                list(play(env, policy, seed))
    return logs


def local(release: Release, data: Data, seconds: float) -> Figures:
    logs = data.walker or _recorded(release.folder.parent / "walker", "Walker2d-v4", 20, terminate_when_unhealthy=False)
    model = release.trained(logs)
    return release.probe("local_step", model, logs, seconds) | release.probe("local_halt", model, logs)


def vector(release: Release, data: Data, seconds: float) -> Figures:
    model = release.trained(_recorded(release.folder.parent / "pendulum", "Pendulum-v1", 80))
    with services.running("offmap", model, release.folder, release.python) as service:
        return release.probe("vector", f"http://{load.HOST}:{service.port}", "Pendulum-v1", _ENVS, seconds)


def pixels(release: Release, data: Data, seconds: float) -> Figures:
    steps = subjects.steps(release.folder.parent)
    with services.running("offmap", Path("doorkey"), release.folder, release.python) as service:
        rate = load.run(load.StreamAgent, service.port, steps, 200, seconds)["steps_per_s"]
        agents = services.most_agents(service.port, steps, seconds, rate)
    return {"pixel_steps_per_s": rate, "pixel_agents_at_30_hz": agents}


def replay(release: Release, data: Data, seconds: float) -> Figures:
    """The time of replaying one episode is taken off, as the cost of starting."""
    logs = release.folder.parent / "replayed"
    rows = sum(episode.rows for episode in subjects.episodes(logs, _REPLAYED, "shortest-path"))
    times = [release.seconds("replay", "doorkey", path) for path in (*[min(logs.iterdir())] * 2, logs)]
    return {"replay_step_us": 1e6 * (times[2] - times[1]) / rows}


def joints(release: Release, data: Data, seconds: float) -> Figures:
    """A step of the robot's joints in `LocalMonitor`, with whatever the release watches by default."""
    if not (logs := release.folder.parent / "joints").exists():
        episodes, key = find_episodes([data.robot]), "observation.state"
        names = {"state": episodes[0].feature_names[key], "action": episodes[0].action_names}
        with Recorder(logs, names=names) as recorder:
            for episode in episodes:
                rows = list(episode.read([key, "action"]))
                states, actions = (np.concatenate([each[name] for each in rows]) for name in (key, "action"))
                recorder.reset(states[0])
                for action, state in zip(actions[1:], states[1:], strict=True):
                    recorder.step(action, state)
    if not (model := release.folder / "joints").exists():
        release.run("-m", "offmap", "train", logs, "--hz", 30, "--out", model)
    return {f"joints_{name}": value for name, value in release.probe("local_step", model, logs, seconds).items()}


def _part_of(dataset: Path, start: int, work: Path) -> Path:
    """A copy of some episodes of a v2.1 dataset, since an old release cannot be told to read only those."""
    part, numbers = work / f"part-{start}", range(start, start + _CAMERA_EPISODES)

    def others(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if name.startswith("episode_") and int(Path(name).stem[8:]) not in numbers]

    if not part.exists():
        listed = shutil.copytree(dataset, part, ignore=others, copy_function=shutil.copyfile) / "meta/episodes.jsonl"
        listed.write_text("".join(listed.read_text().splitlines(keepends=True)[numbers.start : numbers.stop]))
    return part


def camera(release: Release, data: Data, seconds: float) -> Figures:
    """Training on the robot's first episodes, and the drill on as many more."""
    first, then = (_part_of(data.robot, start, release.folder.parent) for start in (0, _CAMERA_EPISODES))
    with TemporaryDirectory() as folder:
        return {
            "camera_train_s": release.seconds("train", first, "--out", f"{folder}/m"),
            "camera_drill_s": release.seconds("drill", f"{folder}/m", then),
        }


CASES: dict[str, Callable[[Release, Data, float], Figures]] = {
    case.__name__: case for case in (local, vector, pixels, replay, joints, camera)
}


@click.command()
@click.argument("old_python", type=click.Path(exists=True, dir_okay=False))
@click.option("--case", "cases", multiple=True, type=click.Choice(list(CASES)), help="Repeatable.  [default: all]")
@click.option("--walker", type=click.Path(exists=True, path_type=Path), help="Walker2d logs.  [default: random ones]")
@click.option("--robot", type=click.Path(exists=True, path_type=Path), help="A LeRobot dataset, for joints and camera.")
@click.option("--work", type=click.Path(file_okay=False, path_type=Path), help="Keep logs and models here.")
@click.option("--seconds", default=3.0, help="The length of one measurement.")
@click.option("--rounds", default=3)
def main(
    old_python: str,
    cases: tuple[str, ...],
    walker: Path | None,
    robot: Path | None,
    work: Path | None,
    seconds: float,
    rounds: int,
) -> None:
    with TemporaryDirectory() as scratch:
        work = work or Path(scratch)
        os.environ["XDG_STATE_HOME"] = scratch
        # -I keeps this checkout off the old release's path. Its network trains briefly, which changes no timing.
        old = Release((old_python, "-I"), work / "old", ("--updates", "50"))
        releases = old, Release((sys.executable,), work / "new")
        for release in releases:
            release.folder.mkdir(parents=True, exist_ok=True)
        lines = []
        for case in cases or [name for name in CASES if robot or name not in ("joints", "camera")]:
            turns = [
                [CASES[case](release, Data(walker, robot), seconds) for release in releases] for _ in range(rounds)
            ]
            for name in turns[0][0]:
                then, now = (median(figures[name] for figures in side) for side in zip(*turns, strict=True))
                slower, quicker = (now, then) if name.endswith(("_us", "_train_s", "_drill_s")) else (then, now)
                lines.append([name, f"{then:,.0f}", f"{now:,.0f}", f"{quicker / slower:.2f}x" if slower else "-"])
    click.echo(table(["Figure", "Old", "New", "Gain"], lines))


if __name__ == "__main__":
    main()
