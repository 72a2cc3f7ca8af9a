"""What a recorder is told about its features, checked and put as an episode file's metadata has it."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, TypeAlias

from offmap.errors import InputError
from offmap.protocol.episode_file import is_observation
from offmap.protocol.halt import check_name
from offmap.spaces import Array, flatten, is_image

Names: TypeAlias = Iterable[str] | Mapping[str, Any]


class Features:
    def __init__(self, names: Names | None, periods: Mapping[str, float] | None, rate: float | None) -> None:
        given = {} if names is None else flatten(names) if isinstance(names, Mapping) else {None: names}
        self._names: dict[str | None, list[str]] = {key: _checked_names(each) for key, each in given.items()}
        if not isinstance(periods, Mapping | None):
            raise InputError('periods must give a period for each angle that wraps, such as {"yaw": 360}')
        self._periods = {name: _positive(value, f'the period of "{name}"') for name, value in (periods or {}).items()}
        self._rate = None if rate is None else _positive(rate, "the rate")

    def metadata(self, row: Mapping[str, Array]) -> dict[str, Any]:
        """For an episode of rows like this one. Only row 0 may lack the action."""
        keys = [name for name in row if is_observation(name)]
        if None in self._names and len(keys) > 1:
            raise InputError(f'the observation has several keys, so give names for each: names={{"{keys[0]}": [...]}}')
        names = {keys[0] if key is None else key: each for key, each in self._names.items()}
        for key, each in names.items():
            if key != "action" and key not in keys:
                raise InputError(f'names are given for "{key}", but the observation has {", ".join(keys)}')
            if key in row and len(each) != row[key].size:
                raise InputError(f'"{key}" has {row[key].size} values, but {len(each)} names')
        vectors = [key for key in keys if not is_image(row[key].shape, row[key].dtype)]
        known = {*vectors, *(name for key in vectors for name in names.get(key, ()))}
        if unknown := [name for name in self._periods if name not in known]:
            raise InputError(f'a period is given for "{unknown[0]}", but no observed feature or key has that name')
        periods = {}
        for key in vectors if self._periods else ():
            whole_key = self._periods.get(key, 0.0)
            each_period = [self._periods.get(name, whole_key) for name in names.get(key, [key] * row[key].size)]
            if any(each_period):
                periods[key] = each_period
        stated = {"names": names, "periods": periods, "rate": self._rate}
        return {field: value for field, value in stated.items() if value}


def _checked_names(names: Any) -> list[str]:
    if isinstance(names, str | set | frozenset) or not isinstance(names, Iterable):
        raise InputError("names must be a list with a name for each feature, or such a list for each key")
    listed = list(names)
    for name in listed:
        check_name(name, "a feature's name")
    if repeated := [name for name, count in Counter(listed).items() if count > 1]:
        raise InputError(f'two features have the name "{repeated[0]}"')
    return [str(name) for name in listed]


def _positive(value: object, what: str) -> float:
    if isinstance(value, bool) or not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise InputError(f"{what} must be a positive number, not {value!r}")
    return float(value)
