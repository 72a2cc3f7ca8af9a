"""From a table's cells to numbers. A cell that could mean two things is refused."""

import math
import re
from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np

from offmap.errors import InputError
from offmap.spaces import Array, shape_text
from offmap_models.logs.tables.files import Batch, is_blank

_WORDS = {"true": 1.0, "false": 0.0} | dict.fromkeys(["", "na", "n/a", "#n/a", "null", "none"], math.nan)
# 1,234 could be a thousand, so it proves nothing.
_DECIMAL_COMMA = re.compile(r"\s*[+-]?(?![1-9]\d{0,2},\d{3}\s*$)\d+,\d+(e[+-]?\d+)?\s*", re.IGNORECASE)
_NUMERAL = re.compile(r"[\W_]*\d[\d\W]*(e[+-]?\d+)?[^\d]{0,6}|\s*(true|false)\s*|\s*\[.*\d.*", re.I | re.S)
_DATE = re.compile(r"\s*(\d{4}-\d\d-\d\d|\d+/\d+/\d+|\d\d?\.\d\d?\.\d{4}|\d+:\d\d)")


def looks_numeric(cells: tuple[Any, ...]) -> bool:
    """Generous, so that a column of numbers with a flaw or a unit is refused and not passed over as text."""
    return any(_is_numeral(cell) for cell in cells)


def _is_numeral(cell: Any) -> bool:
    if isinstance(cell, list | tuple):
        return looks_numeric(tuple(cell))
    if isinstance(cell, str):
        return bool(_NUMERAL.fullmatch(cell)) and not _DATE.match(cell)
    return isinstance(cell, Number)


def is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or (isinstance(cell, str) and cell.lstrip().startswith("["))


class Numbers:
    """One table's way of writing numbers, learned from its first rows."""

    def __init__(self, sample: Batch) -> None:
        texts = (cell for cells in sample.cells.values() for cell in cells if isinstance(cell, str) and "," in cell)
        self._comma = any(map(_DECIMAL_COMMA.fullmatch, texts))
        self._shapes: dict[str, tuple[int, ...]] = {}

    def column(self, batch: Batch, name: str) -> Array:
        """One float64 row for each cell. An empty cell is NaN."""
        cells = batch.cells[name]
        if not self._comma:
            with suppress(ValueError, TypeError):
                values = np.array(cells, np.float64)
                if values.shape[1:] == self._shapes.setdefault(name, values.shape[1:]):
                    return values
        parsed = [self._cell(cell, name, row) for row, cell in zip(batch.rows, cells, strict=True)]
        shape = self._shapes.setdefault(name, next((value.shape for value in parsed if value.ndim), ()))
        for row, cell, value in zip(batch.rows, cells, parsed, strict=True):
            if value.shape != shape and not is_blank(cell):
                raise InputError(f'in data row {row}, "{name}" is {shape_text(value.shape)}, not {shape_text(shape)}')
        return np.array([value if value.shape == shape else np.full(shape, np.nan) for value in parsed])

    def is_number(self, cell: Any) -> bool:
        with suppress(InputError):
            value = self._cell(cell, "", 0)
            return not value.ndim and math.isfinite(value)
        return False

    def _cell(self, cell: Any, name: str, row: int) -> Array:
        try:
            return np.array(self._text(cell.strip()) if isinstance(cell, str) else cell, np.float64)
        except (ValueError, TypeError) as error:
            text, hint = str(cell)[:40], ""
            if self._comma and "." in text:
                hint = ": this table writes decimal commas, so leave out points and thousands separators"
            elif "," in text:
                hint = ": write decimal points, and no thousands separators"
            raise InputError(f'in data row {row}, "{name}" holds {text!r}, which is no number{hint}') from error

    def _text(self, text: str) -> float | list[float]:
        if text.startswith("[") and text.endswith("]"):
            # A list as Python or NumPy prints it.
            return [float(part) for part in re.findall(r"[^\s,\[\]]+", text)]
        if text.lower() in _WORDS:
            return _WORDS[text.lower()]
        if self._comma and "." in text:
            raise ValueError(text)
        return float((text.replace(",", ".") if self._comma else text).replace("\N{MINUS SIGN}", "-"))
