"""A published Walker2d policy in closed loop: `offmap train` on ten minutes of walking, then five faults.

Run as `python -m benchmarks.robots.walker POLICY.safetensors --work DIR`. What DIR already holds is not made again.
The policy is the SAC actor of DLR-RM/rl-trained-agents (MIT), with its layers named layer0, layer1 and out.
"""

import json
import shutil
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import click
import gymnasium as gym
import numpy as np
from safetensors.numpy import load_file

from offmap.cli import offmap
from offmap.envs.recorder import Recorded
from offmap.spaces import Array
from offmap_models.drills.faults.environments import Delay, OwnFault
from offmap_models.drills.playing import Env, play
from offmap_models.loading.open_model import open_model
from offmap_models.logs.episode import Episode
from offmap_models.logs.formats import find_episodes
from offmap_models.monitoring.replay import replay

HZ, ONSET, FAULTY_STEPS, FAULTY_EPISODES = 125, 150, 500, 60
TRAINING_ROWS = 10 * 60 * HZ
# A halt this soon before a natural fall is not false, and that time is not upright.
RUN_UP = 2 * HZ
# Standard deviations for the height and the angles, then for the speeds.
NOISE = np.repeat([0.002, 0.05], [8, 9])
LOSS_AN_HOUR = 0.03


def heavier(env: Env) -> None:
    env.unwrapped.model.body_mass[1] *= 1.3


def slippery(env: Env) -> None:
    env.unwrapped.model.geom_friction[:, 0] *= 0.3


def weakened(env: Env) -> Env:
    return gym.wrappers.TransformAction(env, lambda action: action * np.float32([1, 0.7, 1, 1, 1, 1]), None)


def biased(env: Env) -> Env:
    return gym.wrappers.TransformObservation(env, lambda state: state + 0.1 * np.eye(17)[3], None)


FAULTS: dict[str, Callable[[Env], Env]] = {
    "motor": lambda env: OwnFault(env, ONSET, weakened),
    "payload": lambda env: OwnFault(env, ONSET, heavier),
    "friction": lambda env: OwnFault(env, ONSET, slippery),
    "late": lambda env: Delay(env, ONSET),
    "bias": lambda env: OwnFault(env, ONSET, biased),
}
RIGHT_NAMES = {
    "motor": ("weak_motor", "action[1]"),
    "late": ("late_commands", None),
    "bias": ("sensor_bias", "state[3]"),
}


@dataclass(frozen=True)
class World:
    """The walker with or without sensor noise, a lasting payload and tiring motors, and its recordings' folder."""

    weights: dict[str, Array]
    folder: Path
    noisy: bool
    loaded: bool = False
    tiring: bool = False

    def act(self, state: Array) -> Array:
        for layer in ("layer0", "layer1"):
            state = np.maximum(self.weights[f"{layer}.weight"] @ state + self.weights[f"{layer}.bias"], 0)
        return np.tanh(self.weights["out.weight"] @ state + self.weights["out.bias"])

    def _record(self, folder: Path, seed: int, fault: str | None, rows_before: int) -> int:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            env = gym.make("Walker2d-v4", max_episode_steps=FAULTY_STEPS if fault else 1000)
        if self.loaded:
            heavier(env)
        env.unwrapped.model.actuator_gear[:] *= 1 - self.tiring * LOSS_AN_HOUR * rows_before / HZ / 3600
        env, rng = FAULTS[fault](env) if fault else env, np.random.default_rng(seed)

        def sensed(state: Array) -> Array:
            return (state + self.noisy * NOISE * rng.standard_normal(17)).astype(np.float32)

        space = gym.spaces.Box(-np.inf, np.inf, (17,), np.float32)
        with Recorded(gym.wrappers.TransformObservation(env, sensed, space), folder) as recorded:
            return sum(1 for _ in play(recorded, self.act, seed))

    def logs(self, name: str, first_seed: int, rows: int | None = None) -> Path:
        """So many nominal rows, or else the episodes of the fault of this name."""
        folder, partial = self.folder / name, self.folder / f"{name}.partial"
        if not folder.exists():
            shutil.rmtree(partial, ignore_errors=True)
            made, seeds = 0, count(first_seed)
            while made < (rows or FAULTY_EPISODES):
                before = made * bool(rows) + TRAINING_ROWS * (name != "train")
                length = self._record(partial, next(seeds), None if rows else name, before)
                made += length if rows else 1
            partial.rename(folder)
        return folder


def fell(episode: Episode) -> bool:
    return bool(list(episode.read(["is_terminal"]))[-1]["is_terminal"][-1])


