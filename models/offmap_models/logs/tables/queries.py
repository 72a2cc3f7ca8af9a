"""Running DuckDB's readers, and cutting what they stream into batches."""

import glob
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from offmap.errors import InputError
from offmap_models.logs.tables.cells import Batch, is_blank

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

LONGEST_LINE = 1 << 20
_MOST_COLUMNS = 30_000
_BATCH_ROWS = 1000
_BATCH_CELLS = 100_000


class Row(NamedTuple):
    number: int
    cells: tuple[Any, ...]


def connect() -> "DuckDBPyConnection":
    import duckdb

    return _quiet(duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False}))


def _quiet(connection: "DuckDBPyConnection") -> "DuckDBPyConnection":
    """A slow query would draw a progress bar on standard output."""
    connection.execute("SET enable_progress_bar = false")
    return connection


def literal(path: Path) -> str:
    """DuckDB takes patterns and URLs where a file's name is expected."""
    return "'" + glob.escape(str(path.absolute())).replace("'", "''") + "'"


def require_few_columns(count: int) -> None:
    if count > _MOST_COLUMNS:
        raise InputError(f"it has {count:,} columns, and offmap reads at most {_MOST_COLUMNS:,}")


def rows_of(connection: "DuckDBPyConnection", query: str, width: int) -> Iterator[Row]:
    """Without the blank ones. The query has a cursor of its own, so that others may run meanwhile."""
    done = 0
    # DuckDB streams to Arrow, but keeps the whole result if it is fetched as Python rows.
    with _quiet(connection.cursor()) as cursor:
        for fetched in cursor.sql(query).to_arrow_reader(_batch_rows(width)):
            rows = enumerate(zip(*(column.to_pylist() for column in fetched.columns), strict=True), done + 1)
            yield from (Row(number, cells) for number, cells in rows if not all(map(is_blank, cells)))
            done += len(fetched)


def batched(rows: Iterator[Row], names: list[str]) -> Iterator[Batch]:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f'two columns are named "{twice[0]}"')
    while some := list(islice(rows, _batch_rows(len(names)))):
        numbers, cells = zip(*some, strict=True)
        yield Batch(list(numbers), dict(zip(names, zip(*cells, strict=True), strict=False)))


def _batch_rows(width: int) -> int:
    return min(_BATCH_ROWS, max(25, _BATCH_CELLS // width))
