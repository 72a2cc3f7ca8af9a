"""Limits on `model.json`, so that a damaged one is refused before it costs time or memory."""

from pathlib import Path
from typing import Any

from offmap.errors import InputError
from offmap.spaces import Spaces

_MOST_BYTES = 4 << 20
_DEEPEST = 32
# An imported Dreamer's config lists its layers, in under a thousand values.
_MOST_CONFIG_VALUES = 20_000
_MOST_STEP_VALUES = 1 << 25
_LONGEST_IMAGE_SIDE = 8192


def read_limited(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise InputError(f"{path} is larger than the limit of {_MOST_BYTES >> 20} MB")
    return content


def check_nesting(path: Path, values: list[Any]) -> None:
    count = 0
    for _ in range(_DEEPEST):
        inner = (each.values() if isinstance(each, dict) else each for each in values if isinstance(each, dict | list))
        values = [value for group in inner for value in group]
        count += len(values)
    if values:
        raise InputError(f"{path} is nested deeper than the limit of {_DEEPEST} levels")
    if count > _MOST_CONFIG_VALUES:
        raise InputError(f"{path} has a config of {count:,} values, but the limit is {_MOST_CONFIG_VALUES:,}")


def check_sizes(path: Path, spaces: Spaces, h_size: int) -> None:
    if h_size < 0 or any(key.width < 1 for key in spaces.observations.values()):
        raise InputError(f"{path} is damaged: it holds a negative size")
    values = h_size + spaces.actions.width + sum(key.width for key in spaces.observations.values())
    if values > _MOST_STEP_VALUES:
        raise InputError(f"{path} describes steps of {values:,} values, but the limit is {_MOST_STEP_VALUES:,}")
    for name, key in spaces.observations.items():
        if key.kind == "image" and max(key.shape + (key.source_shape or ())) > _LONGEST_IMAGE_SIDE:
            raise InputError(f"{path} gives the image {name!r:.60} a side over the limit of {_LONGEST_IMAGE_SIDE:,}")