def on_fault(model: Path, world: World, name: str) -> dict:
    """Caught means within a second of the onset, and before any fall."""
    # Seeds from 30,000 informed the scores and limits.
    episodes = find_episodes([world.logs(name, 40_000 + 100 * list(FAULTS).index(name))])
    results = [each for each in replay(open_model(model), episodes) if each.episode.rows > ONSET]
    halted = [each for each in results if each.halt_step is not None and each.halt_step >= ONSET]
    caught = [each for each in halted if each.halt_step <= min(ONSET + HZ, each.episode.rows - 2)]
    names = [(each.finding.kind, each.finding.feature) for each in caught]
    return {
        "episodes": len(results),
        "caught": len(caught),
        "median_delay": float(np.median([each.halt_step - ONSET for each in caught])) / HZ if caught else None,
        "falls": sum(fell(each.episode) for each in results),
        "falls_halted_ahead": sum(fell(e.episode) and e.episode.rows - 1 - e.halt_step >= HZ / 2 for e in halted),
        "named": names.count(RIGHT_NAMES[name]) if name in RIGHT_NAMES else None,
        "findings": dict(Counter(kind for kind, _ in names)),
    }


def on_nominal(model: Path, world: World, minutes: int, share: slice) -> dict:
    episodes = find_episodes([world.logs(f"nominal-{minutes}", 10_000_000 * world.loaded + 10_000, minutes * 60 * HZ)])
    false_halts = upright = 0
    for result in replay(open_model(model), episodes[share]):
        rows = max(result.episode.rows - RUN_UP * fell(result.episode), 0)
        early = result.halt_step is not None and result.halt_step < rows
        false_halts, upright = false_halts + early, upright + (result.halt_step if early else rows)
    return {"false_halts": false_halts, "upright_hours": round(upright / HZ / 3600, 2)}


def figures(model: Path, world: World, minutes: int, share: slice, faults: list[str]) -> dict:
    cache = world.folder / f"{model.name}-{minutes}-{share.start}-of-{share.step}.json"
    if not cache.exists():
        results = {name: on_fault(model, world, name) for name in faults} | on_nominal(model, world, minutes, share)
        cache.write_text(json.dumps({"family": open_model(model).family} | results))
    return json.loads(cache.read_text())


def run(*arguments: object) -> None:
    offmap.main([str(argument) for argument in arguments], standalone_mode=False)


@click.command()
@click.argument("policy", type=click.Path(exists=True, dir_okay=False))
@click.option("--work", type=click.Path(path_type=Path), required=True)
@click.option("--seed", "seeds", type=int, multiple=True, default=[0, 1, 2], help="Of training. Repeatable.")
@click.option("--minutes", default=690, help="Of fresh walking, which the seeds share. Over ten upright hours.")
@click.option("--noise", is_flag=True, help="Add sensor noise to everything.")
@click.option("--drift", is_flag=True, help=f"All motors lose {LOSS_AN_HOUR:.0%} an hour, from the training logs on.")
@click.option("--adapt", is_flag=True, help="Also adapt each model to the payload, and try it with and without.")
def main(policy: str, work: Path, seeds: tuple[int, ...], minutes: int, noise: bool, drift: bool, adapt: bool) -> None:
    weights, folder = load_file(policy), work / (("noisy" if noise else "clean") + "-drifting" * drift)
    plain, loaded = World(weights, folder, noise, tiring=drift), World(weights, folder / "loaded", noise, loaded=True)
    others = [name for name in FAULTS if name != "payload"]
    for number, seed in enumerate(seeds):
        share = slice(number, None, len(seeds))
        model, child, old = folder / f"model-{seed}", folder / f"adapted-{seed}", plain.logs("train", 0, TRAINING_ROWS)
        if not model.exists():
            run("train", old, "--out", model, "--seed", seed, "--hz", HZ, "--hours-between-false-halts", 1)
        click.echo(f"seed {seed}: {json.dumps(figures(model, plain, minutes, share, list(FAULTS)))}")
        if adapt:
            if not child.exists():
                new = loaded.logs("train", 5_000_000, TRAINING_ROWS)
                run("adapt", model, new, "--keep", old, "--out", child, "--seed", seed, "--accept-loss")
            for name, world in {"without": plain, "with": loaded}.items():
                results = figures(child, world, minutes, share, others)
                click.echo(f"seed {seed}, adapted, {name} the payload: {json.dumps(results)}")


if __name__ == "__main__":
    main()
