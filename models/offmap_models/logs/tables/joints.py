"""Values that go with a row's joint names, as in ROS's JointState, whose order may differ from file to file."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from offmap.errors import InputError
from offmap_models.logs.flat.bookkeeping import words
from offmap_models.logs.tables.cells import Batch, Kind, is_missing, kind_of, numbers

_NUMBERED = re.compile(r"(.*?)[_.\[/ ]?(\d+)\]?(\D*)")
_NAMES = re.compile(r"(.*?)(joints?[_ ]?)?names?|(.*?)joints?", re.IGNORECASE)
_COMMAND = re.compile(r"(^|_)(actions?|act|cmd|commands?|ctrl|u)(_|/|$)")


@dataclass
class _Group:
    """Columns of names, the families of columns that follow them, and the joints in the order to give them."""

    names: list[str]
    families: dict[str, list[str]]
    joints: list[str]
    latest: list[str]
    is_list: bool


class JointOrder:
    """Renames `position0` to `position.elbow`, row by row. A list keeps its name, and its values are put in order.

    `aliases` has each new column's old name, and `features` the names of each list's values.
    """

    def __init__(self, sample: Batch, expected: Mapping[str, tuple[str, ...] | None]) -> None:
        known = {feature for features in expected.values() for feature in features or ()}
        self._groups = _groups(sample, known)
        self.name_columns = [name for group in self._groups for name in group.names]
        self.aliases: dict[str, str] = {}
        self.features: dict[str, tuple[str, ...]] = {}
        for group in self._groups:
            for stem, columns in group.families.items():
                renamed = tuple(f"{stem}.{joint}" for joint in group.joints)
                if group.is_list:
                    self.features[stem] = renamed
                else:
                    self.aliases.update(zip(renamed, columns, strict=False))

    def apply(self, batch: Batch) -> Batch:
        replaced: dict[str, dict[str, tuple[Any, ...]]] = {}
        for group in self._groups:
            places = _places(group, batch)
            for stem, columns in group.families.items():
                rows = _values(batch, columns, group.is_list)
                ordered = [
                    [row[place] if 0 <= place < len(row) else None for place in where]
                    for row, where in zip(rows, places, strict=True)
                ]
                names = [f"{stem}.{joint}" for joint in group.joints]
                new = (
                    {stem: tuple(ordered)}
                    if group.is_list
                    else dict(zip(names, zip(*ordered, strict=True), strict=True))
                )
                replaced |= {column: {} for column in columns} | {columns[0]: new}
        cells = {
            new: values for name, old in batch.cells.items() for new, values in replaced.get(name, {name: old}).items()
        }
        return batch._replace(cells=cells)


def _groups(sample: Batch, known: Collection[str]) -> list[_Group]:
    numbered: dict[str, dict[int, str]] = defaultdict(dict)
    for name in sample.cells:
        if match := _NUMBERED.fullmatch(name):
            numbered[match[1] + match[3]][int(match[2])] = name
    if not any(map(_NAMES.fullmatch, [*numbered, *sample.cells])):
        return []
    lists = {name: {-1: name} for name, cells in sample.cells.items() if any(map(_is_list, cells[:50]))}
    families, groups = numbered | lists, []
    texts = [stem for stem in families if _NAMES.fullmatch(stem) and _kind(sample, families[stem]) == Kind.TEXT]
    # The longest prefix claims its columns first.
    for stem in sorted(texts, key=len, reverse=True):
        names = families.pop(stem)
        prefix = _NAMES.sub(lambda match: match[1] or match[3] or "", stem, count=1)
        rows = [row for row in _joint_names(sample, _in_order(names), stem in lists) if row]
        followers = {
            other: _in_order(columns)
            for other, columns in families.items()
            if columns.keys() == names.keys() and _follows(other, prefix) and _kind(sample, columns) != Kind.TEXT
            # A model that knows these columns by their numbers was trained without the names.
            if not any(column in known for column in columns.values())
            if stem not in lists or _fits(sample, other, stem)
        }
        if followers and rows:
            joints = list(dict.fromkeys(joint for row in rows for joint in row if joint))
            groups.append(_Group(_in_order(names), followers, joints, rows[0], stem in lists))
            families = {other: columns for other, columns in families.items() if other not in followers}
    return groups


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or (isinstance(cell, str) and cell.startswith(("[", "array(")))


def _kind(sample: Batch, columns: dict[int, str]) -> Kind:
    return kind_of(sample.cells[columns[min(columns)]])


def _in_order(columns: dict[int, str]) -> list[str]:
    return [columns[number] for number in sorted(columns)]


def _follows(stem: str, prefix: str) -> bool:
    """Whether a family belongs to the same message as the names. A command beside them has an order of its own."""
    rest = words(stem.removeprefix(prefix))
    return stem.startswith(prefix) and not _COMMAND.search(rest) and (bool(prefix) or "/" not in rest)


def _fits(sample: Batch, column: str, names: str) -> bool:
    rows = zip(_values(sample, [column], True), _joint_names(sample, [names], True), strict=True)
    return all(len(values) in (0, len(joints)) for values, joints in rows if joints)


def _joint_names(batch: Batch, columns: list[str], is_list: bool) -> list[list[str]]:
    """Each row's names, or none."""
    if is_list:
        cells = batch.cells[columns[0]]
        return [re.findall(r"[^\s,'\"\[\]]+", cell) if isinstance(cell, str) else list(cell or ()) for cell in cells]
    rows = (
        [str(cell or "").strip() for cell in row] for row in zip(*map(batch.cells.__getitem__, columns), strict=True)
    )
    return [row if any(row) else [] for row in rows]


def _values(batch: Batch, columns: list[str], is_list: bool) -> list[Any]:
    if not is_list:
        return list(zip(*map(batch.cells.__getitem__, columns), strict=True))
    (name,) = columns
    return [
        [] if is_missing(cell) else numbers(Batch([row], {name: (cell,)}), name, None).ravel().tolist()
        for row, cell in zip(batch.rows, batch.cells[name], strict=True)
    ]


def _places(group: _Group, batch: Batch) -> list[list[int]]:
    """For each row, where it has each joint, or -1. A row without names keeps those of the row before."""
    places = []
    for row, names in zip(batch.rows, _joint_names(batch, group.names, group.is_list), strict=True):
        group.latest = names or group.latest
        index = {name: place for place, name in enumerate(group.latest) if name}
        if len(index) < sum(map(bool, group.latest)):
            raise InputError(f'in data row {row}, "{group.names[0]}" and its like name one joint twice')
        if new := index.keys() - group.joints:
            raise InputError(f'in data row {row}, the joint "{min(new)}" is named for the first time')
        places.append([index.get(joint, -1) for joint in group.joints])
    return places
