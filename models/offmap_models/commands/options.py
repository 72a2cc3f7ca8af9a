"""Arguments and flags that several commands share."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from offmap_models.commands.log_options import Command, Logs
from offmap_models.detection.budget import DEFAULT_RATE, Budget, false_halts_per_day

if TYPE_CHECKING:
    from offmap.spaces import Spaces
    from offmap_models.logs.episode import Episode
    from offmap_models.storage.model_folder import Model


class Positive(click.FloatRange):
    """`FloatRange` lets NaN through."""

    def __init__(self) -> None:
        super().__init__(0, min_open=True)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


out_option = click.option("--out", type=click.Path(path_type=Path), required=True, help="The model folder to write.")
scoring_device_option = click.option("--device", default="cpu", help="Where to score: cpu or cuda.")


@dataclass(frozen=True)
class CalibrationFlags:
    budget: Budget
    must_catch: tuple[Path, ...]
    agents: int
    hz: float

    def incidents(self, logs: Logs | None = None, spaces: "Spaces | None" = None) -> "list[Episode]":
        return (logs or Logs((), {})).find_in(self.must_catch, spaces)

    def report(self, model: "Model") -> None:
        for source, calibration in model.calibrations.items():
            thresholds = calibration.thresholds
            whose = " for an agent's own h" if source == "agent" else ""
            daily = false_halts_per_day(thresholds.steps_between_false_halts, self.agents, self.hz)
            fleet = "1 agent" if self.agents == 1 else f"{self.agents} agents"
            click.echo(f"threshold{whose} {thresholds.threshold:.1f}: {calibration.budget_text()}")
            click.echo(f"that is {daily:,.{0 if daily >= 10 else 2}f} false halts a day for {fleet} at {self.hz:g} Hz")


def calibration_options(command: Command) -> Command:
    """Hands the command one `calibration: CalibrationFlags`."""

    @click.option(
        "--false-halt-rate",
        type=Positive(),
        metavar="A",
        help=f"Share of nominal episodes that may be halted.  [default: {DEFAULT_RATE}]",
    )
    @click.option(
        "--steps-between-false-halts",
        type=Positive(),
        metavar="N",
        help="A budget in steps instead, for fleets and for streams with no episode ends.",
    )
    @click.option(
        "--must-catch",
        multiple=True,
        type=click.Path(path_type=Path),
        metavar="EPISODES",
        help="Refuse a calibration that misses one of these incidents. Nothing is fitted to them.",
    )
    @click.option("--agents", type=click.IntRange(1), default=1, help="Fleet size, to state the budget per day.")
    @click.option("--hz", type=Positive(), default=30, help="Steps a second of each agent, likewise.")
    @functools.wraps(command)
    def with_flags(
        false_halt_rate: float | None,
        steps_between_false_halts: float | None,
        must_catch: tuple[Path, ...],
        agents: int,
        hz: float,
        **others: Any,
    ) -> None:
        rate = false_halt_rate or (None if steps_between_false_halts else DEFAULT_RATE)
        command(
            calibration=CalibrationFlags(Budget(rate, steps_between_false_halts), must_catch, agents, hz),
            **others,
        )

    return with_flags
