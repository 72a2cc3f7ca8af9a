"""Playing a suite's episodes into files. Each has a seed of its own, so that any process can play any of them."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from offmap.errors import InputError
from offmap.files import write_atomically
from offmap.protocol.episode_file import encode
from offmap.spaces import Actions, Array, flatten, is_image
from offmap_models.drills.playing import Env, play
from offmap_models.lab.benchmark.suites import Novelty, Suite
from offmap_models.lab.catalog import make_policy

TRAINING, CALIBRATION, NOMINAL = "training", "calibration", "nominal"
NOVEL_COLUMN = "log_novel"
_ATTEMPTS = 50


@dataclass(frozen=True)
class Counts:
    """Episodes, before a suite's `multiple`. `novel` is for each novelty."""

    training: int
    calibration: int
    nominal: int
    novel: int

    def groups(self, suite: Suite) -> dict[str, int]:
        counts = {TRAINING: self.training, CALIBRATION: self.calibration, NOMINAL: self.nominal}
        counts |= dict.fromkeys(suite.novelties, self.novel)
        return {group: count * suite.multiple for group, count in counts.items()}


@dataclass(frozen=True)
class Game:
    """One episode to play. Its group is one of the three nominal ones, or a novelty."""

    suite: Suite
    group: str
    index: int
    seed: int
    path: Path


def unplayed(suite: Suite, counts: Counts, seed: int, folder: Path) -> Iterator[Game]:
    for group, count in counts.groups(suite).items():
        (folder / group).mkdir(parents=True, exist_ok=True)
        games = (Game(suite, group, index, seed, folder / group / f"{index:06}.npz") for index in range(count))
        yield from (game for game in games if not game.path.exists())


def record(game: Game) -> None:
    """A novel episode whose novelty never shows, or too late to leave a whole window, is replaced by another."""
    suite, training = game.suite, game.group == TRAINING
    novel = game.group in suite.novelties
    env = _env(suite, game.group if novel else suite.training_variant if training else None)
    for attempt in range(_ATTEMPTS):
        entropy = [game.seed, zlib.crc32(game.group.encode()), game.index, attempt]
        arrays = _episode(env, suite, (training and suite.training_policy) or suite.policy, entropy)
        if not novel or arrays[NOVEL_COLUMN][: (suite.latest_onset or suite.steps) + 1].any():
            metadata = {"actions": asdict(Actions.declared_by(env.action_space)), "seed": entropy}
            write_atomically(game.path, encode(arrays, metadata))
            return
    raise InputError(f"{game.group} changed nothing in {_ATTEMPTS} episodes of {suite.name}: are they too short?")


@lru_cache(maxsize=1)
def _env(suite: Suite, novelty: Novelty) -> Env:
    return suite.make(novelty)


def _episode(env: Env, suite: Suite, policy: str, entropy: list[int]) -> dict[str, Array]:
    env_seed, policy_seed = np.random.SeedSequence(entropy).generate_state(2).tolist()
    rows: list[dict[str, Any]] = []
    # A lasting novelty is followed for one window.
    remaining = suite.window
    for action, observation, info in play(env, make_policy(policy, env, policy_seed), env_seed, suite.steps):
        novel = bool(info.get("novel"))
        marks = {"reward": np.float32(info.get("reward", 0)), "is_terminal": info.get("terminated", False)}
        rows.append(_columns(observation) | marks | {"action": np.array(action), NOVEL_COLUMN: novel})
        remaining = remaining - 1 if novel else suite.window
        if remaining < 0:
            break
    rows[0]["action"] = np.zeros_like(rows[1]["action"])
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def _columns(observation: Any) -> dict[str, Any]:
    if isinstance(observation, Mapping):
        return {name: np.array(value) for name, value in flatten(observation).items() if not isinstance(value, str)}
    array = np.array(observation)
    return {"image" if is_image(array.shape, array.dtype) else "state": array}
