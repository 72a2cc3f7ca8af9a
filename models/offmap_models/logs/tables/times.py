"""Clocks that a table writes as text, read by DuckDB."""

from typing import TYPE_CHECKING

import numpy as np

from offmap.spaces import Array

if TYPE_CHECKING:
    import pyarrow as pa
    from duckdb import DuckDBPyConnection

_TIMES = ("%H:%M:%S.%n", "%H:%M:%S", "%H:%M", "%I:%M:%S.%n %p", "%I:%M:%S %p", "%I:%M %p")
_DAYS = (("%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y", "%d %b %Y", "%d-%b-%Y"), ("%m/%d/%Y", "%b %d, %Y", "%B %d, %Y"))
_READINGS = (
    # Spreadsheets show a time with a fraction as minutes and seconds.
    "epoch(TRY_CAST(regexp_replace(text, '^(\\d+:\\d+\\.\\d+)$', '0:\\1') AS INTERVAL))",
    *(f"epoch(try_strptime(text, {[f'{day} {time}' for day in days for time in _TIMES]}))" for days in _DAYS),
    "epoch(TRY_CAST(text AS TIMESTAMPTZ))",
    f"epoch(try_strptime(text, {list(_TIMES)}))",
)
_COUNT = "TRY_CAST(regexp_extract(text, '^\\D*(\\d+)\\D*$', 1) AS DOUBLE)"


def read_clock(connection: "DuckDBPyConnection", texts: "pa.ChunkedArray", counts: bool) -> Array:
    """Seconds, or the number in names such as `frame_0012.png`. NaN where a cell cannot be read.

    Of the readings that fit most cells, the shortest is taken: 01/02 and 02/02 are a day apart, not a month.
    """
    import pyarrow as pa

    cells = connection.from_arrow(pa.table({"cell": texts})).select("regexp_replace(cell, '(:\\d+),', '\\1.') AS text")
    best, best_rank = np.full(len(texts), np.nan), (0, 0.0)
    for reading in [_COUNT] if counts else _READINGS:
        if any(value is not None for (value,) in cells.filter("text IS NOT NULL").limit(50).select(reading).fetchall()):
            values = np.ma.filled(cells.select(f"{reading} AS value").fetchnumpy()["value"], np.nan)
            known = values[np.isfinite(values)]
            if len(known) and (rank := (len(known), -float(np.ptp(known)))) > best_rank:
                best, best_rank = values, rank
    return best
