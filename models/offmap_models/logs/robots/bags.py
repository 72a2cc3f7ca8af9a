"""ROS bags as episodes: the steps that `offmap ros` would have made of the same messages.

A bag is read once, and its steps are kept on disk. It is one episode, or several where a topic fell silent.
"""

import hashlib
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from offmap.errors import InputError
from offmap.protocol.episode_file import CLOCK
from offmap.protocol.finding import Finding
from offmap.robots.alignment import AlignedStep, Aligner, feature_names, open_topics, silence_reason
from offmap.robots.mapping import TopicMapping, read_mapping
from offmap.robots.messages import PICTURE_TYPES
from offmap.robots.topics import JointTopic
from offmap.spaces import Key
from offmap_models.logs.episode import Column, Episode, Rows, blamed
from offmap_models.logs.formats import LogFormat
from offmap_models.logs.labels import day_at
from offmap_models.logs.options import ReadOptions
from offmap_models.logs.robots.bag_file import Bag, is_bag, open_bag
from offmap_models.logs.robots.bag_frames import Frame, FrameStore, FrameTopic
from offmap_models.logs.robots.roles import declared_actions, rows_at_once
from offmap_models.logs.temp_arrays import TempArrays, Ticket

logger = logging.getLogger(__name__)
_JOINT_SURVEY_NANOSECONDS = 2 * 10**9
_BLOCK_ROWS = 256


def read(paths: Sequence[Path], options: ReadOptions) -> Iterator[Episode]:
    if options.mapping is None:
        raise InputError(f"a ROS bag needs --mapping FILE: `offmap inspect {paths[0]}` proposes one")
    mapping = read_mapping(options.mapping)
    keys = list(options.spaces.observations if options.spaces else mapping.observations)
    if missing := [key for key in keys if key not in mapping.observations]:
        raise InputError(f'the model needs the observation "{missing[0]}", which {options.mapping} does not name')
    expected = feature_names(options.spaces) if options.spaces else {}
    disk, frames = TempArrays(), FrameStore()
    for path in paths:
        with options.reading(path), open_bag(path, mapping.messages) as bag:
            reader = _BagReader(bag, mapping, keys, expected, disk, frames)
            episodes = reader.episodes()
            # Later bags take the first one's joints and beams.
            expected = reader.aligner.names | expected
            yield from episodes


class _Stretch:
    """An episode's steps: blocks of numbers on disk, and for each camera a frame a row."""

    def __init__(self, start: float, disk: TempArrays, cameras: dict[str, FrameTopic]) -> None:
        self.start, self.rows, self._disk, self._cameras = start, 0, disk, cameras
        self.silence: Finding | None = None
        self._frames: dict[str, list[Frame]] = {key: [] for key in cameras}
        self._blocks: list[dict[str, Ticket]] = []
        self._waiting: list[Rows] = []

    def add(self, row: dict[str, Any]) -> None:
        for key, frames in self._frames.items():
            frames.append(row.pop(key))
        self._waiting.append(row)
        self.rows += 1
        if len(self._waiting) == _BLOCK_ROWS:
            self.flush()

    def flush(self) -> None:
        if rows := self._waiting:
            self._blocks.append({name: self._disk.put(np.array([row[name] for row in rows])) for name in rows[0]})
            self._waiting = []

    @property
    def columns(self) -> dict[str, Column]:
        numbers = {name: Column(ticket.shape[1:], ticket.dtype) for name, ticket in self._blocks[0].items()}
        return numbers | {key: camera.column for key, camera in self._cameras.items()}

    def read(self, names: Sequence[str]) -> Iterator[Rows]:
        columns, cameras = self.columns, [name for name in names if name in self._cameras]
        size = rows_at_once(columns[name] for name in names)
        with ExitStack() as stack:
            streams = {k: stack.enter_context(closing(self._cameras[k].pixels(self._frames[k]))) for k in cameras}
            for block in self._blocks:
                arrays = {name: self._disk.get(block[name]) for name in names if name not in cameras}
                rows = block[CLOCK].shape[0]
                for low in range(0, rows, size):
                    piece = {name: array[low : low + size] for name, array in arrays.items()}
                    for name, stream in streams.items():
                        frames = list(islice(stream, min(size, rows - low)))
                        piece[name] = frames[0][None] if len(frames) == 1 else np.stack(frames)
                    yield piece


