"""A CSV file's rows. DuckDB finds the separator and the decimal mark; offmap says which line is the header."""

import codecs
import logging
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offmap.errors import InputError
from offmap_models.logs.tables.cells import MISSING, Batch, is_blank, is_number
from offmap_models.logs.tables.queries import LONGEST_LINE, Row, batched, literal, require_few_columns, rows_of

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

logger = logging.getLogger(__name__)

_LINES_ABOVE_HEADER = 50
_UNIT_ROWS = 2
_WIDE = 100
_QUOTED = """quote='"', escape='"' """
# Strict mode refuses mixed line ends and lines of spaces.
_DIALECT = f"""comment='', strict_mode=false, max_line_size={LONGEST_LINE},
    buffer_size={2 * LONGEST_LINE}"""
# No cell equals `nullstr`, so only the padding of a short row is NULL.
_AS_TEXT = (
    "auto_detect=false, header=false, hive_partitioning=false, null_padding=true, nullstr='\u2400', parallel=false"
)
_MAY_BE_THOUSANDS = re.compile(r"\s*[+-]?[1-9]\d{0,2},\d{3}\s*")
_SUMMARY = re.compile(r"\s*((grand |sub)?totals?|sum|average|avg|mean|median|min|max|count|std|stdev):?\s*", re.I)
_SUMMARY_ROWS = 10


def csv_batches(
    connection: "DuckDBPyConnection", path: Path, is_header: Callable[[list[str]], bool]
) -> Iterator[Batch]:
    """The header is the first line that `is_header` accepts, or else the fullest."""
    # DuckDB keeps the text that it has read until it meets its limit, and needs several blocks of 2,048 rows.
    connection.execute(f"SET memory_limit = '{20 + 24 * 2048 * _longest_line(path) // 10**6}MB'")
    skip, delimiter, width = _header_line(connection, path, is_header)
    # Left to itself, DuckDB skips or merges ragged rows. With a column to spare, they can be named.
    columns = {f"c{index}": "VARCHAR" for index in range(width + 1)}
    source = f"{literal(path)}, delim='{delimiter}', {_QUOTED}, {_DIALECT}"
    rows = rows_of(connection, f"FROM read_csv({source}, skip={skip}, columns={columns}, {_AS_TEXT})", width)
    if (header := next(rows, None)) is None:
        return
    names = _names(header.cells[:-1])
    rows = _even(_without_summary((Row(number - header.number, cells) for number, cells in rows), path), names)
    opening = list(islice(rows, _UNIT_ROWS + 1))
    units = _unit_rows(opening, names)
    comma = None
    for batch in batched(chain(opening[len(units) :], rows), _with_unnamed(names)):
        if comma is None:
            comma = _decimal_comma(connection, f"{source}, skip={skip + len(units)}", batch)
        yield batch._replace(decimal_comma=comma, units=dict(zip(names, units[0].cells, strict=False)) if units else {})


def _longest_line(path: Path) -> int:
    with path.open("rb") as file:
        start = file.read(2 * LONGEST_LINE)
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(start)
    except UnicodeError as error:
        raise InputError("it is not UTF-8 text: save it as CSV UTF-8") from error
    if not text.strip():
        raise InputError("it is empty")
    if (longest := max(map(len, start.splitlines()))) >= LONGEST_LINE:
        raise InputError("it has a line of more than 1 MB")
    return longest


def _sniff(connection: "DuckDBPyConnection", source: str) -> tuple[str, list[dict[str, str]]]:
    query = f"SELECT Delimiter, Columns FROM sniff_csv({source}, header=true, ignore_errors=true)"
    delimiter, columns = connection.sql(query).fetchall()[0]
    return delimiter, columns


