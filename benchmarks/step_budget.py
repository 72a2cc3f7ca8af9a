"""Whether `calibrate --steps-between-false-halts N` keeps its word, at N = twice the calibration's steps.

Each of several calibrations, on data of its own, judges the same nominal run of 20 N steps.
"""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click
import gymnasium as gym
import numpy as np

from offmap.envs.recorder import Recorded
from offmap.spaces import Steps
from offmap_models.detection.budget import Budget
from offmap_models.drills.playing import Env, play
from offmap_models.drills.trials import Trial, first_halts, trial
from offmap_models.lab import doorkey
from offmap_models.lab.catalog import make_policy
from offmap_models.loading.open_model import open_model
from offmap_models.logs.formats import find_episodes
from offmap_models.monitoring.detector import Detector
from offmap_models.storage.model_folder import Model
from offmap_models.training.calibration import calibrate

_LANES = 20
_FRESH_SEED = 50_000_000


def _calibrated(model: Model, env: Env, policy: str, steps: int, seed: int, folder: Path) -> Detector:
    with Recorded(env, folder / "logs") as recorded:
        act = make_policy(policy, env, seed)
        rows = itertools.chain.from_iterable(play(recorded, act, each) for each in itertools.count(seed))
        for _ in itertools.islice(rows, steps):
            pass
    fitted = calibrate(model, find_episodes([folder / "logs"]), Budget(steps_between_false_halts=2 * steps))
    return Detector(model.save(folder / "model", fitted))


def _nominal(model: Model, env: Env, policy: str, steps: int) -> Iterator[Trial]:
    act, seeds = make_policy(policy, env, _FRESH_SEED), itertools.count(_FRESH_SEED)
    while steps > 0:
        yield (played := trial(env, act, model.spaces, next(seeds)))
        steps -= len(played.steps)


def _in_episodes(detector: Detector, trials: list[Trial]) -> tuple[int, int]:
    """Steps and halts. A halt ends its episode."""
    halts = list(first_halts(detector, trials))
    steps = sum(len(each.steps) if halt is None else halt + 1 for each, halt in zip(trials, halts, strict=True))
    return steps, sum(halt is not None for halt in halts)


def _in_streams(detector: Detector, trials: list[Trial]) -> tuple[int, int]:
    """Steps and halts. After a halt the monitor is reset, and the stream runs on."""
    lanes: Steps = np.stack([each.steps for each in trials], 1)
    states, rows, halts = np.tile(detector.initial_state(), (len(trials), 1)), np.zeros(len(trials), int), 0
    for steps in lanes:
        judged = detector.step(states, steps, rows)
        states, rows, halts = judged.states, np.where(judged.fired, 0, rows + 1), halts + int(judged.fired.sum())
    return lanes.size, halts


@click.command()
@click.argument("model_name", metavar="[MODEL]", default="doorkey")
@click.option("--stream", metavar="ENV", help="Unbroken random play in this gymnasium env, in place of DoorKey.")
@click.option("--steps", default=3000, help="Of each calibration.")
@click.option("--calibrations", default=3)
def main(model_name: str, stream: str | None, steps: int, calibrations: int) -> None:
    model, budget = open_model(model_name), 2 * steps
    env, policy = (gym.make(stream, max_episode_steps=budget), "random") if stream else (doorkey.make(), "competent")
    with tempfile.TemporaryDirectory() as name:
        seeds = [(1 + number) * 1_000_000 for number in range(calibrations)]
        detectors = [_calibrated(model, env, policy, steps, seed, Path(name, str(seed))) for seed in seeds]
    totals, trials = np.zeros((calibrations, 2), int), _nominal(model, env, policy, _LANES * budget)
    while batch := list(itertools.islice(trials, 500)):
        totals += [(_in_streams if stream else _in_episodes)(detector, batch) for detector in detectors]
    for judged, halts in totals:
        ratio = f"{judged / halts / budget:.2f} N" if halts else "none"
        click.echo(f"N = {budget}: {halts} false halts in {judged} steps; between them: {ratio}")


if __name__ == "__main__":
    main()
