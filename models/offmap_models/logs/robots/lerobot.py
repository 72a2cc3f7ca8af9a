"""LeRobot datasets, v2.0 to v3.0, read without the `lerobot` package. A row there holds the action chosen next.

Small columns are read once and kept on disk. Videos and pictures are decoded only while their key is read.
"""

import hashlib
import logging
import math
import re
from collections import defaultdict
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from offmap.errors import InputError
from offmap.protocol.episode_file import CLOCK
from offmap.robots.pictures import decode_picture
from offmap.spaces import Array, Key, shape_text
from offmap_models.logs.episode import Column, Episode, Rows, Unanswered, blamed
from offmap_models.logs.formats import LogFormat
from offmap_models.logs.labels import day_at, is_outcome, outcome
from offmap_models.logs.names import Names
from offmap_models.logs.options import ReadOptions
from offmap_models.logs.robots import parquet, video
from offmap_models.logs.robots.lerobot_meta import INFO, Meta
from offmap_models.logs.robots.roles import Roles, is_large, rows_at_once
from offmap_models.logs.temp_arrays import TempArrays

logger = logging.getLogger(__name__)
_NUMBERING = {"episode_index", "index", "task_index"}
_FRAME_TIMES = "offmap_frame_times"
_LARGE_ROWS_AT_ONCE = 4
_EPISODE_FILE = re.compile(r"episode_(\d{1,9})")


def _root_of(path: Path) -> Path | None:
    """The dataset that `path` is the folder of, or one data file of."""
    if path.suffix != ".parquet" or path.is_dir():
        return path if (path / INFO).is_file() else None
    data_folders = (folder for folder in islice(path.parents, 2) if folder.name == "data")
    return next((folder.parent for folder in data_folders if (folder.parent / INFO).is_file()), None)


def read(paths: Sequence[Path], options: ReadOptions) -> Iterator[Episode]:
    named: dict[Path, list[Path]] = defaultdict(list)
    for path in paths:
        named[_root_of(path) or path].append(path)
    for root, files in named.items():
        with options.reading(root):
            yield from _read_dataset(Meta(root), [] if root in files else files, options)


def _read_dataset(meta: Meta, named: list[Path], options: ReadOptions) -> list[Episode]:
    files = named or meta.data_files()
    if not files:
        raise InputError(f"{meta.root} holds no episodes: its data folder has no .parquet file")
    dataset, episodes, struck = None, [], []
    for file in files:
        if not named and (match := _EPISODE_FILE.fullmatch(file.stem)) and not meta.lists(int(match[1])):
            struck.append(int(match[1]))
            continue
        with options.reading(file):
            dataset = dataset or _Dataset(meta, file, options, whole=not named)
            found = list(dataset.episodes(file, struck))
            marked = any(map(file.samefile, options.failed))
            episodes += [replace(each, failed=True, onset=each.onset or 0) for each in found] if marked else found
    if struck:
        logger.warning("%s: left out %d episodes that it does not list: %.100s", meta.root, len(struck), struck)
    if not named and len(episodes) < (total := meta.info.total_episodes or 0):
        logger.warning("%s holds %d of the %d episodes that it lists", meta.root, len(episodes), total)
    return episodes


@dataclass(frozen=True)
class _Span:
    """An episode's rows in a data file. `kept` finds its small columns on disk."""

    file: Path
    number: int
    start: int
    stop: int
    kept: dict[str, Any]


