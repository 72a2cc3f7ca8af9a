"""A table file, parsed once: its observations and actions, and what marks its episodes."""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from offmap.errors import InputError
from offmap.spaces import Array
from offmap_models.logs.flat.bookkeeping import Role, may_be_bookkeeping, role_by_values, roles_by_name, words
from offmap_models.logs.flat.markers import Markers
from offmap_models.logs.options import ReadOptions
from offmap_models.logs.tables.cells import Batch, Kind, kind_of, numbers
from offmap_models.logs.tables.columns import Chooser, Expected, Parts, has_actions
from offmap_models.logs.tables.files import batches
from offmap_models.logs.tables.joints import JointOrder
from offmap_models.logs.tables.names import Names
from offmap_models.logs.tables.scan import MarkerScan, NumberScan, Values

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_SUBJECT = re.compile(r"(.*/)?((joint|motor|sensor|signal|topic|variable|channel)(_name|_id|_index)?|name)")


@dataclass(frozen=True)
class Table:
    """`places` says where in a row of `values` each array is, and `record` gives their shapes, in the same order.

    `names` has the arrays' feature names. `subject` is a column such as "joint", if the rows take turns by one.
    """

    values: Values
    places: dict[str, Array]
    record: np.dtype[Any]
    names: dict[str, tuple[str, ...]]
    left_out: dict[str, str]
    markers: Markers
    subject: str | None
    ids: Callable[[int], tuple[str, ...]]
    row_name: Callable[[int], str]


def parse_table(connection: "DuckDBPyConnection", path: Path, options: ReadOptions, expected: Expected) -> Table:
    stream = batches(connection, path, partial(has_actions, options=options, expected=expected))
    if (opening := next(stream, None)) is None:
        raise InputError("it has no rows")
    known = expected.keys | {"action": expected.action_names}
    joints = JointOrder(opening, known)
    sample = joints.apply(opening)
    names = Names(sample.cells, joints.aliases)
    names.require_distinct()
    kinds = {name: kind_of(cells) for name, cells in sample.cells.items()}
    roles = _roles(sample, kinds)
    # A column that is empty so far may be filled further down, so the parts are chosen again at the end.
    hoped = {name: Kind.NUMBER if kind == Kind.EMPTY else kind for name, kind in kinds.items()}
    candidates = Chooser(names, hoped, roles, options, expected).parts()
    scan, marks = NumberScan(sample, candidates.columns, kinds), MarkerScan(candidates.roles, sample)
    for batch in chain([sample], map(joints.apply, stream)):
        marks.add(batch)
        scan.add(batch)
    chooser = Chooser(names, scan.kinds, roles, options, expected)
    parts = chooser.parts()
    chooser.require_known_order(parts)
    places = {array: scan.places(columns) for array, columns in parts.arrays.items()}
    lists = {
        array: columns[0] for array, columns in parts.arrays.items() if len(columns) == 1 and scan.shapes[columns[0]]
    }
    shapes = {array: scan.shapes[lists[array]] if array in lists else (len(places[array]),) for array in places}
    features = {
        array: tuple(columns) for array, columns in parts.arrays.items() if not any(map(scan.shapes.get, columns))
    }
    features |= {array: joints.features[column] for array, column in lists.items() if column in joints.features}
    # The flags may have put other columns in the model's places.
    features |= {
        array: same
        for array in features.keys() - lists
        if len(same := known.get(array) or ()) == math.prod(shapes[array])
    }
    return Table(
        values=scan.values,
        places=places,
        record=np.dtype([(array, "<f4", shape) for array, shape in shapes.items()]),
        names=features,
        left_out=parts.left_out | dict.fromkeys(joints.name_columns, "names the joints"),
        markers=marks.markers(connection),
        subject=_subject(sample, parts),
        ids=marks.ids,
        row_name=marks.row_name,
    )


def _roles(sample: Batch, kinds: Mapping[str, Kind]) -> dict[str, Role]:
    roles = roles_by_name(sample.cells)
    for name, kind in kinds.items():
        if name not in roles and kind == Kind.NUMBER and may_be_bookkeeping(name):
            # A flawed cell is reported if the column is used.
            with suppress(InputError):
                if role := role_by_values(name, numbers(sample, name)):
                    roles[name] = role
    return roles


def _subject(sample: Batch, parts: Parts) -> str | None:
    """A column of few values that come round again and again, as in a table with one row for each joint."""
    for name, cells in sample.cells.items():
        if parts.roles.get(name) != Role.EPISODE and _SUBJECT.fullmatch(words(name)):
            texts = list(map(str, cells))
            changes = sum(a != b for a, b in pairwise(texts))
            whole = all(re.fullmatch(r"\D.*|\d+", text) and not text.startswith(("-", "[")) for text in texts)
            if whole and name in parts.left_out and changes > len(texts) / 2 >= len(set(texts)):
                return name
    return None
