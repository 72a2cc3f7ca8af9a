"""The replay buffer of JAX DreamerV3: chunks that cut across episodes, and chain by the ids in their names."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from offmap_models.logs.episode import Episode
from offmap_models.logs.npz.archive import Archive
from offmap_models.logs.npz.spans import Span, episode_of, spans_of

_NAME = re.compile(r"[^-]+-(?P<id>\w+)-(?P<successor>\w+)-(?P<rows>\d+)")
# Training overwrites the stored states, so they are not the h that the agent acted on.
_AGENT_ARRAYS = re.compile(r"(dyn|enc|dec|prevact)/.*|deter|stoch|stepid|consec|id")


class _Chunk(NamedTuple):
    archive: Archive
    successor: str | None


def is_chunk(archive: Archive) -> bool:
    return "stepid" in archive.headers


def read_chunks(archives: Iterable[Archive]) -> list[Episode]:
    """Where the chunk before is gone, the rest of its last episode is an episode of its own."""
    return [_episode(spans) for chain in _chains(_by_id(archives)) for spans in _stitch(chain)]


def _by_id(archives: Iterable[Archive]) -> dict[str, _Chunk]:
    """A chunk that was saved again as it grew counts once, at its longest."""
    chunks: dict[str, _Chunk] = {}
    for archive in archives:
        name = _NAME.fullmatch(archive.path.stem)
        key, successor = (name["id"], name["successor"]) if name else (str(archive.path), None)
        if key not in chunks or archive.headers["stepid"].shape > chunks[key].archive.headers["stepid"].shape:
            chunks[key] = _Chunk(archive, successor)
    return chunks


def _chains(chunks: dict[str, _Chunk]) -> Iterator[list[Archive]]:
    """One for each of the environments that fed the buffer."""
    followers = {chunk.successor for chunk in chunks.values()}
    for head in sorted(chunks, key=lambda key: key in followers):
        chain, key = [], head
        while chunk := chunks.pop(key, None):
            chain.append(chunk.archive)
            key = chunk.successor or ""
        yield chain


def _stitch(chain: list[Archive]) -> list[list[Span]]:
    runs: list[list[Span]] = []
    for archive in chain:
        head, *rest = spans_of(archive)
        if runs and not ("is_first" in archive.headers and archive.array("is_first").flat[0]):
            runs[-1].append(head)
        else:
            runs.append([head])
        runs += [[span] for span in rest]
    return runs


def _episode(spans: list[Span]) -> Episode:
    episode = episode_of(spans)
    columns = {name: column for name, column in episode.columns.items() if not _AGENT_ARRAYS.fullmatch(name)}
    return replace(episode, columns=columns, unit_actions=True, timing_stated=True).delayed()
