"""The cells of a CSV, Parquet or JSON Lines file, streamed by DuckDB."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offmap.errors import InputError
from offmap_models.logs.tables.cells import Batch
from offmap_models.logs.tables.csv_files import csv_batches
from offmap_models.logs.tables.queries import LONGEST_LINE, batched, literal, require_few_columns, rows_of

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_KINDS = {".csv": "CSV", ".tsv": "CSV", ".parquet": "Parquet", ".jsonl": "JSON Lines", ".ndjson": "JSON Lines"}
_MEGABYTES = 256
# Types come from every line: a column that begins with whole numbers would be rounded further down.
_JSON_LINES = (
    "format='auto', sample_size=-1, map_inference_threshold=-1, field_appearance_threshold=0, "
    f"maximum_object_size={LONGEST_LINE}"
)


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _KINDS and not path.is_dir()


def batches(connection: "DuckDBPyConnection", path: Path, is_header: Callable[[list[str]], bool]) -> Iterator[Batch]:
    """Without blank rows. A CSV's header is the first line that `is_header` accepts."""
    import duckdb

    kind = _KINDS[path.suffix.lower()]
    try:
        if not path.stat().st_size:
            raise InputError("it is empty")
        yield from csv_batches(connection, path, is_header) if kind == "CSV" else _typed(connection, path, kind)
    except (duckdb.Error, OSError, RecursionError) as error:
        # The rest of DuckDB's message suggests options that only its own users have.
        cause = " ".join(str(error).partition("Possible")[0].partition("Try ")[0].split())
        cause = cause.replace(f' in file "{path.absolute()}"', "").removeprefix("Invalid Input Error: ")
        if "Malformed JSON" in cause:
            cause = _malformed_line(path) or cause
        raise InputError(f"it cannot be read as {kind}: {cause:.400}") from error


def _malformed_line(path: Path) -> str | None:
    """DuckDB names the line after it."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
            try:
                json.loads(line.strip() or "{}")
            except (ValueError, RecursionError):
                return f"line {number} is not one whole JSON object: it begins with {line.strip()!r:.40}"
    return None


def _typed(connection: "DuckDBPyConnection", path: Path, kind: str) -> Iterator[Batch]:
    connection.execute(f"SET memory_limit = '{_MEGABYTES}MB'")
    source = f"read_parquet({literal(path)}" if kind == "Parquet" else f"read_json({literal(path)}, {_JSON_LINES}"
    query = f"FROM {source}, hive_partitioning = false)"
    relation = connection.sql(query)
    names, columns = zip(*_leaves(list(zip(relation.columns, relation.types, strict=True))), strict=True)
    require_few_columns(len(names))
    return batched(rows_of(connection, f"SELECT {', '.join(columns)} {query}", len(names)), list(names))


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
