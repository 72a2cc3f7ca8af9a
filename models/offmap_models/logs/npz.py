"""Native episodes: Dreamer's `.npz`, with or without offmap's metadata."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import msgspec

from offmap.errors import InputError
from offmap.protocol.episode_file import FORMAT_VERSION, METADATA_ARRAY, VERSION_ARRAY
from offmap.spaces import Actions
from offmap_models.logs.archive import Archive
from offmap_models.logs.episode import Episode, Resume
from offmap_models.logs.layout import LogLayout
from offmap_models.logs.spans import Span, episode_of, spans_of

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


def read_npz(archives: Iterable[Archive], layout: LogLayout) -> list[Episode]:
    """One file may hold several episodes, marked by `is_first`, or one chunk of a recorder's long episode."""
    groups: dict[object, list[tuple[Archive, _Metadata]]] = defaultdict(list)
    for archive in archives:
        metadata = _metadata(archive)
        groups[(archive.path.parent, metadata.episode or archive.path.name)].append((archive, metadata))
    return [episode for chunks in groups.values() for episode in _episodes(chunks, layout)]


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


def _episodes(chunks: list[tuple[Archive, _Metadata]], layout: LogLayout) -> Iterator[Episode]:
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
    return (_episode(spans, metadata, layout) for spans, metadata in runs)


def _episode(spans: list[Span], metadata: _Metadata, layout: LogLayout) -> Episode:
    archive, start, _ = spans[0]
    episode = episode_of(spans)
    if VERSION_ARRAY not in archive.headers:
        episode = replace(episode, unit_actions=bool(_DREAMER_NAME.fullmatch(archive.path.stem)))
        return episode.delayed() if layout.action_timing == "next" else episode
    resumes = start == 0 and metadata.first_row and metadata.judge and "offmap_state" in archive.headers
    return replace(
        episode,
        actions=metadata.actions,
        classes=metadata.classes,
        resume=Resume(metadata.first_row, archive.array("offmap_state"), str(metadata.judge)) if resumes else None,
        first_step=0 if start else metadata.first_step or metadata.first_row,
    )
