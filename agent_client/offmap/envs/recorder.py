"""Logging episodes for training, calibration and replay. No model or service is needed."""

import os
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from time import time as wall_clock
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from typing_extensions import Self

from offmap.client.forks import refuse_if_forked
from offmap.envs.episode_writer import EpisodeWriter
from offmap.envs.feature_names import Features, Names
from offmap.errors import InputError
from offmap.protocol.episode_file import CLOCK, bare_key, is_observation
from offmap.spaces import Actions, Array, flatten, numbers, shape_text


class Recorder:
    """Writes episodes to `folder`, which several recorders may share.

    Args:
        observation_space: With `action_space`, spares training from inferring them from what happened.
        names: A name for each feature of the observation, or such a list for each key and for "action".
        periods: The period of each angle that wraps, by the name of its feature or key.
        rate: Steps a second.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        observation_space: gym.Space[Any] | None = None,
        action_space: gym.Space[Any] | None = None,
        names: Names | None = None,
        periods: Mapping[str, float] | None = None,
        rate: float | None = None,
    ) -> None:
        self._features = Features(names, periods, rate)
        actions = None if action_space is None else Actions.declared_by(action_space)
        self._declared = {"actions": actions and asdict(actions), "classes": _classes(observation_space)}
        self._folder = Path(folder).absolute()
        self._folder.mkdir(parents=True, exist_ok=True)
        self._process: int | None = None
        """Set at the first reset, so that a recorder may be made in one process and used in its child."""
        self._first_row: dict[str, Array] | None = None
        self._writer: EpisodeWriter | None = None

    def reset(self, observation: Any, h: Any = None, *, time: float | None = None) -> None:
        """End the current episode, if any, and start one at `observation`, which the sensor took at `time`."""
        self._check_process()
        row = _row(observation, h, time) | {"reward": np.array(0, np.float32), "is_terminal": np.array(False)}
        self._features.metadata(row)
        self.close()
        self._first_row = row

    def step(
        self,
        action: Any,
        observation: Any,
        h: Any = None,
        *,
        reward: SupportsFloat = 0.0,
        terminated: bool = False,
        time: float | None = None,
    ) -> None:
        """Log `action` and the observation that followed it."""
        self._check_process()
        if self._first_row is None:
            raise InputError("step before reset: call reset with the episode's first observation")
        row = _row(observation, h, time) | {
            "action": numbers(action, "the action").copy(),
            "reward": np.array(float(reward), np.float32),
            "is_terminal": np.array(bool(terminated)),
        }
        if self._writer is not None:
            _check_shapes(row, self._first_row)
            self._writer.append(row)
            return
        first = self._first_row | {"action": np.zeros_like(row["action"])}
        _check_shapes(row, first)
        self._writer = EpisodeWriter(self._folder, self._declared | self._features.metadata(row), [first, row])
        self._first_row = first

    def close(self) -> None:
        """End the current episode and write what is left of it. One without a step is dropped."""
        if self._writer is not None and self._process == os.getpid():
            self._writer.close()
        self._first_row = self._writer = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_process(self) -> None:
        self._process = self._process or os.getpid()
        refuse_if_forked(self._process, "recorder")


def _check_shapes(row: dict[str, Array], first: dict[str, Array]) -> None:
    if odd := sorted(row.keys() ^ first.keys()):
        name = "time" if odd[0] == CLOCK else odd[0]
        raise InputError(f'"{name}" must be in every step of an episode, or in none')
    for name, value in row.items():
        if value.shape != first[name].shape:
            was = shape_text(first[name].shape)
            raise InputError(f'"{name}" is {shape_text(value.shape)}, but was {was} earlier in the episode')


def _row(observation: Any, h: Any, time: Any) -> dict[str, Array]:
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
    if time is not None:
        seconds = numbers(time, "time")
        if seconds.size != 1:
            raise InputError(f"time is {shape_text(seconds.shape)}, but must be one number of seconds")
        row[CLOCK] = seconds.astype(np.float64).reshape(())
    return row | {"time": np.array(wall_clock())}


def _classes(space: gym.Space[Any] | None) -> dict[str, int]:
    parts = flatten(space) if isinstance(space, gym.spaces.Dict) else {"state": space}
    return {
        name: int(part.n) for name, part in parts.items() if isinstance(part, gym.spaces.Discrete) and not part.start
    }


class Recorded(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Logs every episode of `env` to `folder`. `names`, `periods` and `rate` are those of `Recorder`.

    Args:
        h: Gives the agent's own h_t from the observation and the action before it (None at reset).
        time: Gives the sensor's time in seconds from the observation and its info.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        folder: str | os.PathLike[str],
        *,
        h: Callable[[Any, Any], Any] | None = None,
        time: Callable[[Any, dict[str, Any]], float | None] | None = None,
        names: Names | None = None,
        periods: Mapping[str, float] | None = None,
        rate: float | None = None,
    ) -> None:
        features: dict[str, Any] = {"names": names, "periods": periods, "rate": rate}
        spaces: dict[str, Any] = {"observation_space": env.observation_space, "action_space": env.action_space}
        self._recorder = Recorder(folder, **spaces, **features)
        gym.utils.RecordConstructorArgs.__init__(self, folder=os.fspath(folder), **features)
        gym.Wrapper.__init__(self, env)
        self._h = h or (lambda observation, action: None)
        self._time: Callable[[Any, dict[str, Any]], float | None] = time or (lambda observation, info: None)
        self._recording = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._recorder._check_process()
        observation, info = self.env.reset(seed=seed, options=options)
        self._recorder.reset(observation, self._h(observation, None), time=self._time(observation, info))
        self._recording = True
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        self._recorder._check_process()
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self._recording:
            h, time = self._h(observation, action), self._time(observation, info)
            self._recorder.step(action, observation, h, reward=reward, terminated=terminated, time=time)
            if terminated or truncated:
                self._recorder.close()
                self._recording = False
        return observation, reward, terminated, truncated, info

    def close(self) -> None:
        self._recording = False
        try:
            self._recorder.close()
        finally:
            super().close()
