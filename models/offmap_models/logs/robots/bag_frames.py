"""A bag's camera frames, which are decoded only while their key is read.

The frames that steps use are copied to a temporary file, which is faster to read again than the bag. Past a limit
on that file's size, they are read from the bag.
"""

from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from typing import NamedTuple

import numpy as np

from offmap.errors import InputError
from offmap.robots.mapping import Source
from offmap.robots.messages import pixels_of
from offmap.robots.topics import MessageType, Topic
from offmap.spaces import Array, shape_text
from offmap_models.logs.episode import Column, blamed
from offmap_models.logs.robots.bag_file import Bag, open_bag
from offmap_models.logs.temp_arrays import TempArrays, Ticket

_MOST_COPIED_BYTES = 2 << 30
# Times in seconds since 1970 are exact to a quarter of a microsecond.
_SLACK_NANOSECONDS = 1000


class Frame(NamedTuple):
    time: float
    copy: Future[Ticket] | None


class FrameStore:
    """The copies of all the bags that are read together. Each is written while the next is read from the bag."""

    def __init__(self) -> None:
        self._disk, self._free = TempArrays(), _MOST_COPIED_BYTES
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[Ticket] | None = None

    def put(self, content: bytes) -> Future[Ticket] | None:
        self._free -= len(content)
        if self._free < 0:
            return None
        self._finish_writing()
        self._writing = self._writer.submit(self._disk.put, np.frombuffer(content, np.uint8))
        return self._writing

    def get(self, copy: Future[Ticket]) -> memoryview:
        self._finish_writing()
        return self._disk.get(copy.result()).data

    def _finish_writing(self) -> None:
        if self._writing is not None:
            self._writing.result()


class FrameTopic(Topic):
    """Its value is a `Frame`. `column` has the shape and type of the first."""

    def __init__(self, source: Source, kind: MessageType, bag: Bag, store: FrameStore) -> None:
        super().__init__(source, kind)
        self._path, self._store = bag.path, store
        self._frame: Frame | None = None
        self.column = Column((), np.dtype(np.uint8))

    def value(self) -> Frame:
        if self._frame is None:
            first = super().value()
            self.column = Column(first.shape, first.dtype)
        if self._frame is None or self._frame.time != self.heard:
            self._frame = Frame(self.heard, self._store.put(self.latest))
        return self._frame

    def pixels(self, frames: Sequence[Frame]) -> Generator[Array, None, None]:
        runs = [(frame, len(list(repeats))) for frame, repeats in groupby(frames)]
        for content, (_, repeats) in zip(self._contents([frame for frame, _ in runs]), runs, strict=True):
            with blamed(f"{self._path}: {self.source.topic}"):
                pixels = pixels_of(self.kind.name, self.kind.decode(content))
                if (pixels.shape, pixels.dtype) != self.column:
                    raise InputError(
                        f"its pictures change from {shape_text(self.column.shape)} to another size or type"
                    )
            yield from [pixels] * repeats

    def _contents(self, frames: list[Frame]) -> Iterator[bytes | memoryview]:
        yield from (self._store.get(frame.copy) for frame in frames if frame.copy)
        if not (times := [frame.time for frame in frames if not frame.copy]):
            return
        start, stop = int(times[0] * 1e9) - _SLACK_NANOSECONDS, int(times[-1] * 1e9) + _SLACK_NANOSECONDS
        with open_bag(self._path) as bag:
            messages = bag.messages([self.source.topic], max(0, start), stop)
            for time in times:
                if (content := next((each for _, at, each in messages if at / 1e9 == time), None)) is None:
                    raise InputError(f"{self._path} changed while it was being read")
                yield content
