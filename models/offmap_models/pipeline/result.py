"""What `train` and `calibrate` return, and the plain lines that the commands end with."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from offmap.errors import printable
from offmap_models.detection.wording import asked_text, shown_text
from offmap_models.drills.log_drill import Drill
from offmap_models.drills.log_report import drill_lines
from offmap_models.drills.task_drill import TaskDrill, task_drill_lines
from offmap_models.scores.features import feature_names
from offmap_models.scores.joints.fitting import drivers_of
from offmap_models.storage.model_folder import Model
from offmap_models.tasks.fitting import task_lines

_SECONDS_A_DAY, _ASSUMED_HZ = 86_400, 30
_MOST_NAMED = 12


@dataclass(frozen=True)
class Result:
    """The saved `model`. It is uncalibrated, and has no drills, if the episodes were too few for any budget."""

    model: Model
    drill: Drill | None = None
    task_drill: TaskDrill | None = None
    odd_episodes: list[str] = field(default_factory=list)
    """Those that are far from the others, each with its joint and moment. They count as good."""
    notes: list[str] = field(default_factory=list)
    """What was chosen on the way, and what has changed."""

    @property
    def unwatched(self) -> list[str]:
        """The features in which even a standstill is mostly missed."""
        stops = defaultdict[str | None, list[bool]](list)
        for name in ("frozen", "jammed"):
            for trial in self.drill.trials.get(name, []) if self.drill else []:
                stops[trial.struck] += [] if trial.spoiled else [trial.delay is not None]
        return [name for name in feature_names(self.model.spaces) if 2 * sum(stops[name]) < len(stops[name]) > 1]

    def lines(self, hz: float | None = None, agents: int = 1) -> Iterator[str]:
        yield from self.notes
        if not self.drill:
            yield f"wrote {self.model.folder}, uncalibrated: for shadow mode until `offmap calibrate` has run"
            return
        spaces, calibration = self.model.spaces, self.model.calibrations["model"]
        yield from drill_lines(self.drill)
        yield from task_lines(spaces, calibration.task)
        yield from task_drill_lines(self.task_drill, spaces.rate) if self.task_drill else ()
        yield from [str(calibration.bound_rate)] if calibration.bound_rate else []
        yield f"wrote {self.model.folder}"
        yield ""
        yield from budget_lines(self.model, hz, agents)
        if calibration.caught is not None:
            weak = "This model is WEAK: it" if calibration.weak else "It"
            yield f"{weak} catches {calibration.caught:.0%} of the faults that were staged in these episodes."
        if "joints" in calibration.fits:
            drivers = drivers_of(calibration.fits["joints"])
            yield f"{(drivers.command >= 0).sum()} of {len(drivers.command)} readings follow a command."
            if copied := drivers.copied.sum():
                yield f"{copied} of {len(drivers.copied)} actions are copies of readings, so they are not used."
        if self.unwatched:
            yield f"It cannot watch {_listed(self.unwatched, ', ')}: it misses most standstills there."
        if self.odd_episodes:
            yield f"These episodes stand out, and count as good (see --exclude): {_listed(self.odd_episodes, '; ')}."


def budget_lines(model: Model, hz: float | None, agents: int) -> Iterator[str]:
    hz = model.spaces.rate or hz
    for source, calibration in model.calibrations.items():
        thresholds, whose = calibration.thresholds, " for an agent's own h" if source == "agent" else ""
        yield f"Aimed at {asked_text(thresholds, hz)}{whose}; {shown_text(thresholds, hz)}."
        if thresholds.widened:
            yield f"The later episodes halted more often, so offmap widened {thresholds.widened} of the limits."
    daily = agents * (hz or _ASSUMED_HZ) * _SECONDS_A_DAY / thresholds.steps_between_false_halts
    fleet = "1 agent" if agents == 1 else f"{agents} agents"
    yield (
        f"The aim comes to {daily:,.{0 if daily >= 10 else 2}f} false halts a day for {fleet} "
        f"at {hz or _ASSUMED_HZ:.4g} Hz, running without pause."
    )


def _listed(names: list[str], separator: str) -> str:
    more = [f"and {len(names) - _MOST_NAMED} more"] if len(names) > _MOST_NAMED else []
    return printable(separator.join([*names[:_MOST_NAMED], *more]))
