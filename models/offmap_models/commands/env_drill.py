"""The flags of a drill in an environment, which `offmap drill` and `offmap bench drill` share."""

import functools
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import click

from offmap.errors import InputError
from offmap_models.commands.log_options import Command

if TYPE_CHECKING:
    from offmap_models.drills.environment import Outcome
    from offmap_models.storage.model_folder import Model

_LONGEST_DRILL = 1000
_count = click.IntRange(1, 1_000_000)


@dataclass(frozen=True)
class EnvFlags:
    policy: str = "random"
    episodes: int = 30
    nominal_episodes: int = 100
    onset: int | None = None
    window: int = 200
    max_steps: int | None = None
    rule: str | None = None

    def run(self, model: "Model", env_name: str, faults: Sequence[str], seed: int) -> "Outcome":
        from offmap_models.drills.environment import Drill, faulty
        from offmap_models.lab.catalog import make_env, make_policy
        from offmap_models.monitoring.detector import Detector

        detector = Detector(model, rule=self.rule)
        if detector.rule is None:
            raise InputError(f"model {model.name} halts nobody: run `offmap calibrate`, or name a --rule")
        calibration = model.calibrations.get("model")
        longest = min(calibration.longest_episode - 1, _LONGEST_DRILL) if calibration else _LONGEST_DRILL
        drill = Drill(
            detector, functools.partial(make_policy, self.policy), self.window, self.max_steps or longest, seed
        )
        with closing(make_env(env_name)) as env:
            broken = faulty(drill, env, functools.partial(make_env, env_name), faults, self.onset)
            return drill.run(env, broken, self.episodes, self.nominal_episodes)


def env_options(command: Command) -> Command:
    """Hands the command one `environment: EnvFlags`."""

    @click.option(
        "--policy",
        default=EnvFlags.policy,
        help="random, a shipped policy, or module:callable (observation -> action). Use the calibration's.",
    )
    @click.option("--episodes", type=_count, default=EnvFlags.episodes, help="To play for each fault.")
    @click.option("--nominal-episodes", type=_count, default=EnvFlags.nominal_episodes, help="To count false halts on.")
    @click.option(
        "--onset", type=click.IntRange(1), help="The step in which faults begin.  [default: a third of the way]"
    )
    @click.option("--window", type=click.IntRange(0), default=EnvFlags.window, help="Steps in which a halt is a catch.")
    @click.option(
        "--max-steps", type=click.IntRange(2), help="Cut episodes off here.  [default: the longest calibrated]"
    )
    @click.option("--rule", help="Halt by this rule, as in `offmap serve`.  [default: the calibrated one]")
    @functools.wraps(command)
    def with_flags(**given: Any) -> None:
        flags = EnvFlags(**{each.name: given.pop(each.name) for each in fields(EnvFlags)})
        command(environment=flags, **given)

    return with_flags
