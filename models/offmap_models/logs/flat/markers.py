"""The columns of a flat log that say where episodes begin and how time passes, each held whole."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from offmap.spaces import Array
from offmap_models.logs.flat.bookkeeping import FLAGS, IDS, LARGEST, Role, fractions, words

_UNITS = {
    1e-3: r"ms|msecs?|milli(s|seconds)",
    1e-6: r"us|usecs?|micro(s|seconds)|utime",
    1e-9: r"ns|nsecs?|nanoseconds",
    1.0: r"s|secs?|seconds",
}


class Clock(NamedTuple):
    """A step count or a time. `unit` is in seconds, where it is stated."""

    name: str
    role: Role
    values: Array
    unit: float | None = None

    @property
    def counts(self) -> bool:
        return self.role in (Role.STEP, Role.COUNTER, Role.SEQUENCE)

    @property
    def is_own(self) -> bool:
        """Whether it is named as the log's own clock."""
        return self.role in (Role.STEP, Role.TIME)


@dataclass(frozen=True)
class Markers:
    """`streams` and `episodes` hold a number for each row's ids. `clocks` has the most trusted first."""

    rows: int
    streams: Array | None = None
    episodes: Array | None = None
    first: Array | None = None
    last: Array | None = None
    clocks: list[Clock] = field(default_factory=list)


def overruled(
    roles: Mapping[str, Role], ids: Sequence[str], clock_flag: str | None, clock: str | None
) -> dict[str, Role]:
    """The roles once flags have named the `ids` or the `clock`. A `clock_flag` without a clock says there is none."""
    counters = (Role.STEP, Role.COUNTER, Role.SEQUENCE)
    replaced = (*(IDS if ids else ()), *((*counters, Role.TIME, Role.STAMP) if clock_flag else ()))
    chosen = {name: Role.OTHER if role in replaced else role for name, role in roles.items()}
    chosen |= {name: roles[name] if roles.get(name) in IDS + FLAGS else Role.EPISODE for name in ids}
    return chosen | ({clock: Role.STEP if roles.get(clock) in counters else Role.TIME} if clock else {})


def marker_names(roles: Mapping[str, Role]) -> list[str]:
    """The columns that `markers_of` needs. An export may have dozens of stamps, of which two are plenty."""
    wanted = (*IDS, *FLAGS, Role.STEP, Role.TIME, Role.COUNTER)
    names = [name for name, role in roles.items() if role in wanted]
    stamps = [name for name, role in roles.items() if role == Role.STAMP]
    names += [name for name in stamps if Role.TIME not in roles.values() or "/" not in words(name)][:2]
    names += [name for name, role in roles.items() if role == Role.SEQUENCE][:1]
    return names + [fraction for whole, (fraction, _) in fractions(roles).items() if whole in names]


def markers_of(
    rows: int, values: Mapping[str, Array], roles: Mapping[str, Role], units: Mapping[str, str] | None = None
) -> Markers:
    """`units` holds what the log says of a column's unit, apart from its name."""

    def having(role: Role) -> list[Array]:
        return [column for name, column in values.items() if roles[name] == role]

    # dm_env's step types are 0 for the first row and 2 for the last.
    first = [column > 0 for column in having(Role.FIRST)] + [column == 0 for column in having(Role.STEP_TYPE)]
    last = [column > 0 for column in having(Role.LAST)] + [column == 0 for column in having(Role.NOT_LAST)]
    clocks = [
        _clock(name, values, roles, (units or {}).get(name, ""))
        for role in (Role.STEP, Role.TIME, Role.COUNTER, Role.STAMP, Role.SEQUENCE)
        for name in values
        if roles[name] == role
    ]
    return Markers(
        rows,
        streams=_numbered(having(Role.STREAM)),
        episodes=_numbered(having(Role.EPISODE)),
        first=np.logical_or.reduce(first) if first else None,
        last=np.logical_or.reduce(last) if last else None,
        clocks=[clock for clock in clocks if np.fmin.reduce(clock.values) < np.fmax.reduce(clock.values)],
    )


def _numbered(ids: list[Array]) -> Array | None:
    numbers = None
    for column in ids:
        distinct, found = np.unique(column, return_inverse=True)
        numbers = found if numbers is None else np.unique(numbers * len(distinct) + found, return_inverse=True)[1]
    return numbers


def _clock(name: str, values: Mapping[str, Array], roles: Mapping[str, Role], unit: str) -> Clock:
    column = np.where(abs(values[name]) < LARGEST, values[name].astype(float), np.nan)
    if fraction := fractions(values).get(name):
        return Clock(name, roles[name], column + values[fraction[0]] * fraction[1], 1.0)
    text = words(f"{name} {unit}")
    stated = (size for size, pattern in _UNITS.items() if re.search(rf"(^|[_/]|time|stamp)({pattern})$", text))
    # "times" and "timestamps" are plurals, and name no unit.
    return Clock(name, roles[name], column, None if text.endswith(("times", "stamps")) else next(stated, None))
