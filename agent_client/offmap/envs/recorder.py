"""Logging episodes for training, calibration and replay. No model or service is needed."""

import atexit
import os
import time
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self, SupportsFloat

import gymnasium as gym
import numpy as np

from offmap.errors import InputError
from offmap.files import write_atomically
from offmap.protocol.episode_file import bare_key, encode, is_observation
from offmap.spaces import Actions, Array, flatten, numbers, shape_text

# A chunk is what a crash can lose, and what a long episode keeps in memory.
_CHUNK_ROWS = 2000
_CHUNK_BYTES = 32 << 20


class Recorder:
    """Writes episodes to `folder`, which several recorders may share.

    Given the environment's spaces, the files state them, so that training need not infer them from
    the actions that happened to be taken.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        observation_space: gym.Space[Any] | None = None,
        action_space: gym.Space[Any] | None = None,
    ) -> None:
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        actions = None if action_space is None else Actions.declared_by(action_space)
        self._declared = {"actions": actions and asdict(actions), "classes": _classes(observation_space)}
        self._episode: str | None = None
        self._chunk = 0
        self._rows: list[dict[str, Array]] = []
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._writer = ThreadPoolExecutor(1, "offmap-recorder")
        self._writing: Future[None] | None = None

    def reset(self, observation: Any, h: Any = None) -> None:
        """End the current episode, if any, and start one at `observation`."""
        row = _row(observation, h) | {"reward": np.array(0, np.float32), "is_terminal": np.array(False)}
        self.close()
        self._episode = f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}-{uuid.uuid4().hex[:8]}"
        self._chunk, self._rows = 0, [row]
        self._shapes = {name: value.shape for name, value in row.items()}
        atexit.register(self.close)

    def step(
        self,
        action: Any,
        observation: Any,
        h: Any = None,
        *,
        reward: SupportsFloat = 0.0,
        terminated: bool = False,
    ) -> None:
        """Log `action` and the observation that followed it."""
        if self._episode is None:
            raise InputError("step before reset: call reset with the episode's first observation")
        row = _row(observation, h) | {
            "action": numbers(action, "the action").copy(),
            "reward": np.array(float(reward), np.float32),
            "is_terminal": np.array(bool(terminated)),
        }
        self._shapes.setdefault("action", row["action"].shape)
        self._check_shapes(row)
        self._rows[0].setdefault("action", np.zeros_like(row["action"]))
        full = min(_CHUNK_ROWS, _CHUNK_BYTES // sum(value.nbytes for value in row.values()))
        if len(self._rows) >= full:
            # Compression takes longer than a control period, so it runs beside the loop.
            self._wait()
            self._writing = self._writer.submit(self._write, self._episode, self._chunk, self._rows)
            self._chunk, self._rows = self._chunk + 1, []
        self._rows.append(row)

    def close(self) -> None:
        """End the current episode and write what is left of it. One without a step is dropped."""
        self._wait()
        if self._episode is not None and "action" in self._rows[0]:
            self._write(self._episode, self._chunk, self._rows)
        self._episode, self._rows = None, []
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_shapes(self, row: dict[str, Array]) -> None:
        if odd := sorted(row.keys() ^ self._shapes.keys()):
            raise InputError(f'"{odd[0]}" must be in every step of an episode, or in none')
        for name, value in row.items():
            if value.shape != self._shapes[name]:
                was = shape_text(self._shapes[name])
                raise InputError(f'"{name}" is {shape_text(value.shape)}, but was {was} earlier in the episode')

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, episode: str, chunk: int, rows: list[dict[str, Array]]) -> None:
        arrays = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
        arrays["is_first"] = (np.arange(len(rows)) == 0) & (chunk == 0)
        metadata = {"episode": episode, "chunk": chunk, **self._declared}
        write_atomically(self._folder / f"{episode}-{chunk:05}.npz", encode(arrays, metadata))


def _row(observation: Any, h: Any) -> dict[str, Array]:
    """Copies, because environments reuse their buffers."""
    if isinstance(observation, Mapping):
        parts = {name: value for name, value in flatten(observation).items() if not isinstance(value, str)}
    else:
        array = numbers(observation, "the observation")
        parts = {bare_key(array.shape, array.dtype): array}
    if not parts:
        raise InputError("the observation holds no numbers")
    if taken := [name for name in parts if not is_observation(name)]:
        raise InputError(f'episode files reserve the name "{taken[0]}": rename that observation key')
    if h is not None:
        parts["h"] = h
    row = {name: numbers(value, f'"{name}"').copy() for name, value in parts.items()}
    return row | {"time": np.array(time.time())}


def _classes(space: gym.Space[Any] | None) -> dict[str, int]:
    parts = flatten(space) if isinstance(space, gym.spaces.Dict) else {"state": space}
    return {
        name: int(part.n) for name, part in parts.items() if isinstance(part, gym.spaces.Discrete) and not part.start
    }


class Recorded(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Logs every episode of `env` to `folder`. `h(observation, action)` supplies the agent's own h_t."""

    def __init__(
        self,
        env: gym.Env[Any, Any],
        folder: str | os.PathLike[str],
        *,
        h: Callable[[Any, Any], Any] | None = None,
    ) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, folder=os.fspath(folder))
        gym.Wrapper.__init__(self, env)
        self._h = h or (lambda observation, action: None)
        self._recorder = Recorder(folder, observation_space=env.observation_space, action_space=env.action_space)
        self._recording = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._recorder.reset(observation, self._h(observation, None))
        self._recording = True
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self._recording:
            h = self._h(observation, action)
            self._recorder.step(action, observation, h, reward=reward, terminated=terminated)
            if terminated or truncated:
                self._recorder.close()
                self._recording = False
        return observation, reward, terminated, truncated, info

    def close(self) -> None:
        self._recorder.close()
        self._recording = False
        super().close()
