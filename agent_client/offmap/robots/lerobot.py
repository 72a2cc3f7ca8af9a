"""A monitor around LeRobot's `Robot`. It imports nothing of LeRobot's."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from offmap.client.address import DEFAULT_URL
from offmap.client.monitor import Monitor, connect
from offmap.errors import InputError
from offmap.protocol.verdict import Halted, Verdict
from offmap.spaces import Spaces

Values = dict[str, Any]
_STATE = "observation.state"
_CAMERA = "observation.images."
_POSITIONS = (".pos", ".q")


class MonitoredRobot:
    """Use it in place of `robot`. Each action and the observation after it are scored as one step.

    On a halt the robot is told to hold its pose, and `send_action` raises `Halted` until the halt has been
    cleared and `restart` is called.

    Args:
        on_halt: Called after the pose is held. Drop the policy's queued actions here.
        hold: Gives the action that stops the robot, from its latest observation. By default each `.pos` motor is
            sent its own reading, and each `.vel` motor 0.
        clock: Gives the time in seconds, so that a stalled or slow loop is reported as that. None turns this off.
        monitor: Opens the monitor, given `agent`, `on_halt` and `options`. By default it connects to `url`.
        options: Those of `connect`.
    """

    def __init__(
        self,
        robot: Any,
        url: str = DEFAULT_URL,
        *,
        agent: str | None = None,
        on_halt: Callable[[Verdict], object] | None = None,
        hold: Callable[[Values], Values] | None = None,
        clock: Callable[[], float] | None = time.monotonic,
        monitor: Callable[..., Monitor] | None = None,
        **options: Any,
    ) -> None:
        self.robot = robot
        self.verdict: Verdict | None = None
        """The latest."""
        self._on_halt, self._hold, self._clock = on_halt, hold or self._hold_pose, clock
        if hold is None and (unknown := [name for name in robot.action_features if not self._can_hold(name)]):
            raise InputError(f'offmap cannot tell which "{unknown[0]}" stops this robot: pass hold=')
        # `on_halt` may run in a third thread, and takes only the second of these.
        self._loop, self._bus = threading.RLock(), threading.RLock()
        self._halted: Verdict | None = None
        self._observation: Values | None = None
        self._readings: Values = {}
        self._commands: Values = {}
        self._unscored: Any = None
        self._running = False
        self._read_at = self._time = 0.0
        options |= {"agent": agent or robot.id or robot.name, "on_halt": self._stop}
        self._open: Callable[[], Monitor] = lambda: monitor(**options) if monitor else connect(url, **options)
        self._monitor: Monitor | None = None

    def __getattr__(self, name: str) -> Any:
        if name == "robot":
            raise AttributeError(name)
        return getattr(self.robot, name)

    def __enter__(self) -> "MonitoredRobot":
        self.connect()
        return self

    def __exit__(self, *_: object) -> None:
        self.disconnect()

    @property
    def monitor(self) -> Monitor:
        """Opened on first use."""
        with self._loop:
            if self._monitor is None:
                self._monitor = self._open()
            return self._monitor

    def connect(self, *arguments: Any, **options: Any) -> None:
        """A robot that is halted, from an earlier run too, is not connected: connecting may move it."""
        self.restart()
        self.robot.connect(*arguments, **options)

    def disconnect(self) -> None:
        with self._loop:
            monitor, self._monitor, self._running = self._monitor, None, False
            try:
                if monitor is not None:
                    monitor.close()
            finally:
                self.robot.disconnect()

    def get_observation(self) -> Values:
        """It works during a halt too."""
        with self._loop:
            observation = self._read()
            self._observation = dict(observation)
            action, self._unscored = self._unscored, None
            try:
                if action is not None and self._halted is None:
                    self._score(action, observation)
            except InputError as error:
                self.monitor.halt(str(error), "invalid")
            return observation

    def send_action(self, action: Values) -> Any:
        with self._loop:
            # An asynchronous policy sends many actions for each observation that it asks for.
            if self._halted is None and (self._unscored is not None or self._observation is None):
                self.get_observation()
            if self._halted is None and not self._running:
                self._score(None, self._observation or {})
            vector = self._action_vector(action) if self._halted is None else None
            verdict = self.monitor.check(vector)
            with self._bus:
                if verdict.halted or self._halted is not None:
                    raise Halted(verdict if verdict.halted else self._halted or verdict)
                self._unscored = vector
                return self.robot.send_action(action)

    def restart(self) -> None:
        """End the episode: the next action begins another. Raises `Halted` unless every halt has been cleared."""
        with self._loop:
            self._running, self._unscored, self._observation, self._commands = False, None, None, {}
            held = self._halted
            if (verdict := self.monitor.rearm()).halted:
                raise Halted(verdict)
            if self._halted is held:
                self._halted = None

    def wait_until_cleared(self, timeout: float | None = None) -> bool:
        """Block until no halt stands, and return True; or return False after `timeout` seconds."""
        return self.monitor.wait_until_cleared(timeout)

    def _read(self) -> Values:
        with self._bus:
            observation: Values = self.robot.get_observation()
            self._readings |= {name: value for name, value in observation.items() if _is_usable(value)}
        return observation

    def _score(self, action: Any, observation: Values) -> None:
        monitor = self.monitor
        if (spaces := monitor.spaces) is None:
            frame = {}
        else:
            frame = {key: self._feature(spaces, key, observation) for key in spaces.observations}
        stamp = self._stamp(spaces)
        self.verdict = monitor.reset(frame, time=stamp) if action is None else monitor.step(action, frame, time=stamp)
        self._running = True

    def _stamp(self, spaces: Spaces | None) -> float | None:
        """Datasets count frames and keep no real clock, so a loop that is fast, as a simulation is, counts frames."""
        if self._clock is None or spaces is None or not spaces.rate:
            return None
        before, self._read_at = self._read_at, self._clock()
        self._time = self._time + max(1 / spaces.rate, self._read_at - before) if self._running else 0.0
        return self._time

    def _feature(self, spaces: Spaces, key: str, observation: Values) -> Any:
        """As LeRobot's dataset writer makes it: the motors in one vector, and each camera under its own key."""
        motors = [name for name, kind in self.robot.observation_features.items() if kind is float]
        if names := spaces.observations[key].names or (motors if key == _STATE else None):
            return _vector(observation, names, "observation")
        if (name := key.removeprefix(_CAMERA)) not in observation:
            raise InputError(f'the model needs "{key}", but the robot observes {", ".join(observation):.300}')
        return observation[name]

    def _action_vector(self, action: Values) -> Any:
        """A motor that an action leaves out keeps its last command."""
        spaces = self.monitor.spaces
        names = (spaces and spaces.actions.names) or list(self.robot.action_features)
        if not self._commands and not {*names} <= action.keys():
            self._commands = self._hold(self._observation or {})
        self._commands = self._commands | action
        return _vector(self._commands, names, "action")

    def _can_hold(self, name: str) -> bool:
        return name.endswith(".vel") or (name.endswith(_POSITIONS) and name in self.robot.observation_features)

    def _hold_pose(self, observation: Values) -> Values:
        """A motor that reads NaN is held where it last read a number."""
        velocities = {name: 0.0 for name in self.robot.action_features if name.endswith(".vel")}
        return {
            name: self._readings[name] for name in self.robot.action_features if name in self._readings
        } | velocities

    def _stop(self, verdict: Verdict) -> None:
        try:
            with self._bus:
                self._halted = self.verdict = verdict
                if self.robot.is_connected:
                    self._send_hold()
        finally:
            if self._on_halt is not None:
                self._on_halt(verdict)

    def _send_hold(self) -> None:
        try:
            observation = self._read()
        except Exception:
            # A dead camera fails the whole reading, and must not keep the motors from being stopped.
            if self._observation is None:
                raise
            observation = self._observation
        self.robot.send_action(self._hold(observation))


def _is_usable(value: Any) -> bool:
    return isinstance(value, float | int | np.number) and math.isfinite(value)


def _vector(values: Mapping[str, Any], names: Any, what: str) -> Any:
    if missing := [name for name in names if name not in values]:
        raise InputError(f'the model needs "{missing[0]}", but the robot\'s {what} has {", ".join(values):.300}')
    try:
        return np.array([float(values[name]) for name in names], np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"the robot's {what} must hold one number for each motor: {error}") from error
