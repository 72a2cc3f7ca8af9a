"""Control over single envs of a vector env, which neither gymnasium nor Stable-Baselines3 offers.

For the length of a call, each env, or the pipe to its process, is exchanged for a proxy that follows a `Plan`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple


class Plan(NamedTuple):
    observation: Any
    """The env's latest."""
    paused: bool = False
    """If so, no action is passed on. The proxy answers with `observation`, unless it is to `restart` the env."""
    restart: bool = False
    may_autoreset: Callable[[Any], bool] | None = None
    """Is given an episode's last observation before the same step resets the env."""


class PausableEnv:
    plan: Plan

    def __init__(self, owner: Any) -> None:
        self.real: Any = None

    def follow(self, real: Any, plan: Plan) -> None:
        self.real, self.plan = real, plan

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


class ForEnv(PausableEnv):
    def follow(self, real: Any, plan: Plan) -> None:
        super().follow(real, plan)
        self._stepped: tuple[Any, ...] = ()

    def reset(self, **arguments: Any) -> Any:
        plan = self.plan
        if plan.paused and not plan.restart:
            return plan.observation, {}
        if self._stepped and plan.may_autoreset and not plan.may_autoreset(self._stepped[0]):
            return self._stepped[0], {}
        return self.real.reset(**arguments)

    def step(self, action: Any) -> Any:
        if self.plan.paused:
            observation, info = self.reset()
            return observation, 0.0, False, False, info
        self._stepped = self.real.step(action)
        return self._stepped


class ForGymnasiumPipe(PausableEnv):
    """The worker resets its env unasked. To prevent that, the env's `reset` is hidden for one command."""

    def __init__(self, owner: Any) -> None:
        super().__init__(owner)
        # Without shared memory, gymnasium's worker keeps a pending autoreset through a reset.
        self._keeps_autoreset = not owner.shared_memory and owner.autoreset_mode.value == "NextStep"
        self._autoreset_pending = False
        self._command = ""

    def send(self, message: tuple[str, Any]) -> None:
        plan, self._command = self.plan, message[0]
        if plan.paused and not plan.restart:
            return
        if plan.restart or self._command == "reset":
            if self._autoreset_pending:
                self._autoreset_pending = False
                self._send_without_reset(("step", None), None)
                self._receive_without_reset()
            self.real.send(("reset", {}) if plan.restart else message)
        elif plan.may_autoreset:
            self._send_without_reset(message, plan.observation)
        else:
            self.real.send(message)

    def recv(self) -> Any:
        plan = self.plan
        if plan.paused:
            result, succeeded = self.real.recv() if plan.restart else ((plan.observation, {}), True)
            if succeeded and self._command == "step":
                result = result[0], 0.0, False, False, result[1]
            return result, succeeded
        result, succeeded = self._receive_without_reset() if plan.may_autoreset else self.real.recv()
        if succeeded and self._command == "step":
            done = result[2] or result[3]
            self._autoreset_pending = done and self._keeps_autoreset
            if done and plan.may_autoreset:
                return self._end_episode(result, plan.may_autoreset)
        return result, succeeded

    def _end_episode(self, result: tuple[Any, ...], may_autoreset: Callable[[Any], bool]) -> Any:
        final = result[4]["final_obs"]
        if may_autoreset(final):
            self.real.send(("reset", {}))
            start, succeeded = self.real.recv()
        else:
            # Puts the last observation where the vector env looks for it.
            self._send_without_reset(("reset", {}), final)
            start, succeeded = self._receive_without_reset()
        return (start[0], *result[1:4], result[4] | start[1]) if succeeded else None, succeeded

    def _send_without_reset(self, message: tuple[str, Any], observation: Any) -> None:
        """Meanwhile `env.reset()` does nothing but return `observation`."""
        self.real.send(("_call", ("__setattr__", ("reset", partial(tuple, (observation, {}))), {})))
        with suppress(ConnectionError):  # The worker has failed, and its answer says why.
            self.real.send(message)
            self.real.send(("_call", ("__delattr__", ("reset",), {})))

    def _receive_without_reset(self) -> Any:
        answers = []
        for _ in range(3):
            answers.append(self.real.recv())
            if not answers[-1][1]:
                return answers[-1]
        return answers[1]


class ForBaselinesPipe(PausableEnv):
    _command = ""

    def send(self, message: tuple[str, Any]) -> None:
        plan, self._command = self.plan, message[0]
        if plan.restart:
            self.real.send(("reset", (None, None)))
        elif not plan.paused:
            # The worker's own "step" would reset the env.
            self.real.send(("env_method", ("step", (message[1],), {})) if plan.may_autoreset else message)

    def recv(self) -> Any:
        plan = self.plan
        if plan.paused:
            observation, info = self.real.recv() if plan.restart else (plan.observation, {})
            return (observation, 0.0, False, {}, info) if self._command == "step" else (observation, info)
        if not plan.may_autoreset:
            return self.real.recv()
        observation, reward, terminated, truncated, info = self.real.recv()
        info["TimeLimit.truncated"] = truncated and not terminated
        reset_info: dict[str, Any] = {}
        if terminated or truncated:
            info["terminal_observation"] = observation
            if plan.may_autoreset(observation):
                self.real.send(("reset", (None, None)))
                observation, reset_info = self.real.recv()
        return observation, reward, terminated or truncated, info, reset_info


class Proxies:
    """For the envs or pipes that the vector env `owner` lists in `attribute`.

    Args:
        can_pause: Whether the monitor's observations have the space of the envs', so that a proxy can repeat them.
        same_observations: Whether they have their values too, so that those of a proxy can be scored.
    """

    def __init__(
        self, owner: Any, attribute: str, kind: type[PausableEnv], *, can_pause: bool, same_observations: bool
    ) -> None:
        self._owner, self._attribute = owner, attribute
        self._proxies = [kind(owner) for _ in getattr(owner, attribute)]
        self.can_pause, self.same_observations = can_pause, same_observations

    @contextmanager
    def following(self, plans: Sequence[Plan]) -> Iterator[None]:
        real = getattr(self._owner, self._attribute)
        for proxy, each, plan in zip(self._proxies, real, plans, strict=True):
            proxy.follow(each, plan)
        placed = [None if each is None else proxy for each, proxy in zip(real, self._proxies, strict=True)]
        setattr(self._owner, self._attribute, placed)
        try:
            yield
        finally:
            # Gymnasium strikes out the pipe of a process that has failed.
            setattr(self._owner, self._attribute, type(real)(proxy and proxy.real for proxy in placed))