class _Dataset:
    def __init__(self, meta: Meta, file: Path, options: ReadOptions, whole: bool) -> None:
        """`file` shows what the columns hold. Unless the `whole` dataset was named, only a model's cameras are read."""
        self._meta, self._disk = meta, TempArrays()
        self._columns: dict[str, Column] = {}
        self._cameras: set[str] = set()
        self._left_out: dict[str, str] = {}
        with parquet.opened(file) as content:
            names = content.schema_arrow.names
        if (first := next(parquet.batches(file, names, 1), None)) is None:
            raise InputError(f"{file} has no rows")
        wanted = options.spaces.observations if options.spaces else ()
        for name in dict.fromkeys([*meta.info.features, *names]):
            self._describe(name, file, first, cameras=whole or name in wanted)
        marked = [name for name in self._columns if name.startswith("observation") and name not in self._cameras]
        with blamed(meta.root):
            self._roles = Roles(self._columns, marked and [*marked, *self._cameras, "state"], options)
        self._small = [
            name for name in self._columns if name not in self._cameras and not is_large(self._columns[name])
        ]

    def _describe(self, name: str, file: Path, first: Any, cameras: bool) -> None:
        feature = self._meta.feature(name)
        kind = first.schema.field(name).type if name in first.schema.names else None
        if feature.dtype == "video" or (kind and parquet.holds_pictures(kind)):
            if feature.is_depth or "depth" in name.lower():
                self._left_out[name] = "a depth map"
            elif not cameras:
                self._left_out[name] = "a camera: name the dataset's folder to read it"
            else:
                self._columns[name] = Column(self._camera_shape(name, file, first), np.dtype(np.uint8))
                self._cameras.add(name)
        elif kind is None:
            self._left_out[name] = "declared, but not in the data"
        elif not parquet.holds_numbers(kind):
            self._left_out[name] = "not numbers"
        elif (column := parquet.column_of(file, first, name)) is None:
            self._left_out[name] = "empty"
        else:
            self._columns[name] = column

    def _camera_shape(self, name: str, file: Path, first: Any) -> tuple[int, ...]:
        """The first frame's, since videos get resized and their description does not."""
        try:
            if self._meta.feature(name).dtype != "video":
                return self._picture(first[name][0].as_py()).shape
            return video.frame_shape(self._meta.video(name, _episodes_in(file)[0][0])[0])
        except InputError:
            # A missing or damaged file is reported only if its key is read.
            return self._meta.feature(name).picture_shape

    def episodes(self, file: Path, struck: list[int]) -> Iterator[Episode]:
        """Those that the dataset does not list are added to `struck`."""
        used = {*self._roles.sources([*self._roles.observations, "action"]), "frame_index", "timestamp"}
        listed, ignored = _episodes_in(file), Names(self._small).any_of(self._roles.options.ignore_columns)
        tables = parquet.tables(file, self._small, [stop - start for _, start, stop in listed])
        for (number, start, stop), table in zip(listed, tables, strict=True):
            if self._meta.version == "3" and not self._meta.lists(number):
                struck.append(number)
                continue
            arrays = {}
            for name in self._small:
                with blamed(f"{file}, episode {number}") if name in used else suppress(InputError):
                    arrays[name] = self._checked(name, parquet.to_array(table[name].combine_chunks(), name))
            with blamed(f"{file}, episode {number}"):
                clock, frame_times, rate = _times(arrays, stop - start, self._meta.info.fps)
            kept = {name: array for name, array in arrays.items() if name in used}
            kept |= {CLOCK: clock, _FRAME_TIMES: frame_times}
            span = _Span(file, number, start, stop, {name: self._disk.put(array) for name, array in kept.items()})
            flags = {name: rows for name, rows in arrays.items() if is_outcome(name) and name not in ignored}
            labels = outcome({name: rows for name, rows in flags.items() if rows.size == stop - start})
            task = self._meta.task(arrays["task_index"].flat[0]) if "task_index" in arrays else None
            episode = self._episode(span, _identity(arrays), rate)
            yield replace(episode, task=task, day=day_at(clock[0]), **labels)

    def _checked(self, name: str, rows: Array) -> Array:
        shape = self._columns[name].shape
        if math.prod(rows.shape[1:]) != math.prod(shape):
            raise InputError(f'"{name}" is {shape_text(rows.shape[1:])}, but {shape_text(shape)} in the first episode')
        return rows.reshape(len(rows), *shape)

    def _episode(self, span: _Span, identity: str, rate: float) -> Episode:
        keys = self._roles.observations
        episode = Episode(
            name=f"{self._meta.root}[{span.number}]",
            identity=identity,
            rows=span.stop - span.start,
            columns={CLOCK: Column((), np.dtype(float))},
            read=partial(self._read, span),
            feature_names={key: names for key in keys if key not in self._cameras and (names := self._names(key))},
            action_names=self._action_names(),
            rate=rate,
            declared={key: Key("image", self._columns[key].shape) for key in keys if key in self._cameras},
            left_out=self._left_out,
        )
        return self._roles.completed(episode)

    def _names(self, name: str) -> tuple[str, ...] | None:
        return self._meta.feature(name).names_for(math.prod(self._columns[name].shape))

    def _action_names(self) -> tuple[str, ...] | None:
        parts = self._roles.action_parts
        if len(parts) == 1:
            return self._names(parts[0])
        each = {part: self._names(part) or range(math.prod(self._columns[part].shape)) for part in parts}
        return tuple(f"{part}.{name}" for part, names in each.items() for name in names)

    def _read(self, span: _Span, names: Sequence[str]) -> Iterator[Rows]:
        sources = self._roles.sources(names)
        size = rows_at_once(self._columns[name] for name in sources if name != CLOCK)
        with ExitStack() as stack:
            streams = [stack.enter_context(closing(self._pieces(span, name, size))) for name in sources]
            for pieces in zip(*streams, strict=True):
                yield self._roles.joined(dict(zip(sources, pieces, strict=True)), names)

    def _pieces(self, span: _Span, name: str, size: int) -> Generator[Array, None, None]:
        if name in span.kept:
            whole = self._disk.get(span.kept[name])
            yield from (whole[low : low + size] for low in range(0, len(whole), size))
            return
        with blamed(f'"{name}" of {self._meta.root}[{span.number}]'), closing(self._large_rows(span, name)) as rows:
            while piece := list(islice(rows, size)):
                yield np.stack(piece)

    def _large_rows(self, span: _Span, name: str) -> Generator[Array, None, None]:
        shape = self._columns[name].shape
        if self._meta.feature(name).dtype == "video":
            path, start, end = self._meta.video(name, span.number)
            times = start + self._disk.get(span.kept[_FRAME_TIMES])
            others = [key for key in self._roles.observations if key not in self._cameras]
            if not path.is_file() and others and not self._roles.options.spaces:
                flags = ["--keys", ",".join(others)]
                raise Unanswered(f"the video {path} is missing: fetch it, or pass {' '.join(flags)}", flags)
            # In v3.0 the next episode's frames follow in the same file.
            if times[-1] > end - 0.25 / self._meta.info.fps:
                raise InputError(f"its part of the video {path} ends at {end:.3f} s: it is shorter than its episode")
            yield from video.frames_at(path, times, 1 / self._meta.info.fps, shape)
            return
        for batch in parquet.batches(span.file, [name], _LARGE_ROWS_AT_ONCE, span.start, span.stop):
            if name in self._cameras:
                yield from (self._checked(name, self._picture(cell)[None])[0] for cell in batch[name].to_pylist())
            else:
                yield from self._checked(name, parquet.to_array(batch[name], name))

    def _picture(self, cell: dict[str, Any] | None) -> Array:
        if cell and cell["bytes"]:
            return decode_picture(cell["bytes"])
        if not cell or not cell["path"]:
            raise InputError("a row has no picture")
        if not (path := self._meta.inside(cell["path"])).is_file():
            raise InputError(f"the picture {path} is missing")
        return decode_picture(path.read_bytes())


