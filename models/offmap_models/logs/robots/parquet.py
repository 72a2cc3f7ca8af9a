"""Columns of a Parquet file as arrays, a few rows at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from offmap.errors import InputError
from offmap.spaces import Array
from offmap_models.logs.episode import Column
from offmap_models.logs.robots.git_lfs import refuse_pointer

_BUFFER_BYTES = 1 << 20
_BATCH_ROWS = 1024


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        refuse_pointer(path)
        raise InputError(f"{path} is truncated or is not a Parquet file ({error!s:.200})") from error


def batches(path: Path, names: Sequence[str], size: int, start: int = 0, stop: int | None = None) -> Iterator[Any]:
    """Rows `start` to `stop` of the named columns, in Arrow batches of at most `size` rows."""
    with opened(path) as file:
        if missing := [name for name in names if name not in file.schema_arrow.names]:
            raise InputError(f'{path} has no "{missing[0]}", unlike the file before it')
        stop = file.metadata.num_rows if stop is None else stop
        ends = np.cumsum([0, *(file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))])
        groups = np.flatnonzero((ends[1:] > start) & (ends[:-1] < stop)).tolist()
        if not groups:
            return
        row = int(ends[groups[0]])
        for batch in file.iter_batches(size, groups, list(names), use_threads=False):
            if row + len(batch) > start:
                yield batch.slice(max(0, start - row), stop - max(start, row))
            if (row := row + len(batch)) >= stop:
                return


def tables(path: Path, names: Sequence[str], lengths: Sequence[int]) -> Iterator[Any]:
    """The file cut into Arrow tables of these lengths, in one pass."""
    import pyarrow as pa

    stream = batches(path, names, _BATCH_ROWS)
    held: list[Any] = []
    for length in lengths:
        while sum(map(len, held)) < length:
            held.append(next(stream))
        table = pa.Table.from_batches(held)
        held = table.slice(length).to_batches()
        yield table.slice(0, length)


def column_of(path: Path, first: Any, name: str) -> Column | None:
    """The shape and type of a column that `holds_numbers`, given the file's first row. None if it has no values."""
    later = (batch[name].drop_null()[:1] for batch in batches(path, [name], _BATCH_ROWS))
    for cell in chain([first[name].drop_null()], later):
        if len(cell):
            with suppress(InputError):
                row = to_array(cell, name)
                return Column(row.shape[1:], row.dtype) if row.size else None
    return None


def holds_numbers(kind: Any) -> bool:
    """Whether an Arrow type is a number, or lists of them to any depth."""
    import pyarrow as pa

    kind = getattr(kind, "storage_type", kind)
    if _is_list(kind):
        return holds_numbers(kind.value_type)
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def holds_pictures(kind: Any) -> bool:
    """Whether an Arrow type is that of Hugging Face's `Image` feature."""
    import pyarrow as pa

    return pa.types.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"}


def _is_list(kind: Any) -> bool:
    import pyarrow as pa

    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def to_array(column: Any, name: str) -> Array:
    """An Arrow column that `holds_numbers`, with an axis for each level of lists. Empty cells become NaN."""
    import pyarrow as pa

    column = getattr(column, "storage", column)
    if not _is_list(column.type):
        numbers = column.cast(pa.float64(), safe=False) if column.null_count else column
        return np.asarray(numbers.to_numpy(zero_copy_only=False))
    lengths = column.value_lengths().drop_null().unique().to_pylist()
    if len(lengths) != 1:
        raise InputError(f'the rows of "{name}" ' + ("differ in length" if lengths else "are empty"))
    inner = to_array(column.flatten(), name)
    given = inner.reshape(len(column) - column.null_count, lengths[0], *inner.shape[1:])
    if not column.null_count:
        return given
    filled = np.full((len(column), *given.shape[1:]), np.nan)
    filled[column.is_valid().to_numpy(zero_copy_only=False)] = given
    return filled