class _BagReader:
    def __init__(
        self,
        bag: Bag,
        mapping: TopicMapping,
        keys: list[str],
        expected: dict[str, tuple[str, ...]],
        disk: TempArrays,
        frames: FrameStore,
    ) -> None:
        self._bag, self._mapping, self._keys, self._disk = bag, mapping, keys, disk
        types = {topic: bag.type_of(topic) for topic in mapping.topics}
        observations, actions = open_topics(mapping, types, expected)
        self._cameras = {
            key: FrameTopic(topic.source, topic.kind, bag, frames)
            for key, topic in observations.items()
            if topic.kind.name in PICTURE_TYPES and not topic.source.fields and key in keys
        }
        for topic in (*observations.values(), *actions):
            if isinstance(topic, JointTopic) and not topic.names:
                with blamed(bag.path):
                    topic.learn(self._first_messages(topic.source.topic))
        self.aligner = Aligner(mapping.rate, observations | self._cameras, actions, keys)
        self._stretches: list[_Stretch] = []

    def _first_messages(self, topic: str) -> list[bytes]:
        contents, end = [], math.inf
        for _, time, content in self._bag.messages([topic]):
            if time > (end := min(end, time + _JOINT_SURVEY_NANOSECONDS)):
                break
            contents.append(content)
        return contents

    def episodes(self) -> list[Episode]:
        aligner, now = self.aligner, -math.inf
        for topic, nanoseconds, content in self._bag.messages(self._mapping.topics):
            before, now = now, nanoseconds / 1e9
            if now < before - 1:
                aligner.restart(forget_observations=True)
            try:
                if aligner.due < now:
                    self._take(aligner.steps_before(now))
                aligner.receive(topic, now, content)
            except InputError as error:
                raise InputError(f"{self._bag.path}, after {now - self._bag.start / 1e9:.1f} s: {error}") from error
        with blamed(self._bag.path):
            # Other topics may go on after these have all fallen silent.
            self._take(aligner.steps_before(max(now, self._bag.stop / 1e9)))
            stretches = [stretch for stretch in self._stretches if stretch.rows > 1]
            if not stretches:
                silence = next((each.silence for each in self._stretches if each.silence), None) or aligner.silence(now)
                why = silence_reason(silence) if silence else "it is too short"
                raise InputError(f"its topics never run together for two steps: {why}")
        if len(stretches) > 1 and (silence := stretches[0].silence):
            message = "%s is read as %d episodes, first because %s: if such pauses are normal, raise its `timeout`"
            logger.warning(message, self._bag.path, len(stretches), silence_reason(silence))
        return [self._episode(stretch, alone=len(stretches) == 1) for stretch in stretches]

    def _take(self, events: Iterator[AlignedStep | Finding]) -> None:
        for event in events:
            if isinstance(event, Finding):
                if self._stretches and not self._stretches[-1].silence:
                    self._stretches[-1].silence = event
                continue
            if event.action is None:
                self._stretches.append(_Stretch(event.time, self._disk, self._cameras))
            action = np.zeros(len(self.aligner.names["action"])) if event.action is None else event.action
            self._stretches[-1].add(event.observation | {"action": action, CLOCK: np.array(event.time)})

    def _episode(self, stretch: _Stretch, alone: bool) -> Episode:
        stretch.flush()
        bag, names, columns = self._bag, self.aligner.names, stretch.columns
        offset = stretch.start - bag.start / 1e9
        return Episode(
            name=str(bag.path) if alone else f"{bag.path}[from {offset:.1f} s]",
            identity=hashlib.sha256(repr([bag.start, bag.stop, bag.counts, round(offset)]).encode()).hexdigest()[:16],
            rows=stretch.rows,
            columns=columns,
            read=stretch.read,
            actions=declared_actions(columns["action"]),
            feature_names={key: features for key, features in names.items() if key != "action"},
            action_names=names["action"],
            rate=self._mapping.rate,
            declared={
                key: Key("image" if key in self._cameras else "vector", columns[key].shape, names=names.get(key))
                for key in self._keys
            },
            timing_stated=True,
            left_out={
                topic: "not in the mapping"
                for topic, count in bag.counts.items()
                if count and topic not in self._mapping.topics
            },
            silence=stretch.silence,
            day=day_at(stretch.start),
        )


FORMAT = LogFormat(name="ROS bags", extra="robots", claims=is_bag, read=read, needs_mapping=True)
