"""A table file, parsed once: its observations and actions, and what marks its episodes."""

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
from offmap.protocol.episode_file import is_observation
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

_LABEL = re.compile(r"[^\d\[-].*|\d+")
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
    column_at: Callable[[int], str]

    @property
    def observations(self) -> Array:
        return np.concatenate([places for name, places in self.places.items() if is_observation(name)])

    @property
    def actions(self) -> Array:
        return self.places["action"]

    def take(self, rows: Array) -> tuple[Array, Array]:
        return self.values.take(rows, self.observations), self.values.take(rows, self.actions)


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
    roles, subject = _roles(sample, kinds), _subject(sample, options)
    if subject and not has_actions(names.all, options, expected):
        raise taking_turns(subject)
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
    shapes = {array: scan.shapes[columns[0]] for array, columns in parts.arrays.items() if len(columns) == 1}
    return Table(
        values=scan.values,
        places=places,
        record=np.dtype([(array, "<f4", shapes.get(array) or (len(places[array]),)) for array in places]),
        names=_feature_names(parts, scan, joints, known),
        left_out=parts.left_out | dict.fromkeys(joints.name_columns, "names the joints"),
        markers=marks.markers(connection),
        subject=subject if subject in parts.left_out else None,
        ids=marks.ids,
        row_name=marks.row_name,
        column_at=scan.column_at,
    )


def _feature_names(
    parts: Parts, scan: NumberScan, joints: JointOrder, known: Mapping[str, tuple[str, ...] | None]
) -> dict[str, tuple[str, ...]]:
    names = {}
    for array, columns in parts.arrays.items():
        if not any(map(scan.shapes.get, columns)):
            # A flag may have put other columns in the places of the model's.
            models = known.get(array) or ()
            names[array] = models if len(models) == len(columns) else tuple(columns)
        elif len(columns) == 1 and columns[0] in joints.features:
            names[array] = joints.features[columns[0]]
    return names


def _roles(sample: Batch, kinds: Mapping[str, Kind]) -> dict[str, Role]:
    roles = roles_by_name(sample.cells)
    for name, kind in kinds.items():
        if name not in roles and kind == Kind.NUMBER and may_be_bookkeeping(name):
            # A flawed cell is reported if the column is used.
            with suppress(InputError):
                if role := role_by_values(name, numbers(sample, name)):
                    roles[name] = role
    return roles


def _subject(sample: Batch, options: ReadOptions) -> str | None:
    """A column of a few names that come round again and again, as in a table with one row for each joint."""
    ids = {*chain(*Names(sample.cells).flagged(options.episode_columns).values())}
    for name, cells in sample.cells.items():
        if name not in ids and _SUBJECT.fullmatch(words(name)):
            texts = list(map(str, cells))
            changes = sum(a != b for a, b in pairwise(texts))
            if all(map(_LABEL.fullmatch, texts)) and changes > len(texts) / 2 >= len(set(texts)):
                return name
    return None


def taking_turns(subject: str) -> InputError:
    remedy = f'give each "{subject}" columns of its own'
    return InputError(f'its rows take turns by "{subject}", so a row is no whole step: {remedy}')