def _header_line(
    connection: "DuckDBPyConnection", path: Path, is_header: Callable[[list[str]], bool]
) -> tuple[int, str, int]:
    """The lines above it, its separator, and its number of cells."""
    import duckdb

    fullest, most = (0, ",", 1), 0
    for skip in range(_LINES_ABOVE_HEADER):
        try:
            source = f"{literal(path)}, {_DIALECT}, skip={skip}, all_varchar=true, sample_size=2048"
            delimiter, columns = _sniff(connection, f"{source}, {_QUOTED}")
            if len(columns) == 1:
                # A stray quote further down hides the separator.
                delimiter, columns = _sniff(connection, f"{source}, quote=''")
        except duckdb.InvalidInputException:
            continue
        require_few_columns(len(columns))
        # DuckDB makes up names for empty cells, and numbers the repeated ones.
        names = [name for name in _names([each["name"] for each in columns]) if not re.fullmatch(r"column\d+|", name)]
        texts = sum(not is_number(name.partition("_")[0]) for name in names)
        # Below a line of names, one that is mostly numbers is data, even if a cell looks like an action's name.
        if len(names) > 1 and is_header(names) and (texts >= most or 2 * texts > len(names)):
            return skip, delimiter, len(columns)
        if texts > most:
            fullest, most = (skip, delimiter, len(columns)), texts
        elif len(names) > max(_WIDE, 2 * texts):
            # This is data, and each further try would take long.
            break
    if not most:
        raise InputError("it has no header: add a line that names its columns")
    return fullest


def _names(cells: Any) -> list[str]:
    # NumPy writes its header as a comment.
    first, *others = (cell or "" for cell in cells)
    return [name.strip() for name in (first.lstrip("#"), *others)]


def _with_unnamed(names: list[str]) -> list[str]:
    """Columns without a name, such as pandas' index, are named by their place."""
    last = max((index for index, name in enumerate(names) if name), default=0)
    return [name or f"unnamed column {index + 1}" for index, name in enumerate(names[: last + 1])]


def _without_summary(rows: Iterator[Row], path: Path) -> Iterator[Row]:
    """A spreadsheet's totals below the data are no step. Such a word anywhere else is an ordinary label."""
    held: list[Row] = []
    for row in rows:
        if len(held) < _SUMMARY_ROWS and _SUMMARY.fullmatch(next(cell for cell in row.cells if not is_blank(cell))):
            held.append(row)
        elif held:
            yield from chain(held, [row], rows)
            return
        else:
            yield row
    if held:
        logger.warning("%s: left out the summary from data row %d on", path, held[0].number)


def _even(rows: Iterator[Row], names: list[str]) -> Iterator[Row]:
    last = len(_with_unnamed(names)) - 1
    for row in rows:
        if row.cells[last] is None or not is_blank(row.cells[-1]):
            raise InputError(
                f"data row {row.number} has {'fewer' if row.cells[last] is None else 'more'} cells than the header: "
                f"it begins with {row.cells[0]!r:.40}"
            )
        yield row


def _unit_rows(opening: list[Row], names: list[str]) -> list[Row]:
    """The rows under the header that have words where the next has numbers, and no number but the unit 1."""

    def has_numbers(row: Row) -> bool:
        return any(is_number(cell) and cell.strip() != "1" for cell in row.cells)

    count = next((index for index, row in enumerate(opening) if has_numbers(row)), 0)
    for row in opening[:count]:
        above = [
            (cell or "").strip()
            for cell, below in zip(row.cells, opening[count].cells, strict=True)
            if is_number(below)
        ]
        words = [cell for cell in above if cell.lower() not in MISSING and not is_number(cell)]
        if len(words) <= above.count("1") - 1 or not words:
            return []
        if any(not name and not is_blank(cell) for name, cell in list(zip(names, row.cells, strict=False))[1:]):
            raise InputError("its header takes two lines: give each column its whole name in one")
    return opening[:count]


def _decimal_comma(connection: "DuckDBPyConnection", source: str, sample: Batch) -> bool:
    """Whether more columns are numbers that way. 1,234 could be a thousand, so it proves nothing."""
    cells = (cell for cells in sample.cells.values() for cell in cells if cell and "," in cell)
    if all(_MAY_BE_THOUSANDS.fullmatch(cell) or not is_number(cell) for cell in cells):
        return False
    missing = sorted({spelling for word in MISSING for spelling in (word, word.upper(), word.title())})
    points, commas = (
        sum(column["type"] == "DOUBLE" for column in _sniff(connection, typed)[1])
        for typed in (f"{source}, decimal_separator='{mark}', nullstr={missing}" for mark in ".,")
    )
    return commas >= points
