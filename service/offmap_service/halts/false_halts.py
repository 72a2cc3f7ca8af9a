"""How a served calibration has done, by the operators' marks: false halts beside its budget, and failed attempts."""

import math
from dataclasses import dataclass

from offmap_service.agents.fleet import FleetState
from offmap_service.models.served_models import LoadedModel, Served
from offmap_service.state.halt_index import HaltIndex

_CHANCE = 0.025


@dataclass(frozen=True, kw_only=True)
class FalseHalts:
    """Over all replicas. `steps`, `episodes` and `hours` leave out agents that were halted or in shadow mode.

    `backed` says how much nominal data set the limits. `failures` leaves out those marked false, and `success_rate`
    is the share of attempts that neither failed nor were halted. It is null for a model that watches no task.
    """

    model: str
    budget: str | None
    backed: str | None
    backed_hours: float | None
    weak: bool
    steps: int
    episodes: int
    hours: float
    false_halts: int
    real_halts: int
    unmarked_halts: int
    allowed: float | None
    measured: str
    over_budget: bool
    shadow_hours: float
    would_halts: dict[str, int]
    attempts: int
    failures: int
    success_rate: float | None


async def measure(served: Served, fleet: FleetState, index: HaltIndex) -> FalseHalts:
    loaded = served.current
    usage = await fleet.usage_so_far()
    used = {unit: usage.get(name, 0) for unit, name in loaded.counters.items()}
    halts, would_halts, failures = [
        {"real": 0, "false": 0, "none": 0} | await index.outcomes(served.name, loaded.digest, kind)
        for kind in ("halt", "would_halt", "failure")
    ]
    false, calibration, steps, episodes = halts["false"], loaded.calibration, used["steps"], used["episodes"]
    budget = calibration and calibration.thresholds.budget
    measured = f"{false:,} false halt{'s' * (false != 1)} in "
    allowed: float | None
    if budget and budget.false_halt_rate:
        allowed = budget.false_halt_rate * episodes
        measured += f"{episodes:,.0f} episode{'s' * (episodes != 1)}" + (
            f" ({false / episodes:.2%})" if episodes else ""
        )
    else:
        allowed = steps / budget.steps_between_false_halts if budget and budget.steps_between_false_halts else None
        measured += f"{steps:,.0f} steps ({_duration(used['seconds'])})"
    backed, backed_hours = _backing(loaded)
    attempts, failed = round(used["attempts"]), max(0, round(used["failures"]) - failures["false"])
    watches_task = any(each.task for each in loaded.model.calibrations.values())
    return FalseHalts(
        model=served.name,
        budget=calibration.budget_text() if calibration else None,
        backed=backed,
        backed_hours=backed_hours,
        weak=bool(calibration and calibration.weak),
        steps=round(steps),
        episodes=round(episodes),
        hours=used["seconds"] / 3600,
        false_halts=false,
        real_halts=halts["real"],
        unmarked_halts=halts["none"],
        allowed=allowed,
        measured=measured,
        over_budget=bool(allowed and _chance_of_at_least(false, allowed) < _CHANCE),
        shadow_hours=used["shadow_seconds"] / 3600,
        would_halts=would_halts,
        attempts=attempts,
        failures=failed,
        success_rate=max(0, 1 - (failed + used["halted_attempts"]) / attempts) if watches_task and attempts else None,
    )


def _backing(loaded: LoadedModel) -> tuple[str | None, float | None]:
    calibration, rate = loaded.calibration, loaded.model.spaces.rate
    if calibration is None:
        return None, None
    # After `recalibrate`, the limits rest on watched hours as well as on the logs.
    steps = max(calibration.steps, calibration.thresholds.blocks * calibration.thresholds.block_rows)
    if not rate:
        return f"{steps:,.0f} nominal steps", None
    return f"{_duration(steps / rate)} of nominal running", steps / rate / 3600


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:,.1f} hours" if seconds >= 3600 else f"{seconds / 60:.1f} minutes"


def _chance_of_at_least(count: int, mean: float) -> float:
    """Poisson. Importing SciPy for it would hold up every agent."""
    return 1 - sum(math.exp(k * math.log(mean) - mean - math.lgamma(k + 1)) for k in range(count))
