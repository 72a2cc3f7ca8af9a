"""Vector logs in tables: one row a step or a message, and any number of episodes in a file."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from offmap.protocol.episode_file import is_observation
from offmap.spaces import Array
from offmap_models.logs.episode import Column, Episode, Rows, blamed
from offmap_models.logs.flat.boundaries import divide
from offmap_models.logs.flat.resets import at_resets
from offmap_models.logs.flat.stretches import stretches, with_steps
from offmap_models.logs.formats import LogFormat
from offmap_models.logs.options import ReadOptions, Timing
from offmap_models.logs.tables.columns import Expected
from offmap_models.logs.tables.files import is_table
from offmap_models.logs.tables.messages import align, are_messages
from offmap_models.logs.tables.queries import connect
from offmap_models.logs.tables.scan import Values
from offmap_models.logs.tables.table import Table, parse_table, taking_turns
from offmap_models.logs.temp_arrays import TempArrays, Ticket


def _read_tables(paths: Sequence[Path], options: ReadOptions) -> Iterator[Episode]:
    """Without a model, the first file fixes the columns and their order."""
    expected, store = Expected.by(options.spaces), TempArrays()
    with connect() as connection:
        for path in paths:
            with options.reading(path), blamed(path):
                episodes = _episodes(path, parse_table(connection, path, options, expected), options, store)
                if not expected.keys:
                    first = episodes[0]
                    expected = Expected({key: first.feature_names.get(key) for key in first.keys}, first.action_names)
                yield from episodes


FORMAT = LogFormat(".csv, .tsv, .parquet or .jsonl tables", "formats", is_table, _read_tables, incidental=True)


def _episodes(path: Path, table: Table, options: ReadOptions, store: TempArrays) -> list[Episode]:
    values, markers, timing = table.values, table.markers, options.action_timing
    origins, moved = np.arange(values.rows), np.empty(0, int)
    if are_messages(table):
        clocks = [clock for clock in markers.clocks if not clock.counts][:1]
        division = divide(markers, table.row_name, messages=True)
        values, division, origins, usual = align(table, division, clocks[0].values if clocks else origins)
        clocks, timing = [clock._replace(values=clock.values[origins]) for clock in clocks], timing or usual
    elif table.subject:
        raise taking_turns(table.subject)
    else:
        clocks = markers.clocks
        division, moved = at_resets(divide(markers, table.row_name), markers, table.take)
    found = stretches(division, clocks, moved, options.spaces)
    labels = _labels([table.ids(origins[stretch.rows[len(stretch.rows) // 2]]) for stretch in found])
    episodes = [
        stretch.timed(_stored(path, label, table, values, stretch.rows, store))
        for label, stretch in zip(labels, found, strict=True)
    ]
    return _in_time(with_steps(path, episodes), timing)


def _labels(ids: list[tuple[str, ...]]) -> Iterator[str]:
    """An episode's id, with a count where that is not unique."""
    totals, seen = Counter(ids), Counter[tuple[str, ...]]()
    for key in ids:
        yield "/".join([*key, str(seen[key])] if totals[key] > 1 else key)
        seen[key] += 1


def _stored(path: Path, label: str, table: Table, values: Values, rows: Array, store: TempArrays) -> Episode:
    """Copies an episode's rows to `store`, which all tables share so that only one file stays open."""
    tickets, checksum = [], 0
    for _, piece in values.pieces(rows, np.concatenate(list(table.places.values()))):
        records = np.ascontiguousarray(piece).view(table.record)[:, 0]
        tickets.append(store.put(records))
        checksum = zlib.crc32(records.tobytes(), checksum)
    return Episode(
        name=f"{path}[{label}]" if label else str(path),
        identity=hashlib.sha256(repr([path.stem, label, checksum]).encode()).hexdigest()[:16],
        rows=len(rows),
        columns={name: Column(table.record[name].shape, table.record[name].base) for name in table.places},
        read=partial(_read, store, tickets),
        feature_names={name: names for name, names in table.names.items() if is_observation(name)},
        action_names=table.names.get("action"),
        left_out=table.left_out,
    )


def _read(store: TempArrays, tickets: list[Ticket], names: Sequence[str]) -> Iterator[Rows]:
    for records in map(store.get, tickets):
        yield {name: records[name] for name in names}


def _in_time(episodes: list[Episode], timing: Timing | None) -> list[Episode]:
    """Episodes that all begin without an action can only hold the previous one."""
    openings = (next(episode.read(["action"]))["action"][0] for episode in episodes if not episode.first_step)
    timing = timing or ("previous" if all(np.isnan(action).all() for action in openings) else None)
    episodes = [replace(episode, timing_stated=timing is not None) for episode in episodes]
    return episodes if timing == "previous" else [episode.delayed() for episode in episodes]