def _episodes_in(file: Path) -> list[tuple[int, int, int]]:
    """Each episode's number, first row and end."""
    with parquet.opened(file) as content:
        rows = content.metadata.num_rows
        if not rows:
            raise InputError(f"{file} has no rows")
        # In v2 a file is an episode. Merged datasets often have new file names and the old column.
        if named := _EPISODE_FILE.fullmatch(file.stem):
            return [(int(named[1]), 0, rows)]
        if "episode_index" not in content.schema_arrow.names:
            raise InputError(f'{file} has no "episode_index"')
        column = content.read(["episode_index"])[0].combine_chunks()
    if column.null_count or not parquet.holds_numbers(column.type):
        raise InputError(f'{file}: "episode_index" must be a number in every row')
    numbers = parquet.to_array(column, "episode_index").reshape(rows, -1)[:, 0]
    starts = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist()]
    if len(np.unique(numbers)) < len(starts):
        raise InputError(f"{file}: its episodes' rows are mixed: sort it by episode_index and frame_index")
    return [(int(numbers[start]), start, stop) for start, stop in pairwise([*starts, rows])]


def _times(arrays: Rows, rows: int, fps: float) -> tuple[Array, Array, float]:
    """Each row's time on the robot's clock and in its video, and the rate."""
    frames = arrays.get("frame_index", np.arange(rows)).reshape(rows, -1)[:, 0].astype(float)
    if not (np.diff(frames) > 0).all():
        raise InputError('"frame_index" does not rise from row to row')
    counted = frames / fps
    stamps = arrays.get("timestamp", counted).reshape(rows, -1)[:, 0].astype(float)
    # A stamp that repeats the one before is put where it was due, or else halfway to the next.
    stuck = np.flatnonzero(np.diff(stamps) <= 0) + 1
    for row in stuck if len(stuck) <= max(1, rows // 5) else ():
        later = stamps[row:][stamps[row:] > stamps[row - 1]]
        stamps[row] = stamps[row - 1] + np.min((later[:1] - stamps[row - 1]) / 2, initial=1 / fps)
    steps = np.diff(stamps)
    # Converters write zeros, milliseconds, or dates that float32 cannot tell apart.
    if rows < 2 or not (steps > 0).all() or not 0.1 < np.median(steps) * fps < 10:
        return counted, counted, fps
    # LeRobot finds a frame by its timestamp. With a real clock in that column, the video has one frame for each row.
    on_frames = np.abs(stamps * fps - np.rint(stamps * fps)).max() < 0.05
    measured = float(1 / np.median(steps))
    return stamps, stamps if on_frames else counted, fps if abs(measured / fps - 1) < 0.1 else round(measured, 1)


def _identity(arrays: Rows) -> str:
    """Of the content, so that an episode is still known after it is renumbered or converted to a later version."""
    digest = hashlib.sha256()
    for name in sorted(arrays.keys() - _NUMBERING):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()[:16]


FORMAT = LogFormat(name="LeRobot datasets", extra="robots", claims=lambda path: bool(_root_of(path)), read=read)
