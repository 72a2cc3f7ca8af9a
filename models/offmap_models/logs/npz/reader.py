"""Native episodes: Dreamer's `.npz`, with or without offmap's metadata."""

import logging
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from offmap.errors import InputError
from offmap.protocol.episode_file import FORMAT_VERSION, METADATA_ARRAY, VERSION_ARRAY
from offmap.spaces import Actions
from offmap_models.logs.episode import Episode, Resume
from offmap_models.logs.formats import LogFormat
from offmap_models.logs.npz.archive import Archive
from offmap_models.logs.npz.dreamer_replay import is_chunk, read_chunks
from offmap_models.logs.npz.spans import Span, episode_of, spans_of
from offmap_models.logs.options import ReadOptions

logger = logging.getLogger(__name__)
# As DreamerV2 and NM512/dreamerv3-torch name their episodes: time, id and length.
_DREAMER_NAME = re.compile(r"\d{8}T\d{6}-[0-9a-f]{32}-\d+")


@dataclass(frozen=True)
class _Metadata:
    episode: str | None = None
    chunk: int = 0
    actions: Actions | None = None
    classes: dict[str, int] = field(default_factory=dict)
    first_row: int = 0
    first_step: int = 0
    judge: str | None = None


def _claims(path: Path) -> bool:
    return path.is_file() and (path.suffix.lower() == ".npz" or (not path.suffix and _holds_actions(path)))


def _holds_actions(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "action.npy" in archive.namelist()
    except (zipfile.BadZipFile, OSError):
        return False


def _read(paths: Sequence[Path], options: ReadOptions) -> list[Episode]:
    archives = []
    for path in paths:
        with options.reading(path):
            archives.append(Archive(path))
    files = [archive for archive in archives if not is_chunk(archive)]
    episodes = [*_read_files(files, options), *read_chunks(filter(is_chunk, archives))]
    limits = options.action_limits
    return [episode.scaled(limits) if limits and episode.unit_actions else episode for episode in episodes]


FORMAT = LogFormat(".npz files", None, _claims, _read)


def _read_files(archives: Iterable[Archive], options: ReadOptions) -> list[Episode]:
    """One file may hold several episodes, marked by `is_first`, or one chunk of a recorder's long episode."""
    groups: dict[object, list[tuple[Archive, _Metadata]]] = defaultdict(list)
    for archive in archives:
        metadata = _metadata(archive)
        groups[(archive.path.parent, metadata.episode or archive.path.name)].append((archive, metadata))
    return [episode for chunks in groups.values() for episode in _episodes(chunks, options)]


def _metadata(archive: Archive) -> _Metadata:
    if VERSION_ARRAY not in archive.headers:
        return _Metadata()
    version = archive.array(VERSION_ARRAY).tolist()
    if version != FORMAT_VERSION:
        raise InputError(
            f"{archive.path} has episode format {version!s:.20}, but this offmap reads format {FORMAT_VERSION}"
        )
    if METADATA_ARRAY not in archive.headers:
        return _Metadata()
    try:
        return msgspec.json.decode(str(archive.array(METADATA_ARRAY)), type=_Metadata)
    except msgspec.DecodeError as error:
        raise InputError(f"{archive.path} has damaged metadata: {error}") from error


def _episodes(chunks: list[tuple[Archive, _Metadata]], options: ReadOptions) -> Iterator[Episode]:
    runs: list[tuple[list[Span], _Metadata]] = []
    expected = None
    for archive, metadata in sorted(chunks, key=lambda chunk: chunk[1].chunk):
        head, *rest = spans_of(archive)
        if metadata.chunk == expected:
            runs[-1][0].append(head)
        else:
            if expected is not None and metadata.chunk > expected:
                logger.warning("%s: the chunk before it is missing, so it starts a new episode", archive.path)
            runs.append(([head], metadata))
        runs += [([span], metadata) for span in rest]
        expected = metadata.chunk + 1
    return (_episode(spans, metadata, options) for spans, metadata in runs)


def _episode(spans: list[Span], metadata: _Metadata, options: ReadOptions) -> Episode:
    archive, start, _ = spans[0]
    episode = episode_of(spans)
    if VERSION_ARRAY not in archive.headers:
        episode = replace(episode, unit_actions=bool(_DREAMER_NAME.fullmatch(archive.path.stem)))
        episode = replace(episode, timing_stated=episode.unit_actions or bool(options.action_timing))
        return episode.delayed() if options.action_timing == "next" else episode
    resumes = start == 0 and metadata.first_row and metadata.judge and "offmap_state" in archive.headers
    return replace(
        episode,
        timing_stated=True,
        actions=metadata.actions,
        classes=metadata.classes,
        resume=Resume(metadata.first_row, archive.array("offmap_state"), str(metadata.judge)) if resumes else None,
        first_step=0 if start else metadata.first_step or metadata.first_row,
    )
