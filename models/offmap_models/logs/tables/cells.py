"""From a table's cells to numbers. A cell that could mean two things is refused."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum, auto
from numbers import Number
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from offmap.errors import InputError
from offmap.spaces import Array, shape_text

MISSING = ("", "na", "n/a", "#n/a", "null", "none", "nan")
_WORDS = {"true": 1.0, "false": 0.0} | dict.fromkeys(MISSING, math.nan)
# One number, perhaps with grouped digits, a sign in front or a unit behind. A date has more than one.
_NUMERAL = re.compile(
    r"[\W_]*\d+([\s.,'\u2019]\d{2,3}(?=\W))*([\s.,'\u2019]\d*)?(e[+-]?\d+)?\D{0,6}|\s*(true|false|[+-]?inf)\s*", re.I
)
_DOTTED_DATE = re.compile(r"\s*\d\d?\.\d\d?\.\d\d(\d\d)?\s*")
# Digits in groups, where the form itself shows which mark is the decimal one. 1,200 and 1.200 do not.
_GROUPED = re.compile(
    r"(?P<whole>[+-]?[1-9]\d{0,2}(?P<mark>[.,'\u2019\xa0\u202f])\d{3}(?:(?P=mark)\d{3})*)"
    r"(?:(?!(?P=mark))[.,](?P<fraction>\d+))?"
)
_PRINTED_NUMBER = re.compile(r"(?:tensor|array|np\.\w+)\(([^,\[\]()]+)(?:,\s*\w+=[^()]*)?\)")
_PRINTED_ARRAY = re.compile(r"(?:array\('\w',\s*|array\(|tensor\()?(\[.*\]|\(.*,.*\))(?:,\s*\w+=[^()]*)?\)?", re.S)


class Batch(NamedTuple):
    """Some rows of a table: their numbers, counted from 1 below the header, and each column's cells."""

    rows: list[int]
    cells: dict[str, tuple[Any, ...]]
    decimal_comma: bool = False
    units: Mapping[str, str] = MappingProxyType({})


class Kind(Enum):
    NUMBER = auto()
    LIST = auto()
    TEXT = auto()
    EMPTY = auto()


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def is_missing(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.strip().lower() in (*MISSING, "[]")
    return cell is None or cell == [] or (isinstance(cell, float) and math.isnan(cell))


def is_number(cell: str | None) -> bool:
    """Whether some text is a number, with either decimal mark."""
    with suppress(ValueError):
        return math.isfinite(float((cell or "").replace(",", ".")))
    return False


def kind_of(cells: tuple[Any, ...]) -> Kind:
    """Generous, so that a column of numbers with a flaw or a unit is refused and not passed over as text."""
    kinds = (_kind(cell) for cell in cells if not is_missing(cell))
    if (first := next(kinds, Kind.EMPTY)) != Kind.TEXT:
        return first
    return next((kind for kind in kinds if kind != Kind.TEXT), Kind.TEXT)


def _kind(cell: Any) -> Kind:
    if isinstance(cell, str) and (printed := _PRINTED_ARRAY.fullmatch(cell.strip())):
        cell = _parts(printed[1])
    if isinstance(cell, list | tuple):
        return Kind.TEXT if kind_of(tuple(cell)) == Kind.TEXT else Kind.LIST
    if isinstance(cell, str):
        if cell.lstrip().startswith("[") and _NUMERAL.match(cell):
            return Kind.LIST
        numeral = _PRINTED_NUMBER.fullmatch(cell) or (_NUMERAL.fullmatch(cell) and not _DOTTED_DATE.fullmatch(cell))
        return Kind.NUMBER if numeral else Kind.TEXT
    return Kind.NUMBER if isinstance(cell, Number) else Kind.TEXT


def _parts(text: str) -> list[str]:
    """The items of a list as Python or NumPy prints it."""
    return re.findall(r"[^\s,\[\]()]+", re.sub(r"np\.\w+\(", "(", text))


def numbers(batch: Batch, name: str, shape: tuple[int, ...] | None = ()) -> Array:
    """One float64 row of `shape` for each cell, or of the first full cell's shape. An empty cell is NaN."""
    cells = batch.cells[name]
    if not batch.decimal_comma:
        with suppress(ValueError, TypeError):
            values = np.array([None if cell == "" else cell for cell in cells] if "" in cells else cells, np.float64)
            if shape in (None, values.shape[1:]):
                return values
    parsed = [_parse(cell, name, row, batch.decimal_comma) for row, cell in zip(batch.rows, cells, strict=True)]
    if shape is None:
        shape = next((value.shape for value in parsed if value.ndim and value.size), ())
    for row, cell, value in zip(batch.rows, cells, parsed, strict=True):
        if value.shape != shape and not is_missing(cell):
            raise InputError(f'in data row {row}, "{name}" is {shape_text(value.shape)}, not {shape_text(shape)}')
    return np.array([value if value.shape == shape else np.full(shape, np.nan) for value in parsed])


def _parse(cell: Any, name: str, row: int, comma: bool) -> Array:
    try:
        return np.array(_from_text(cell.strip(), comma) if isinstance(cell, str) else cell, np.float64)
    except (ValueError, TypeError) as error:
        text, hint = str(cell)[:40], ""
        if isinstance(cell, str) and "..." in cell:
            hint = ": the array was shortened when it was printed"
        elif comma and "." in text:
            hint = ": this table writes decimal commas, so leave out points and thousands separators"
        elif "," in text and "[" not in text:
            hint = ": write decimal points, and no thousands separators"
        raise InputError(f'in data row {row}, "{name}" holds {text!r}, which is no number{hint}') from error


def _from_text(text: str, comma: bool) -> float | list[float]:
    if wrapped := _PRINTED_NUMBER.fullmatch(text):
        text = wrapped[1]
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    # An accountant's (1,5) is no list.
    if (printed := _PRINTED_ARRAY.fullmatch(text)) and not (comma and text.startswith("(")):
        return [float(_WORDS.get(part.lower(), part)) for part in _parts(printed[1])]
    text = text.replace("\N{MINUS SIGN}", "-")
    if (grouped := _GROUPED.fullmatch(text)) and (grouped["fraction"] or grouped["mark"] not in ".,"):
        return float(f"{grouped['whole'].replace(grouped['mark'], '')}.{grouped['fraction'] or 0}")
    if comma and "." in text:
        raise ValueError(text)
    return float(text.replace(",", ".") if comma else text)
