"""The wrapper for Stable-Baselines3's vector envs. Only this module needs that library."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, iterate
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecCheckNan, VecEnv, VecEnvWrapper, VecMonitor

from offmap.client.address import DEFAULT_URL
from offmap.client.options import Hook
from offmap.envs.monitor_group import MonitorGroup, OwnState, Transition
from offmap.envs.paused_envs import ForBaselinesPipe, ForEnv, Proxies
from offmap.spaces import Array

__all__ = ["VecMonitored"]


class VecMonitored(VecEnvWrapper):
    """`offmap.VectorMonitored` for a `VecEnv`, with the same arguments. Each verdict is in `infos[i]["offmap"]`.

    Put it inside `VecNormalize` and `VecFrameStack`: the world model knows observations as they were recorded.
    """

    def __init__(
        self,
        venv: VecEnv,
        url: str = DEFAULT_URL,
        *,
        agent: str | Sequence[str],
        on_halt: Hook | Sequence[Hook] | None = None,
        h: Sequence[OwnState] | None = None,
        restart_on_clear: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(venv)
        mode, options = AutoresetMode.SAME_STEP, options | {"on_halt": on_halt}
        self._group = MonitorGroup(venv.num_envs, mode, _proxies(venv), url, agent, h, restart_on_clear, options)
        self._batched_space = batch_space(venv.observation_space, venv.num_envs)
        self._next_actions: Array = np.empty(0)

    def reset(self) -> Any:
        everyone = [True] * self.num_envs
        with self._group.resetting(everyone):
            observations = self.venv.reset()
        self._group.score_reset(everyone, list(iterate(self._batched_space, observations)))
        return observations

    def step_async(self, actions: Array) -> None:
        # Kept back, so that a halt that arrives before `step_wait` still stops them.
        self._next_actions = actions

    def step_wait(self) -> Any:
        with self._group.stepping(self._next_actions):
            observations, rewards, dones, infos = self.venv.step(self._next_actions)
        finals = [info.get("terminal_observation") for info in infos]
        each = iterate(self._batched_space, observations)
        reports = self._group.score_step(list(map(Transition, each, dones, finals)))
        for info, (verdict, cut, final) in zip(infos, reports, strict=True):
            info["offmap"] = verdict.as_dict()
            if cut:
                info |= {"terminal_observation": final, "TimeLimit.truncated": True}
        return observations, rewards, np.logical_or(dones, [report.cut for report in reports]), infos

    def restart(self, indices: Iterable[int] | None = None) -> list[int]:
        """Let these envs, or all, restart in the next step if their halts are cleared by now. Returns which will."""
        return self._group.restart(indices)

    def wait_until_cleared(self, timeout: float | None = None) -> bool:
        """Block until no halt stands, and return True; or return False after `timeout` seconds."""
        return self._group.wait_until_cleared(timeout)

    def close(self) -> None:
        try:
            self._group.close()
        finally:
            self.venv.close()


def _proxies(venv: VecEnv) -> Proxies | None:
    base = venv.unwrapped
    can_pause = base.observation_space == venv.observation_space
    inner = venv
    while isinstance(inner, VecMonitor | VecCheckNan):  # These leave the observations as they are.
        inner = inner.venv
    abilities = {"can_pause": can_pause, "same_observations": inner is base}
    if isinstance(base, DummyVecEnv):
        return Proxies(base, "envs", ForEnv, **abilities)
    return Proxies(base, "remotes", ForBaselinesPipe, **abilities) if isinstance(base, SubprocVecEnv) else None
