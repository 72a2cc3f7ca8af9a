"""Which joint's errors have been growing from day to day, as under wear, before they pass a limit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from offmap.spaces import Array

_SECONDS_A_DAY = 86_400
_FEWEST_DAYS, _MOST_DAYS, _FEWEST_RECORDS = 3, 14, 10
# The least rise, as a share of the limit. Far below its limit, a statistic may grow many times over by chance.
_LEAST_RISE = 0.15
# Of all pairs of days, the share in which the later one is higher.
_LEAST_RISING = 0.85
# Of the whole rise.
_MOST_IN_ONE_DAY = 0.75
# The least rise, in usual changes from one day to the next.
_LEAST_DAILY_CHANGES = 6


@dataclass(frozen=True)
class Creep:
    """`days` are ISO dates in UTC. `levels` holds each day's typical peak over the first day's."""

    agent: str
    feature: str
    days: list[str]
    levels: list[float]
    sentence: str


def find_creep(
    agents: Sequence[str] | Array, times: Array, ratios: Array, features: Sequence[str | None]
) -> list[Creep]:
    """`ratios` holds each episode's peaks over the limits, and `features` what each statistic is about.

    The largest growth comes first. Each agent is compared with its own past, so twins may differ. Episodes that
    were halted belong among them: wear causes halts, and a few faults do not move a day's median.
    """
    # A halt cuts its episode short when one statistic passes its limit, so all of that joint's count as at theirs.
    ratios = ratios.copy()
    for feature in set(features):
        columns = np.array([each == feature for each in features])
        ratios[np.ix_((ratios[:, columns] > 1).any(1), columns)] = 1
    names, owners = np.unique(agents, return_inverse=True)
    histories = {str(name): _by_day(times[owners == i], ratios[owners == i]) for i, name in enumerate(names)}
    histories = {name: (days, means) for name, (days, means) in histories.items() if len(days) >= _FEWEST_DAYS}
    found: dict[tuple[str, str], Creep] = {}
    for agent, (days, levels) in histories.items():
        least_rise = _LEAST_DAILY_CHANGES * _daily_change(
            levels, [each for name, (_, each) in histories.items() if name != agent]
        )
        # Wear may have begun on any day. The longest run of days that shows it is the one reported.
        for start in reversed(range(len(days) - _FEWEST_DAYS + 1)):
            run = levels[start:]
            creeping = np.flatnonzero(_rises_steadily(run) & (run[-1] - run[0] > least_rise))
            for index in creeping[np.argsort(run[-1, creeping] - run[0, creeping])].tolist():
                if feature := features[index]:
                    found[agent, feature] = _creep(agent, feature, days[start:], np.minimum(run[:, index], 1))
    return sorted(found.values(), key=lambda creep: -creep.levels[-1])


def _rises_steadily(levels: Array) -> Array:
    """For each statistic, from [days, statistics]. A rise that came in one day is a change, such as a new payload."""
    earlier, later = np.triu_indices(len(levels), 1)
    rising = ((levels[later] > levels[earlier]) | (levels[later] >= 1)).mean(0) >= _LEAST_RISING
    rise = levels[-1] - levels[0]
    gradual = np.diff(levels, axis=0).max(0) <= _MOST_IN_ONE_DAY * rise
    return np.asarray(rising & gradual & (rise > _LEAST_RISE) & (levels[0] > 0))


def _daily_change(own: Array, others: Sequence[Array]) -> Array:
    """How much each statistic changes from one day to the next when nothing wears.

    Some change far more than others, which the same statistic of other agents shows. A lone agent has only its other
    statistics to go by.
    """
    # On a day when most episodes were halted, the peaks of every other joint fell because they were cut short.
    calm = own[(own < 1).all(1)]
    own = calm if len(calm) > 1 else own
    changes = np.abs(np.diff(own, axis=0))
    as_other_statistics = np.quantile(changes / np.maximum(own[1:], 1e-9), 0.75) * own.min(0)
    as_other_agents = [np.abs(np.diff(each, axis=0)).mean(0) for each in others]
    return np.asarray(np.maximum(as_other_statistics, np.quantile(as_other_agents, 0.75, axis=0) if others else 0))


def _by_day(times: Array, ratios: Array) -> tuple[Array, Array]:
    """The latest days that have enough records, and each one's median ratios.

    A median cannot pass the limit, so from there a level rises with the share of the episodes that reached it.
    """
    each = (times // _SECONDS_A_DAY).astype(int)
    days, counts = np.unique(each, return_counts=True)
    days = days[counts >= _FEWEST_RECORDS][-_MOST_DAYS:]
    daily = (ratios[each == day] for day in days)
    return days, np.array([np.median(own, axis=0) + np.maximum((own >= 1).mean(0) - 0.5, 0) for own in daily])


def _creep(agent: str, feature: str, days: Array, medians: Array) -> Creep:
    dates = np.datetime_as_string(days.astype("datetime64[D]")).tolist()
    rise = f"from {medians[0]:.0%} of their limit on {dates[0]} to {medians[-1]:.0%} on {dates[-1]}"
    sentence = f"{feature} of {agent} has been creeping: its errors have gone {rise}"
    return Creep(agent, feature, dates, (medians / medians[0]).tolist(), sentence)
