"""Sensor and actuator faults for any gymnasium environment.

A fault begins in row `start`. `info["novel"]` is true from the first row in which it has altered an observation or
an action. Images and vectors are its sensors, under any key; discrete values and text are left alone.
"""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from offmap.spaces import Actions, Array, flatten, is_image

_DRIFT_ROWS = 50
_LAG_ROWS = 2


def _sensors(space: gym.Space[Any]) -> dict[str, gym.spaces.Box]:
    parts = flatten(space) if isinstance(space, gym.spaces.Dict) else {"": space}
    return {name: part for name, part in parts.items() if isinstance(part, gym.spaces.Box)}


def _is_camera(box: gym.spaces.Box) -> bool:
    return is_image(box.shape, np.dtype(box.dtype))


def _mapped(observation: Any, change: Callable[[str, Any], Any], prefix: str = "") -> Any:
    if isinstance(observation, Mapping):
        return {name: _mapped(value, change, f"{prefix}{name}.") for name, value in observation.items()}
    return change(prefix.removesuffix("."), observation)


class Fault(gym.Wrapper[Any, Any, Any, Any]):
    """`spreads` holds each vector sensor's nominal standard deviation, by flattened key ("" for a bare array).

    If it is given, only the sensors that it names can fail.
    """

    struck: tuple[str, int] | None = None
    """The key and index of the one feature, or "" and the index of the one motor, that fails in this episode."""

    def __init__(
        self, env: gym.Env[Any, Any], start: int, spreads: Mapping[str, Array] | None = None, *, strength: float = 1
    ) -> None:
        super().__init__(env)
        self.start, self.spreads, self.strength = start, spreads, strength
        sensors = _sensors(env.observation_space)
        self.sensors = {name: box for name, box in sensors.items() if spreads is None or name in spreads}
        self.rng = np.random.default_rng(0)

    def applies(self) -> bool:
        return bool(self.sensors)

    def begin(self) -> None:
        """Draws what this episode's fault is like."""

    def sense(self, name: str, value: Array) -> Array:
        """What a sensor reads once it has failed. `self.past[name]` ends with its true readings before this one."""
        return value

    def act(self, action: Any) -> Any:
        return action

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        if seed is not None:
            self.rng = np.random.default_rng([seed, 1])
        self.row, self._shown = 0, False
        self.last_action: Any = None
        self.past: dict[str, deque[Array]] = {name: deque(maxlen=_LAG_ROWS) for name in self.sensors}
        self.begin()
        return _mapped(observation, self._read), info | {"novel": False}

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        self.row += 1
        taken = self.act(action) if self.row >= self.start else action
        self._shown |= not np.array_equal(taken, action)
        self.last_action = np.array(taken)[()]
        observation, reward, terminated, truncated, info = self.env.step(taken)
        observation = _mapped(observation, self._read)
        return observation, reward, terminated, truncated, info | {"novel": self._shown, "struck": self.struck}

    def _read(self, name: str, value: Any) -> Any:
        if name not in self.sensors:
            return value
        true = read = np.array(value)
        if self.row >= self.start:
            read = self.sense(name, true.astype(np.float64))
            if _is_camera(self.sensors[name]):
                read = np.rint(read).clip(0, 255)
            elif true.dtype.kind in "iu":
                read = np.rint(read).clip(np.iinfo(true.dtype).min, np.iinfo(true.dtype).max)
            read = read.astype(true.dtype)
            self._shown |= not np.array_equal(read, true)
        self.past[name].append(true)
        return read.copy()

    def size(self, name: str, pixels: float, deviations: float) -> Any:
        return pixels if _is_camera(self.sensors[name]) else deviations * (self.spreads or {}).get(name, 1.0)


class Noise(Fault):
    """Gaussian noise on every sensor: a tenth of a feature's nominal deviation, or 10 grey levels."""

    def sense(self, name: str, value: Array) -> Array:
        noisy: Array = value + self.size(name, 10, 0.1) * self.rng.normal(0, self.strength, value.shape)
        return noisy


class Lag(Fault):
    """Every reading arrives two steps late."""

    def sense(self, name: str, value: Array) -> Array:
        return self.past[name][max(-len(self.past[name]), self.start - self.row - 1)]


class _OneSensor(Fault):
    """Strikes one camera, or one feature of a vector."""

    def begin(self) -> None:
        self._name = list(self.sensors)[self.rng.integers(len(self.sensors))]
        box = self.sensors[self._name]
        self._part = np.full(box.shape, _is_camera(box))
        self._part.flat[self.rng.integers(self._part.size)] = True

    def failed(self, name: str, value: Array) -> Any:
        raise NotImplementedError

    def sense(self, name: str, value: Array) -> Array:
        return np.where(self._part, self.failed(name, value), value) if name == self._name else value


class Drift(_OneSensor):
    """One sensor's zero creeps up, by a nominal deviation or 25 grey levels every 50 steps."""

    def failed(self, name: str, value: Array) -> Any:
        return value + self.size(name, 25, 1) * (self.row - self.start + 1) / _DRIFT_ROWS


class Stuck(_OneSensor):
    """One sensor repeats its last reading."""

    def failed(self, name: str, value: Array) -> Any:
        if self.row == self.start:
            self._last = self.past[name][-1]
        return self._last


class Dead(_OneSensor):
    """One sensor reads zero."""

    def failed(self, name: str, value: Array) -> Any:
        return 0


