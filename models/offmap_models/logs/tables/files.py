"""The cells of a CSV, Parquet or JSON Lines file, streamed by DuckDB."""

import csv
import glob
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from offmap.errors import InputError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_KINDS = {".csv": "CSV", ".tsv": "CSV", ".parquet": "Parquet", ".jsonl": "JSON Lines", ".ndjson": "JSON Lines"}
_LINES_ABOVE_HEADER = 50
_LONGEST_LINE = 1 << 20
_MEGABYTES = 256
_BATCH_ROWS = 1000
_BATCH_CELLS = 100_000
# Strict mode refuses mixed line ends and lines of spaces. No cell equals `nullstr`, so only padding is NULL.
_CSV = (
    "auto_detect=false, header=false, quote='\"', escape='\"', hive_partitioning=false, "
    "strict_mode=false, null_padding=true, nullstr='\N{SYMBOL FOR NULL}', parallel=false"
)
# Types come from every line: a column that begins with whole numbers would be rounded further down.
_JSON_LINES = (
    "format='newline_delimited', sample_size=-1, map_inference_threshold=-1, field_appearance_threshold=0, "
    f"maximum_object_size={_LONGEST_LINE}"
)


class Batch(NamedTuple):
    """Some rows of a table: their numbers, counted from 1 below the header, and each column's cells."""

    rows: list[int]
    cells: dict[str, tuple[Any, ...]]


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _KINDS and not path.is_dir()


def connect() -> "DuckDBPyConnection":
    import duckdb

    return duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False})


def batches(connection: "DuckDBPyConnection", path: Path, is_header: Callable[[list[str]], bool]) -> Iterator[Batch]:
    """Without blank rows and unnamed columns. A CSV's header is the first line that `is_header` accepts."""
    import duckdb

    kind = _KINDS[path.suffix.lower()]
    try:
        connection.execute(f"SET memory_limit = '{_csv_megabytes(path) if kind == 'CSV' else _MEGABYTES}MB'")
        names, query = _csv(path, is_header) if kind == "CSV" else _typed(connection, path, kind)
        done, size = 0, max(1, min(_BATCH_ROWS, _BATCH_CELLS // len(names)))
        # DuckDB streams to Arrow, but keeps the whole result if it is fetched as Python rows.
        for fetched in connection.sql(query).to_arrow_reader(size):
            rows = enumerate(zip(*(column.to_pylist() for column in fetched.columns), strict=True), done + 1)
            if filled := {number: row for number, row in rows if not all(map(is_blank, row))}:
                if kind == "CSV":
                    _require_even(filled, names)
                columns = zip(names, zip(*filled.values(), strict=True), strict=False)
                yield Batch(list(filled), {name: cells for name, cells in columns if name})
            done += len(fetched)
    except (duckdb.Error, csv.Error, OSError) as error:
        # The rest of DuckDB's message suggests options that only its own users have.
        cause = " ".join(str(error).partition("Possible")[0].partition("Try ")[0].split())
        raise InputError(f"it cannot be read as {kind}: {cause:.400}") from error


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _literal(path: Path) -> str:
    """DuckDB takes patterns and URLs where a file's name is expected."""
    return "'" + glob.escape(str(path.absolute())).replace("'", "''") + "'"


def _csv(path: Path, is_header: Callable[[list[str]], bool]) -> tuple[list[str], str]:
    """The columns' names, and the query that reads them."""
    # DuckDB's own guess of the dialect skips or merges rows without a word when one row is ragged.
    line, delimiter, names = _header(path, is_header)
    if twice := [name for index, name in enumerate(names) if name and name in names[:index]]:
        raise InputError(f'two columns are named "{twice[0]}"')
    columns = {f"c{index}": "VARCHAR" for index in range(len(names) + 1)}
    return names, (
        f"FROM read_csv({_literal(path)}, skip={line}, delim='{delimiter}', columns={columns}, {_CSV}, "
        f"max_line_size={_LONGEST_LINE}, buffer_size={2 * _LONGEST_LINE})"
    )


def _csv_megabytes(path: Path) -> int:
    """DuckDB keeps the text that it has read until it meets its limit, and needs several blocks of 2,048 rows."""
    with path.open("rb") as file:
        longest = max(map(len, file.read(_LONGEST_LINE).splitlines()), default=0)
    return 20 + 24 * 2048 * longest // 10**6


def _require_even(rows: dict[int, tuple[Any, ...]], names: list[str]) -> None:
    """A row is read with one cell to spare, and padded with None."""
    last = max(index for index, name in enumerate(names) if name)
    for number, row in rows.items():
        if row[last] is None or not is_blank(row[-1]):
            raise InputError(
                f"data row {number} has {'fewer' if row[last] is None else 'more'} cells than the header: "
                f"it begins with {row[0]!r:.40}"
            )


def _header(path: Path, is_header: Callable[[list[str]], bool]) -> tuple[int, str, list[str]]:
    """Its line number, delimiter and names."""
    with path.open(encoding="utf-8-sig") as file:
        try:
            lines = list(islice(iter(lambda: file.readline(_LONGEST_LINE), ""), _LINES_ABOVE_HEADER))
        except UnicodeError as error:
            raise InputError("it is not UTF-8 text: save it as CSV UTF-8") from error
    for number, line in enumerate(lines, 1):
        delimiter = max(",;\t|", key=lambda mark: len(next(csv.reader([line], delimiter=mark))))
        # NumPy writes its header as a comment.
        names = [name.strip() for name in next(csv.reader([line.lstrip("#")], delimiter=delimiter), [])]
        if len(names) > 1 and is_header(names):
            return number, delimiter, names
    first = next((line.strip() for line in lines if line.strip()), "")
    raise InputError(f"no header line has an action column (it begins {first[:120]!r}): use --action-columns")


def _typed(connection: "DuckDBPyConnection", path: Path, kind: str) -> tuple[list[str], str]:
    source = f"read_parquet({_literal(path)}" if kind == "Parquet" else f"read_json({_literal(path)}, {_JSON_LINES}"
    query = f"FROM {source}, hive_partitioning = false)"
    relation = connection.sql(query)
    leaves = dict(_leaves(list(zip(relation.columns, relation.types, strict=True))))
    return list(leaves), f"SELECT {', '.join(leaves.values())} {query}"


def _leaves(fields: list[tuple[str, Any]], above: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """Each column's name and SQL expression. Nested objects are spread out, with their keys joined by dots."""
    for name, kind in fields:
        place = (*above, name)
        column = ".".join('"' + part.replace('"', '""') + '"' for part in place)
        if kind.id == "struct":
            yield from _leaves(kind.children, place)
        elif str(kind) == "JSON":
            yield ".".join(place), f"{column} ->> '$'"
        else:
            # Python would need a time-zone library for some of these.
            yield ".".join(place), f"CAST({column} AS VARCHAR)" if kind.id.startswith("time") else column
