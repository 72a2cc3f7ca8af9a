"""JSON for results with one value a row, which can be too long to hold as text."""

import json
from collections.abc import Iterator
from typing import Any, TextIO

import msgspec
import numpy as np

_VALUES_AT_A_TIME = 4096


def write_json_line(fields: dict[str, Any], stream: TextIO) -> None:
    """Arrays become lists, with null for NaN and infinity."""
    stream.writelines(_pieces(fields))
    stream.write("\n")
    stream.flush()


def _pieces(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield "{"
        for index, (name, inner) in enumerate(value.items()):
            yield f"{', ' if index else ''}{json.dumps(name)}: "
            yield from _pieces(inner)
        yield "}"
    elif isinstance(value, np.ndarray):
        yield "["
        for start in range(0, len(value), _VALUES_AT_A_TIME):
            listed = msgspec.json.encode(value[start : start + _VALUES_AT_A_TIME].tolist()).decode()
            yield ("," if start else "") + listed[1:-1]
        yield "]"
    else:
        yield json.dumps(value)
