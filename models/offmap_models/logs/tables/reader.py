"""Vector logs in tables: one row a step, and any number of episodes in a file."""

import hashlib
import logging
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from offmap.errors import InputError
from offmap.spaces import Array, Spaces
from offmap_models.logs.episode import Column, Episode, Rows, blamed
from offmap_models.logs.formats import LogFormat
from offmap_models.logs.options import ReadOptions
from offmap_models.logs.tables.boundaries import Boundaries
from offmap_models.logs.tables.columns import Expected, Roles, action_columns, choose_roles, column_numbers
from offmap_models.logs.tables.files import Batch, batches, connect, is_table
from offmap_models.logs.tables.numbers import Numbers
from offmap_models.logs.temp_arrays import TempArrays, Ticket

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Parked:
    tickets: list[Ticket] = field(default_factory=list)
    checksum: int = 0

    @property
    def rows(self) -> int:
        return sum(ticket.shape[0] for ticket in self.tickets)


def _read_tables(paths: Sequence[Path], options: ReadOptions) -> list[Episode]:
    """Each file is parsed once, into a spool. Without a model, the first file fixes the columns and their order."""
    episodes: list[Episode] = []
    spaces = options.spaces
    expected, spool = Expected.by(spaces), TempArrays()
    with connect() as connection:
        for path in paths:
            with options.reading(path), blamed(path):
                episodes += _aligned(_read_table(connection, path, options, expected, spool), options)
            if episodes and not expected.keys:
                first = episodes[0]
                expected = Expected({key: first.feature_names.get(key) for key in first.keys}, first.action_names)
    if spaces:
        _warn_of_guessed_orders(episodes, options, spaces)
    return episodes


FORMAT = LogFormat(".csv, .tsv, .parquet or .jsonl tables", "formats", is_table, _read_tables, incidental=True)


def _warn_of_guessed_orders(episodes: list[Episode], options: ReadOptions, spaces: Spaces) -> None:
    """A model that was not trained on a table has no names to match columns by."""
    orders = list[tuple[str, tuple[str, ...]]]()
    if not options.observation_columns and not any(key.names for key in spaces.observations.values()):
        orders += [("observation", names) for episode in episodes for names in episode.feature_names.values()]
    if not options.action_columns and not spaces.actions.names:
        orders += [("action", episode.action_names or ()) for episode in episodes]
    for part, names in dict.fromkeys(orders):
        if len(names) > 1 and not column_numbers(names):
            message = "the model does not name its %s columns, so they are taken in the file's order (%.200s): %s"
            logger.warning(message, part, ", ".join(names), f"if that is not the model's, use --{part}-columns")


def _aligned(episodes: list[Episode], options: ReadOptions) -> list[Episode]:
    """Episodes that all begin without an action can only hold the previous one."""
    openings = (next(episode.read(["action"]))["action"][0] for episode in episodes)
    timing = options.action_timing or ("previous" if all(np.isnan(action).all() for action in openings) else "next")
    episodes = [replace(episode, timing_stated=bool(options.action_timing)) for episode in episodes]
    return episodes if timing == "previous" else [episode.delayed() for episode in episodes]


def _read_table(
    connection: "DuckDBPyConnection", path: Path, options: ReadOptions, expected: Expected, spool: TempArrays
) -> list[Episode]:
    stream = batches(connection, path, lambda names: bool(action_columns(names, options, expected)))
    if (sample := next(stream, None)) is None:
        raise InputError("it has no rows")
    roles, numbers = choose_roles(sample, options, expected), Numbers(sample)
    if roles.text_columns:
        logger.warning("%s: left out, as they hold no numbers: %s", path, ", ".join(map(repr, roles.text_columns)))
    boundaries = Boundaries(roles.markers, numbers, sample)
    parked: dict[int, _Parked] = defaultdict(_Parked)
    for batch in chain([sample], stream):
        records, owners = _records(batch, roles, numbers), boundaries.assign(batch)
        for owner in np.unique(owners).tolist():
            part = records[owners == owner]
            parked[owner].tickets.append(spool.put(part))
            parked[owner].checksum = zlib.crc32(part.tobytes(), parked[owner].checksum)
    return _episodes(path, roles, spool, list(zip(_labels(boundaries.ids), parked.values(), strict=True)))


def _records(batch: Batch, roles: Roles, numbers: Numbers) -> Array:
    arrays = {}
    for name, columns in roles.arrays.items():
        parts = [numbers.column(batch, column) for column in columns]
        whole = len(parts) == 1 and parts[0].ndim > 1
        arrays[name] = parts[0] if whole else np.concatenate([part.reshape(len(part), -1) for part in parts], 1)
    records = np.empty(len(batch.rows), [(name, "<f4", array.shape[1:]) for name, array in arrays.items()])
    # A value too large for float32 becomes infinite, and is reported with its row when the steps are checked.
    with np.errstate(over="ignore"):
        for name, array in arrays.items():
            records[name] = array
    return records


def _labels(ids: list[tuple[str, ...]]) -> Iterator[str]:
    """An episode's id, with a count where that is not unique."""
    totals, seen = Counter(ids), Counter[tuple[str, ...]]()
    for key in ids:
        yield "/".join([*key, str(seen[key])] if totals[key] > 1 else key)
        seen[key] += 1


def _episodes(path: Path, roles: Roles, spool: TempArrays, found: list[tuple[str, _Parked]]) -> list[Episode]:
    if not (kept := [(label, parked) for label, parked in found if parked.rows > 1]):
        raise InputError("each of its episodes has one row: check --episode-columns")
    if len(kept) < len(found):
        logger.warning("%s: left out %d episodes of one row, which hold no step", path, len(found) - len(kept))
    dtype = kept[0][1].tickets[0].dtype
    columns = {name: Column(dtype[name].shape, dtype[name].base) for name in roles.arrays}
    return [
        Episode(
            name=f"{path}[{label}]" if label else str(path),
            identity=hashlib.sha256(repr([path.stem, label, parked.checksum]).encode()).hexdigest()[:16],
            rows=parked.rows,
            columns=columns,
            read=partial(_read, spool, parked.tickets),
            feature_names=roles.feature_names,
            action_names=roles.action_names,
        )
        for label, parked in kept
    ]


def _read(spool: TempArrays, tickets: list[Ticket], names: Sequence[str]) -> Iterator[Rows]:
    for records in map(spool.get, tickets):
        yield {name: records[name] for name in names}
