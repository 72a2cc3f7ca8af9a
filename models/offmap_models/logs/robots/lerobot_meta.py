"""What a LeRobot dataset's `meta` folder says: its rate, its features' names, and where each episode's videos are."""

import json
import logging
import math
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import msgspec

from offmap.errors import InputError
from offmap_models.logs.robots import parquet

logger = logging.getLogger(__name__)
INFO = "meta/info.json"
_VIDEO_PATHS = {
    "2": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    "3": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}
_PLACEHOLDER = re.compile(r"\{(\w+)(?::(\d{0,2}d))?\}")
_VIDEO_PLACE = ("chunk_index", "file_index", "from_timestamp")
_DATA_FILE = re.compile(r"chunk-\d+/(episode_|file-)\d+\.parquet")


class Feature(msgspec.Struct):
    dtype: str = ""
    shape: tuple[int | None, ...] | int | None = None
    names: Any = None
    info: dict[str, Any] | None = None
    video_info: dict[str, Any] | None = None

    @property
    def is_depth(self) -> bool:
        stated = (self.info or {}) | (self.video_info or {})
        return bool(stated.get("is_depth_map") or stated.get("video.is_depth_map"))

    @property
    def picture_shape(self) -> tuple[int, ...]:
        """Height, width and RGB. Datasets state the channels first or last, and often misname the axes."""
        sides = [side or 1 for side in self.shape] if isinstance(self.shape, tuple) else []
        if len(sides) != 3:
            return 1, 1, 3
        return (*(sides[1:] if sides[0] < sides[2] else sides[:2]), 3)

    def names_for(self, width: int) -> tuple[str, ...] | None:
        """One name for each value, if the dataset has that many and they differ."""
        for names in (_flat_names(self.names, qualified=False), _flat_names(self.names, qualified=True)):
            if len(set(names)) == len(names) == width:
                return tuple(names)
        return None


def _flat_names(names: Any, qualified: bool, group: str = "") -> list[str]:
    """Names come as a list, a list of lists, lists by group ({"motors": [...]}), or positions by name."""
    if isinstance(names, dict) and all(isinstance(position, int) for position in names.values()):
        names = sorted(names, key=names.__getitem__)
    if isinstance(names, dict):
        return [name for key, part in names.items() for name in _flat_names(part, qualified, f"{group}{key}.")]
    if isinstance(names, list):
        return [name for part in names for name in _flat_names(part, qualified, group)]
    return [group + names if qualified else names] if isinstance(names, str) else []


class _Info(msgspec.Struct):
    codebase_version: str
    fps: Annotated[float, msgspec.Meta(gt=0)]
    features: dict[str, Feature] = {}
    total_episodes: int | None = None
    chunks_size: Annotated[int, msgspec.Meta(gt=0)] = 1000
    video_path: str | None = None


class Meta:
    def __init__(self, root: Path) -> None:
        try:
            # Python's writer, and so LeRobot's, may leave NaN in the file, which only Python's reader takes.
            info = msgspec.convert(json.loads((root / INFO).read_bytes()), _Info, strict=False)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise InputError(f"{root / INFO} is not a LeRobot dataset's description: {error}") from error
        self.root, self.info, self.version = root, info, info.codebase_version.removeprefix("v").partition(".")[0]
        if self.version not in _VIDEO_PATHS:
            raise InputError(f"{root} is a LeRobot {info.codebase_version} dataset, but offmap reads v2 and v3")

    def feature(self, name: str) -> Feature:
        return self.info.features.get(name, Feature())

    def video(self, key: str, episode: int) -> tuple[Path, float, float]:
        """The file that holds this camera's frames of an episode, and the seconds at which they start and end."""
        chunk, listed = episode // self.info.chunks_size, self._listing.get(episode, {})
        place: dict[str, Any] = {"chunk_index": chunk, "episode_chunk": chunk, "episode_index": episode}
        if self.version == "3":
            place |= {part: listed.get(f"videos/{key}/{part}") for part in _VIDEO_PLACE}
            if not all(isinstance(place[part], int | float) and 0 <= place[part] < 1e9 for part in _VIDEO_PLACE):
                raise InputError(f'{self.root}/meta/episodes does not say where "{key}" of episode {episode} is')
        start, end = place.get("from_timestamp", 0.0), listed.get(f"videos/{key}/to_timestamp")
        return self.inside(self._filled(place, key)), start, end if isinstance(end, int | float) else math.inf

    def data_files(self) -> list[Path]:
        """Without copies and other strays, if any file is named as LeRobot names them."""
        found = sorted((self.root / "data").rglob("[!.]*.parquet"))
        usual = [path for path in found if _DATA_FILE.fullmatch(path.relative_to(self.root / "data").as_posix())]
        if usual and (strays := sorted({*found} - {*usual})):
            logger.warning("left out %d files that are no part of the dataset, such as %s", len(strays), strays[0])
        return usual or found

    def lists(self, episode: int) -> bool:
        """Whether the dataset counts an episode as its own. An owner strikes a bad take from the list."""
        return not self._listing or episode in self._listing

    def task(self, index: float) -> str:
        """A task's sentence, or its number if the dataset has none."""
        return self._tasks.get(index, f"{index:g}")

    @cached_property
    def _tasks(self) -> dict[Any, str]:
        rows = self._lines("meta/tasks.jsonl")
        if (path := self.root / "meta/tasks.parquet").is_file():
            with parquet.opened(path) as file:
                rows = file.read().to_pylist()
        # In v3.0 the sentence is pandas' index, under any name.
        texts = ((row.get("task_index"), text) for row in rows for text in row.values() if isinstance(text, str))
        return {index: text for index, text in texts if isinstance(index, int)}

    def _lines(self, name: str) -> list[dict[str, Any]]:
        if not (path := self.root / name).is_file():
            return []
        try:
            lines = filter(str.strip, path.read_text("utf-8-sig").split("\n"))
            return msgspec.convert(list(map(json.loads, lines)), list[dict[str, Any]])
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise InputError(f"{path} must hold one JSON object a line: {error}") from error

    def inside(self, relative: str) -> Path:
        if Path(relative).is_absolute() or ".." in Path(relative).parts:
            raise InputError(f"{self.root} names the file {relative}, which is outside it")
        return self.root / relative

    def _filled(self, numbers: Mapping[str, float], key: str) -> str:
        def value(match: re.Match[str]) -> str:
            if match[1] == "video_key":
                return key
            if match[1] not in numbers:
                raise InputError(f"{self.root / INFO}: its video_path has the unknown part {match[0]}")
            return format(int(numbers[match[1]]), match[2] or "d")

        return _PLACEHOLDER.sub(value, self.info.video_path or _VIDEO_PATHS[self.version])

    @cached_property
    def _listing(self) -> dict[int, dict[str, Any]]:
        lines = self._lines("meta/episodes.jsonl") if self.version == "2" else []
        listing = {row["episode_index"]: row for row in lines if isinstance(row.get("episode_index"), int)}
        for path in sorted((self.root / "meta/episodes").rglob("[!.]*.parquet")):
            with parquet.opened(path) as file:
                names = ["episode_index", *(name for name in file.schema_arrow.names if name.startswith("videos/"))]
                listing |= {row.get("episode_index"): row for row in file.read(names).to_pylist()}
        return listing
