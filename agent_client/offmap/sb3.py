"""The wrapper for Stable-Baselines3's vector envs. Only this module needs that library."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space, iterate
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper

from offmap.client.address import DEFAULT_URL
from offmap.envs.monitor_group import MonitorGroup, OnHalt, OwnState, Turn
from offmap.envs.paused_envs import ForBaselinesPipe, ForEnv, Seats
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
        on_halt: OnHalt | Sequence[OnHalt] | None = None,
        h: Sequence[OwnState] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(venv)
        self._squad = MonitorGroup(
            venv.num_envs, AutoresetMode.SAME_STEP, _seats(venv), url, agent, on_halt, h, options
        )
        self._batched_space = batch_space(venv.observation_space, venv.num_envs)
        self._next_actions: Array = np.empty(0)

    def reset(self) -> Any:
        everyone = [True] * self.num_envs
        with self._squad.resetting(everyone):
            observations = self.venv.reset()
        self._squad.judge_reset(everyone, list(iterate(self._batched_space, observations)))
        return observations

    def step_async(self, actions: Array) -> None:
        # Kept back, so that a halt that arrives before `step_wait` still stops them.
        self._next_actions = actions

    def step_wait(self) -> Any:
        with self._squad.stepping():
            observations, rewards, dones, infos = self.venv.step(self._next_actions)
        finals = [info.get("terminal_observation") for info in infos]
        each = iterate(self._batched_space, observations)
        reports = self._squad.judge_step(list(map(Turn, self._next_actions, each, dones, finals)))
        for info, (verdict, cut, final) in zip(infos, reports, strict=True):
            info["offmap"] = verdict.as_dict()
            if cut:
                info |= {"terminal_observation": final, "TimeLimit.truncated": True}
        return observations, rewards, np.logical_or(dones, [report.cut for report in reports]), infos

    def wait_until_cleared(self, timeout: float | None = None) -> bool:
        """Block until no halt stands, and return True; or return False after `timeout` seconds."""
        return self._squad.wait_until_cleared(timeout)

    def close(self) -> None:
        try:
            self._squad.close()
        finally:
            self.venv.close()


def _seats(venv: VecEnv) -> Seats | None:
    base = venv.unwrapped
    if base.observation_space != venv.observation_space:
        return None
    if isinstance(base, DummyVecEnv):
        return Seats(base, "envs", ForEnv)
    return Seats(base, "remotes", ForBaselinesPipe) if isinstance(base, SubprocVecEnv) else None
