"""Adapts a model to one novelty by each method, then tries it on fresh episodes of both regimes and of the others.

Run as `python -m benchmarks.adaptation TASK --work DIR`. What DIR already holds is not made again.
"""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import click
import gymnasium as gym
import numpy as np

from offmap.cli import offmap
from offmap.envs.recorder import Recorded
from offmap.spaces import Array
from offmap_models.adaptation.measures import feature_spreads, measure
from offmap_models.adaptation.report import REPORT
from offmap_models.checks.sampling import scorable
from offmap_models.drills.log_drill import HeldOut
from offmap_models.drills.playing import Env, play
from offmap_models.drills.trials import delays, first_halts, trial
from offmap_models.lab import doorkey
from offmap_models.lab.catalog import make_policy
from offmap_models.loading.open_model import open_model
from offmap_models.logs.formats import find_episodes
from offmap_models.monitoring.detector import Detector
from offmap_models.storage.model_folder import Model

RESULTS = Path(__file__).parent / "results" / "adaptation.json"
RECORDED, FRESH, NOVEL = 1500, 500, 200
METHODS = {
    "ewc+rehearsal": [],
    "ewc": ["--rehearsal", "0"],
    "rehearsal": ["--ewc", "0"],
    "naive": ["--ewc", "0", "--rehearsal", "0"],
}


class Pendulum(gym.Wrapper):
    """100 steps of Pendulum-v1, with the novelty in force from row `onset` on."""

    NOVELTIES = ("MoreGravity", "LessGravity", "HalfTorque", "Friction", "LateActions", "SensorNoise")

    def __init__(self, novelty: str | None = None, onset: int = 1) -> None:
        super().__init__(gym.make("Pendulum-v1", max_episode_steps=100))
        self._novelty, self._onset = novelty, onset

    def reset(self, **settings: Any) -> tuple[Array, dict[str, Any]]:
        self._row, self._last_action = 0, np.zeros(1, np.float32)
        return self.env.reset(**settings)

    def step(self, action: Array) -> tuple[Any, ...]:
        self._row += 1
        body, novelty = self.unwrapped, self._novelty if self._row >= self._onset else None
        body.g = {"MoreGravity": 15.0, "LessGravity": 5.0}.get(novelty, 10.0)
        body.state = body.state * [1, 0.95 if novelty == "Friction" else 1]
        applied = {"HalfTorque": action / 2, "LateActions": self._last_action}.get(novelty, action)
        self._last_action = action
        observation, *outcome, _ = self.env.step(applied)
        if novelty == "SensorNoise":
            observation = observation + body.np_random.normal(0, 0.05, 3).astype(np.float32)
        return observation, *outcome, {"novel": novelty is not None}


@dataclass(frozen=True)
class Task:
    regime: Callable[[str | None], Env]
    incident: Callable[[str], Env]
    novelties: tuple[str, ...]
    adapted_to: str
    policy: str
    window: int
    planning: tuple[str, ...] = ()


TASKS = {
    "doorkey": Task(doorkey.make, doorkey.make, tuple(doorkey.NOVELTIES), "LavaGap", "competent", 15),
    "pendulum": Task(
        Pendulum,
        partial(Pendulum, onset=20),
        Pendulum.NOVELTIES,
        "MoreGravity",
        "random",
        30,
        ("--env", "benchmarks.adaptation:heavy_pendulum", "--keep-env", "benchmarks.adaptation:Pendulum"),
    ),
}
heavy_pendulum = partial(Pendulum, "MoreGravity")


def run(*arguments: object) -> None:
    offmap.main([str(argument) for argument in arguments], standalone_mode=False)


def recorded(task: Task, novelty: str | None, episodes: int, seed: int, folder: Path) -> Path:
    if len(list(folder.glob("*.npz"))) != episodes:
        for stale in folder.glob("*.npz"):
            stale.unlink()
        env = task.regime(novelty)
        policy = make_policy(task.policy, env, seed)
        with Recorded(env, folder) as recording:
            for each in range(seed, seed + episodes):
                list(play(recording, policy, each))
    return folder


def parent_of(name: str, work: Path) -> Model:
    if name == "doorkey":
        return open_model(name)
    if not (work / "parent").exists():
        run("record", "Pendulum-v1", "--max-steps", 100, "--seed", 0, "--out", work / "train")
        run("train", work / "train", "--updates", 1500, "--out", work / "parent")
    return open_model(work / "parent")


def incidents(task: Task, novelty: str, model: Model) -> list:
    env = task.incident(novelty)
    policy = make_policy(task.policy, env, 0)
    played = (trial(env, policy, model.spaces, seed, task.window) for seed in count(5_000_000))
    return list(islice((each for each in played if each.onset is not None), NOVEL))


@click.command()
@click.argument("name", metavar="TASK", type=click.Choice(list(TASKS)))
@click.option("--work", type=click.Path(path_type=Path), required=True)
@click.option("--method", "methods", multiple=True, type=click.Choice(list(METHODS)), default=list(METHODS))
@click.option("--updates", default=800)
def main(name: str, work: Path, methods: tuple[str, ...], updates: int) -> None:
    task, parent = TASKS[name], parent_of(name, work)
    old = recorded(task, None, RECORDED, 1_000_000, work / "old")
    new = recorded(task, task.adapted_to, RECORDED, 2_000_000, work / "new")
    fresh = {
        "old": find_episodes([recorded(task, None, FRESH, 3_000_000, work / "fresh-old")]),
        "new": find_episodes([recorded(task, task.adapted_to, FRESH, 4_000_000, work / "fresh-new")]),
    }
    others = {each: incidents(task, each, parent) for each in task.novelties if each != task.adapted_to}
    for method in ("before", *methods):
        folder = parent.folder if method == "before" else work / method
        if not folder.exists():
            flags = ["--updates", updates, "--no-naive", "--accept-loss", *METHODS[method]]
            flags += task.planning * (method == "ewc+rehearsal")
            started = time.monotonic()
            run("adapt", parent.folder, new, "--keep", old, "--out", folder, *flags)
            (work / f"{method}.seconds").write_text(f"{time.monotonic() - started:.0f}")
        detector = Detector(open_model(folder))
        figures = work / f"{detector.digest[:16]}.json"
        if not figures.exists():
            figures.write_text(json.dumps(evaluate(detector, fresh, others, task.window)))
        publish(name, parent, method, json.loads(figures.read_text()), folder / REPORT)


def evaluate(detector: Detector, fresh: dict, others: dict, window: int) -> dict:
    held_out = {regime: [HeldOut(detector, scorable(detector.model, episodes))] for regime, episodes in fresh.items()}
    spreads = feature_spreads(held_out["old"])
    caught = {name: len(delays(each, first_halts(detector, each), window)) / NOVEL for name, each in others.items()}
    return {regime: vars(measure(each, spreads)) for regime, each in held_out.items()} | {"caught": caught}


def publish(name: str, parent: Model, method: str, row: dict, report: Path) -> None:
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    if results.get(name, {}).get("parent_digest") != parent.digest:
        results[name] = {"adapted_to": TASKS[name].adapted_to, "parent_digest": parent.digest, "methods": {}}
    rows = results[name]["methods"]
    rows[method] = row
    if method != "before":
        row["forgetting"] = row["old"]["prediction_error"] / rows["before"]["old"]["prediction_error"] - 1
        row["seconds"] = int(report.parent.with_name(f"{method}.seconds").read_text())
        row |= {name: json.loads(report.read_text())[name] for name in ("planning", "drill")}
    click.echo(f"{method}: {json.dumps(row)}")
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
