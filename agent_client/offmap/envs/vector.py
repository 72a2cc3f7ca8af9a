"""The wrapper for gymnasium's vector envs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate

from offmap.client.address import DEFAULT_URL
from offmap.envs.monitor_group import MonitorGroup, OnHalt, OwnState, Turn
from offmap.envs.paused_envs import ForEnv, ForGymnasiumPipe, Seats
from offmap.protocol.verdict import Verdict

_NUMBERS = ("kl", "kl_bound", "pp_mare", "cusum", "threshold")


class VectorMonitored(VectorWrapper):
    """Has each env of `env` judged as an agent of its own, and puts the verdicts in `infos["offmap"]`.

    A halted env is truncated and then left alone, while the others go on. Once its halt is cleared it is
    truncated again, and reset as the autoreset mode resets any env. `step` and `reset` raise `Halted` if
    all envs are halted, or if any is and `env` is neither a `SyncVectorEnv` nor an `AsyncVectorEnv`.

    Args:
        agent: An id for each env, or a prefix: "arm" gives arm-0, arm-1, ...
        on_halt: A function for each env, or one for all.
        h: For each env, a function like that of `Monitored`.
        options: Those of `connect`. The connections are made at the first reset.
    """

    def __init__(
        self,
        env: VectorEnv[Any, Any, Any],
        url: str = DEFAULT_URL,
        *,
        agent: str | Sequence[str],
        on_halt: OnHalt | Sequence[OnHalt] | None = None,
        h: Sequence[OwnState] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(env)
        # Vector envs of one class share their metadata, so the attribute is the better witness.
        mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._resets_at_once = AutoresetMode(mode) == AutoresetMode.SAME_STEP
        self._squad = MonitorGroup(env.num_envs, AutoresetMode(mode), _seats(env), url, agent, on_halt, h, options)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        chosen = list((options or {}).get("reset_mask", [True] * self.num_envs))
        with self._squad.resetting(chosen):
            observations, infos = self.env.reset(seed=seed, options=options)
        verdicts = self._squad.judge_reset(chosen, list(iterate(self.observation_space, observations)))
        for index, verdict in enumerate(verdicts):
            infos = self._add_info(infos, {"offmap": _columns(verdict)}, index)
        return observations, infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        with self._squad.stepping():
            observations, rewards, terminations, truncations, infos = self.env.step(actions)
        finals = infos.get("final_obs", [None] * self.num_envs)
        each = iterate(self.action_space, actions), iterate(self.observation_space, observations)
        reports = self._squad.judge_step(list(map(Turn, *each, np.logical_or(terminations, truncations), finals)))
        for index, (verdict, cut, final) in enumerate(reports):
            ending = {"final_obs": final, "final_info": {}} if cut and self._resets_at_once else {}
            infos = self._add_info(infos, {"offmap": _columns(verdict), **ending}, index)
        truncations = np.logical_or(truncations, [report.cut for report in reports])
        return observations, rewards, terminations, truncations, infos

    def wait_until_cleared(self, timeout: float | None = None) -> bool:
        """Block until no halt stands, and return True; or return False after `timeout` seconds."""
        return self._squad.wait_until_cleared(timeout)

    def close(self, **kwargs: Any) -> None:
        try:
            self._squad.close()
        finally:
            self.env.close(**kwargs)


def _seats(env: VectorEnv[Any, Any, Any]) -> Seats | None:
    base = env.unwrapped
    if base.single_observation_space != env.single_observation_space:
        return None
    if isinstance(base, SyncVectorEnv):
        return Seats(base, "envs", ForEnv)
    return Seats(base, "parent_pipes", ForGymnasiumPipe) if isinstance(base, AsyncVectorEnv) else None


def _columns(verdict: Verdict) -> dict[str, Any]:
    """With NaN for a missing score, so that its array holds floats."""
    values = verdict.as_dict()
    values["scores"] = {name: math.nan if score is None else score for name, score in verdict.scores.items()}
    return values | {name: math.nan for name in _NUMBERS if values[name] is None}