class Occlusion(Fault):
    """A grey patch covers a ninth of one camera's view."""

    def applies(self) -> bool:
        return any(map(_is_camera, self.sensors.values()))

    def begin(self) -> None:
        cameras = [name for name, box in self.sensors.items() if _is_camera(box)]
        self._name = cameras[self.rng.integers(len(cameras))]
        shape = self.sensors[self._name].shape
        self._patch = [slice(None)] * len(shape)
        for axis in np.argsort(shape)[-2:]:
            side = shape[axis] // 3
            corner = self.rng.integers(shape[axis] - side + 1)
            self._patch[axis] = slice(corner, corner + side)

    def sense(self, name: str, value: Array) -> Array:
        if name == self._name:
            value[tuple(self._patch)] = 128
        return value


class _Actuator(Fault):
    def applies(self) -> bool:
        return True

    @property
    def continuous(self) -> bool:
        return isinstance(self.action_space, gym.spaces.Box) and np.dtype(self.action_space.dtype).kind == "f"


class Weak(_Actuator):
    """Continuous actions have half their effect. Half of all discrete ones are lost, and the last one goes on."""

    def act(self, action: Any) -> Any:
        if self.continuous:
            box: Any = self.action_space
            return np.clip(np.asarray(action) / 2, box.low, box.high).astype(box.dtype)
        return action if self.last_action is None or self.rng.random() < 0.5 else self.last_action


class Swapped(_Actuator):
    """Two actions, or two actuators, trade places. A lone actuator is reversed."""

    def begin(self) -> None:
        space: Any = self.action_space
        choices = space.n if isinstance(space, gym.spaces.Discrete) else np.prod(space.shape, dtype=int)
        self._pair = self.rng.permutation(choices)[:2]

    def act(self, action: Any) -> Any:
        space: Any = self.action_space
        if isinstance(space, gym.spaces.Discrete):
            pair = self._pair + space.start
            return int(pair.sum() - action) if len(pair) == 2 and action in pair else action
        limits = Actions.declared_by(space)
        low, high, flat = np.array(limits.low), np.array(limits.high), np.ravel(action).astype(np.float64)
        flat[self._pair] = flat[self._pair[::-1]] if len(flat) > 1 else low + high - flat
        return (flat.clip(low, high) if limits.bounded else flat).astype(space.dtype).reshape(space.shape)


class Motor(_Actuator):
    """One motor gives only the share `strength` of its command."""

    def applies(self) -> bool:
        return self.continuous

    def begin(self) -> None:
        self.struck = "", int(self.rng.integers(np.prod(self.action_space.shape or (), dtype=int)))

    def act(self, action: Any) -> Any:
        box: Any = self.action_space
        weakened = np.array(action, box.dtype)
        assert self.struck is not None
        weakened.flat[self.struck[1]] *= self.strength
        return np.clip(weakened, box.low, box.high)


class Delay(_Actuator):
    """Commands act `strength` steps late. The last one from before the fault goes on until they arrive."""

    def begin(self) -> None:
        self._waiting: deque[Any] = deque()

    def act(self, action: Any) -> Any:
        self._waiting.append(np.array(action)[()])
        if len(self._waiting) > self.strength:
            return self._waiting.popleft()
        return action if self.last_action is None else self.last_action


class Bias(Fault):
    """One feature of a vector reads `strength` nominal deviations too high or too low."""

    def _vectors(self) -> dict[str, gym.spaces.Box]:
        return {name: box for name, box in self.sensors.items() if not _is_camera(box)}

    def applies(self) -> bool:
        return bool(self._vectors())

    def begin(self) -> None:
        features = [(name, i) for name, box in self._vectors().items() for i in range(np.prod(box.shape, dtype=int))]
        self.struck = features[self.rng.integers(len(features))]
        self._sign = self.rng.choice([-1, 1])

    def sense(self, name: str, value: Array) -> Array:
        assert self.struck is not None
        if name == self.struck[0]:
            offsets = np.broadcast_to(self.size(name, 0, self._sign * self.strength), value.shape)
            value.flat[self.struck[1]] += offsets.flat[self.struck[1]]
        return value


class OwnFault(gym.Wrapper[Any, Any, Any, Any]):
    """Calls the user's `strike(env)` just before step `start`. It changes `env`, or returns a wrapper of it.

    Nothing undoes the change, so an environment serves for one episode.
    """

    def __init__(self, env: gym.Env[Any, Any], start: int, strike: Callable[[Any], Any]) -> None:
        super().__init__(env)
        self._start, self._strike, self._row = start, strike, 0

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        self._row += 1
        if self._row == self._start and isinstance(wrapped := self._strike(self.env), gym.Env):
            self.env = wrapped
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, info | {"novel": self._row >= self._start}


GRADED_FAULTS: dict[str, tuple[type[Fault], tuple[float, ...]]] = {
    "motor": (Motor, (0.85, 0.7, 0.5)),
    "delay": (Delay, (1, 2, 4)),
    "bias": (Bias, (0.1, 0.3, 1)),
}
"""The faults that take a strength, and the strengths that a drill tries by default."""

FAULTS: dict[str, type[Fault]] = {
    kind.__name__.lower(): kind for kind in (Noise, Drift, Stuck, Dead, Lag, Occlusion, Weak, Swapped)
}


def measure_spreads(env: gym.Env[Any, Any], observations: list[Any]) -> dict[str, Array]:
    """Each sensor's standard deviation over nominal observations. A camera needs none, and gets a placeholder."""
    rows = [flatten(each) if isinstance(each, Mapping) else {"": each} for each in observations]
    return {
        name: np.zeros(()) if _is_camera(box) else np.std([row[name] for row in rows], axis=0)
        for name, box in _sensors(env.observation_space).items()
    }
