"""How often a served calibration has halted falsely, by the operators' marks, beside its budget."""

import math
from dataclasses import dataclass

from offmap_service.agents.fleet import FleetState
from offmap_service.models.served_models import Served
from offmap_service.state.halt_index import HaltIndex
from offmap_service.state.store_sync import StoreSync

_CHANCE = 0.025


@dataclass(frozen=True, kw_only=True)
class FalseHalts:
    """Over all replicas, without the steps of agents that were halted or in shadow mode."""

    model: str
    budget: str | None
    steps: int
    episodes: int
    hours: float
    false_halts: int
    real_halts: int
    unmarked_halts: int
    allowed: float | None
    measured: str
    over_budget: bool


async def measure(served: Served, store_sync: StoreSync, fleet: FleetState, index: HaltIndex) -> FalseHalts:
    loaded = served.current
    usage = await store_sync.ask(store_sync.store.usage)
    steps, episodes, seconds = (usage.get(name, 0) + fleet.usage.get(name, 0) for name in loaded.counters)
    outcomes = await index.outcomes(served.name, loaded.first_detector.digest)
    false, calibration = outcomes.get("false", 0), loaded.calibration
    budget = calibration and calibration.thresholds.budget
    measured = f"{false:,} false halt{'s' * (false != 1)} in "
    allowed: float | None
    if budget and budget.false_halt_rate:
        allowed = budget.false_halt_rate * episodes
        measured += f"{episodes:,.0f} episodes" + (f" ({false / episodes:.2%})" if episodes else "")
    else:
        allowed = steps / budget.steps_between_false_halts if budget and budget.steps_between_false_halts else None
        measured += f"{steps:,.0f} steps ({seconds / 3600:,.1f} hours)"
    return FalseHalts(
        model=served.name,
        budget=calibration.budget_text() if calibration else None,
        steps=round(steps),
        episodes=round(episodes),
        hours=seconds / 3600,
        false_halts=false,
        real_halts=outcomes.get("real", 0),
        unmarked_halts=outcomes.get("none", 0),
        allowed=allowed,
        measured=measured,
        over_budget=bool(allowed and _chance_of_at_least(false, allowed) < _CHANCE),
    )


def _chance_of_at_least(count: int, mean: float) -> float:
    """Poisson. Importing SciPy for it would hold up every agent."""
    return 1 - sum(math.exp(k * math.log(mean) - mean - math.lgamma(k + 1)) for k in range(count))
