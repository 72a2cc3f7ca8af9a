"""A table file's columns, each parsed once and kept on disk."""

import math
import mmap
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offmap.errors import InputError
from offmap.spaces import Array
from offmap_models.logs.episode import piece_rows, require_small_rows
from offmap_models.logs.names import plain
from offmap_models.logs.robots.parquet import holds_pictures
from offmap_models.logs.tables import cells
from offmap_models.logs.tables.csv_files import Layout, csv_query, layout_of
from offmap_models.logs.tables.files import json_query, require_few_columns, spooled
from offmap_models.logs.temp_arrays import TempArrays


class Kind(Enum):
    NUMBER = "numbers"
    LIST = "lists"
    PICTURE = "pictures"
    TEXT = "text"
    EMPTY = "empty"


class Values(NamedTuple):
    """`take` gives some rows' numbers as [rows, values]. `flaw` refuses the column, if it is used."""

    kind: Kind
    shape: tuple[int, ...] = ()
    take: Callable[[Array], Array] = lambda rows: np.full((len(rows), 1), np.nan)
    flaw: str | None = None
    boolean: bool = False


class Table:
    """`twice` holds the names that several columns have. The first of those stands for them all."""

    def __init__(self, connection: Any, path: Path, kind: str, hints: Sequence[str]) -> None:
        self.connection, self._disk = connection, TempArrays()
        if not path.stat().st_size:
            raise InputError("it is empty")
        if kind == "CSV":
            table, self._memory = spooled(connection, csv_query(connection, path, hints))
            layout = layout_of(table, path)
            columns = list(zip(layout.names, table.columns, strict=False))
        else:
            table, self._memory = spooled(connection, path if kind == "Parquet" else json_query(connection, path))
            columns = list(_leaves(zip(table.column_names, table.columns, strict=True)))
            layout = Layout([], np.flatnonzero(np.any([np.asarray(c.is_valid()) for _, c in columns], 0)), {}, False)
        require_few_columns(len(columns))
        self._rows, self.units, self._comma = layout[1:]
        self._first, self.rows = int(kind != "CSV"), len(layout.rows)
        if not self.rows:
            raise InputError("it has no rows")
        self._cells: dict[str, Any] = {}
        self.twice: dict[str, str] = {}
        spelled: dict[str, str] = {}
        for name, column in columns:
            if (first := spelled.setdefault(plain(name), name)) not in self._cells:
                self._cells[name] = column
            elif not column.equals(self._cells[first]):
                self.twice[first] = name
        self.columns = {name: self._parsed(name) for name in self._cells}

    def row_name(self, row: int) -> str:
        return f"data row {self._rows[row] + self._first}"

    def cells(self, name: str) -> Any:
        """A column as the file has it. What was read before no longer counts as the process's memory."""
        if hasattr(mmap, "MADV_DONTNEED") and len(self._memory) > 32 << 20:
            self._memory.madvise(mmap.MADV_DONTNEED)
        rows, column = self._rows, self._cells[name]
        return column.slice(rows[0], len(rows)) if rows[-1] - rows[0] < len(rows) else column.take(rows)

    def texts(self, name: str) -> Any:
        return cells.as_text(self.connection, self.cells(name))

    def labels(self, name: str) -> tuple[Array, Any]:
        """For each row, its place in an Arrow array of the column's texts, or -1. Odd spacing makes no new one."""
        found = pc.replace_substring_regex(self.texts(name), r"[\s\x{a0}]+", " ").combine_chunks().dictionary_encode()
        return np.asarray(found.indices.fill_null(-1)), found.dictionary

    def firsts(self, name: str, rows: int | None = None) -> Array:
        """The first number of each row."""
        values, rows = self.columns[name], min(rows or self.rows, self.rows)
        size = 16 * piece_rows(8 * math.prod(values.shape))
        pieces = (np.arange(low, min(low + size, rows)) for low in range(0, rows, size))
        return np.concatenate([values.take(piece)[:, 0].copy() for piece in pieces])

    def _parsed(self, name: str) -> Values:
        column = self.cells(name)
        if holds_pictures(column.type):
            return Values(Kind.PICTURE)
        if re.search("struct|map|binary|time|date|duration|interval|union", str(column.type)):
            return Values(Kind.TEXT)
        is_list, boolean = "list" in str(column.type), pa.types.is_boolean(column.type)
        if written := "string" in str(column.type):
            parts = (cells.as_text(self.connection, column[low : low + 9999]) for low in range(0, self.rows, 9999))
            sample = next(filter(len, (part.drop_null()[:1000] for part in parts)), pa.chunked_array([], pa.string()))
            if is_list := is_list or any(map(cells.PRINTED_LIST.fullmatch, sample.unique().to_pylist())):
                column, sample = cells.split_lists(self.texts(name)), pc.list_flatten(cells.split_lists(sample[:50]))
            words = sample.unique().to_pylist()
            if words and not any(cells.NUMERAL.fullmatch(text[:100]) for text in words):
                return Values(Kind.TEXT)
            boolean = {text.lower() for text in words} <= {"true", "false"}
        lengths = np.asarray(pc.list_value_length(column).fill_null(0)) if is_list else np.ones(self.rows, np.int8)
        if not lengths.any():
            return Values(Kind.EMPTY)
        shape = np.shape(np.array(column[lengths.argmax()].as_py(), object)) if is_list else ()
        return self._numbers(name, column, lengths, shape, written and self._comma)._replace(boolean=boolean)

    def _numbers(self, name: str, column: Any, lengths: Array, shape: tuple[int, ...], comma: bool) -> Values:
        """Shorter lists are padded with NaN, which suits joints that have names and is a flaw otherwise."""
        require_small_rows(f'"{name}"', 4 * math.prod(shape))
        usual, size, empty = lengths[(lengths > 0).argmax()], 4 * piece_rows(8 * math.prod(shape)), []
        odd = np.flatnonzero((lengths > 0) & (lengths != usual))[:1]
        flaws = [f'in {self.row_name(row)}, "{name}" is {lengths[row]}, not {usual}' for row in odd]

        def piece(low: int) -> Array:
            flat = pc.list_flatten(column[low : low + size], recursive=True) if shape else column[low : low + size]
            values, unread = cells.numbers(self.connection, flat, comma and not shape)
            filled = np.arange(math.prod(shape)) < lengths[low : low + size, None] * math.prod(shape[1:])
            padded = np.full(filled.shape, np.nan, np.float32 if shape else float)
            if len(values) != filled.sum():
                flaws.append(f'the lists within "{name}" differ in length')
            elif len(unread):
                flaws.append(self._no_number(name, low + filled.nonzero()[0][unread[0]], flat[unread[0]].as_py()))
            padded[filled] = np.resize(values, filled.sum())
            empty.append(np.isnan(values).all())
            return padded

        take = self.kept(map(piece, range(0, self.rows, size)))
        kind = Kind.EMPTY if all(empty) and not flaws else Kind.LIST if shape else Kind.NUMBER
        return Values(kind, shape, take, next((flaw for flaw in flaws if "no number" in flaw), next(iter(flaws), None)))

    def kept(self, pieces: Iterable[Array]) -> Callable[[Array], Array]:
        """Writes consecutive rows to disk, and returns what takes some of them."""
        tickets = list(map(self._disk.put, pieces))
        rows = sum(ticket.shape[0] for ticket in tickets)
        return partial(self._disk.take, tickets[0]._replace(shape=(rows, tickets[0].shape[1])))

    def _no_number(self, name: str, row: int, text: str) -> str:
        hint = ": write decimal points, and no thousands separators" if "," in text else ""
        if "..." in text:
            hint = ": the array was shortened when it was printed"
        elif self._comma and "." in text:
            hint = ": this table writes decimal commas, so leave out points and thousands separators"
        return f'in {self.row_name(row)}, "{name}" holds {text[:40]!r}, which is no number{hint}'


def _leaves(columns: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Nested objects are spread out, with their keys joined by dots."""
    for name, column in columns:
        if pa.types.is_struct(column.type) and not holds_pictures(column.type):
            yield from _leaves(zip((f"{name}.{field.name}" for field in column.type), column.flatten(), strict=True))
        elif inner := getattr(column.type, "storage_type", None):
            yield name, pa.chunked_array([chunk.storage for chunk in column.chunks], inner)
        else:
            yield name, column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column
