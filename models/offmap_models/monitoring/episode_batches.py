"""Running many logged episodes side by side, so that each step is scored in a batch."""

import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import IO

import numpy as np

from offmap.spaces import Array, Steps
from offmap_models.common.threads import end_if_unwanted

StepFunction = Callable[[Array, Steps, Array], tuple[Array, dict[str, Array]]]
"""(states, steps, rows) -> (next states, results), each with one entry for every episode."""

BATCH_EPISODES = 48
_BLOCK_ROWS = 16
_IN_MEMORY_BYTES = 1 << 20
_MOST_WAITING = 500


class _Results:
    """One result's rows. A long episode's go to a temporary file, so that memory does not grow with the log."""

    def __init__(self, example: Array) -> None:
        self._shape, self._dtype = example.shape[1:], example.dtype
        self._rows = 0
        self._latest = bytearray()
        self._file: IO[bytes] | None = None

    def append(self, values: Array) -> None:
        self._rows += len(values)
        self._latest += values.astype(self._dtype, copy=False).tobytes()
        if len(self._latest) > _IN_MEMORY_BYTES:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by the finalizer)
                weakref.finalize(self, self._file.close)
            self._file.write(self._latest)
            self._latest.clear()

    def array(self) -> Array:
        shape = (self._rows, *self._shape)
        if self._file is None:
            return np.frombuffer(self._latest, self._dtype).reshape(shape)
        self._file.write(self._latest)
        self._file.flush()
        return np.memmap(self._file, self._dtype, "c", shape=shape)


@dataclass
class EpisodeCursor:
    """An episode's steps, and the state and row number that it starts from."""

    pieces: Iterator[Steps]
    state: Array
    row: int = 0
    dtype: np.dtype[np.void] | None = field(default=None, init=False)
    _waiting: Array | None = None
    _results: dict[str, _Results] = field(default_factory=dict)

    def waiting(self) -> Array | None:
        """The next steps as rows of bytes, because NumPy copies structured arrays field by field."""
        while self._waiting is None or not len(self._waiting):
            if (steps := next(self.pieces, None)) is None:
                return None
            self.dtype, self._waiting = steps.dtype, steps[:, None].view(np.uint8)
        return self._waiting

    def advance(self, state: Array, results: dict[str, Array], rows: int) -> None:
        assert self._waiting is not None
        self.state, self.row, self._waiting = state, self.row + rows, self._waiting[rows:]
        for name, values in results.items():
            if name not in self._results:
                self._results[name] = _Results(values)
            self._results[name].append(values)

    def results(self) -> dict[str, Array]:
        return {name: results.array() for name, results in self._results.items()}


def run_batched(
    step: StepFunction, cursors: Iterable[EpisodeCursor], width: int = BATCH_EPISODES
) -> Iterator[dict[str, Array]]:
    """Each cursor's results, one entry a row, in the order given. Only `width` episodes are open at a time."""
    upcoming = enumerate(cursors)
    running: dict[int, EpisodeCursor] = {}
    finished: dict[int, dict[str, Array]] = {}
    due = 0
    while True:
        end_if_unwanted()
        # Short episodes that finish behind a long one have to be kept until it is done.
        if len(finished) < _MOST_WAITING:
            running |= dict(islice(upcoming, width - len(running)))
        if not running:
            return
        if ended := [index for index, cursor in running.items() if cursor.waiting() is None]:
            finished |= {index: running.pop(index).results() for index in ended}
            while due in finished:
                yield finished.pop(due)
                due += 1
        else:
            _run_block(step, list(running.values()))


def _run_block(step: StepFunction, cursors: list[EpisodeCursor]) -> None:
    """Goes on until half of the cursors have run out of steps, since each block costs some work for every cursor."""
    pairs = [(cursor, steps) for cursor in cursors if (steps := cursor.waiting()) is not None]
    pairs.sort(key=lambda pair: -len(pair[1]))
    length = min(_BLOCK_ROWS, len(pairs[len(pairs) // 2][1]))
    lengths = np.minimum([len(steps) for _, steps in pairs], length)
    block = np.empty((length, len(pairs), pairs[0][1].shape[1]), np.uint8)
    for index, (_, steps) in enumerate(pairs):
        block[: len(steps), index] = steps[:length]
    states, rows = np.array([cursor.state for cursor, _ in pairs]), np.array([cursor.row for cursor, _ in pairs])
    outputs: dict[str, Array] = {}
    for offset, steps in enumerate(block.view(np.dtype(cursors[0].dtype))[..., 0]):
        active = slice(np.count_nonzero(lengths > offset))
        states[active], results = step(states[active], steps[active], rows[active] + offset)
        for name, values in results.items():
            if not offset:
                outputs[name] = np.empty((len(pairs), length, *values.shape[1:]), values.dtype)
            outputs[name][active, offset] = values
    for index, ((cursor, _), count) in enumerate(zip(pairs, lengths.tolist(), strict=True)):
        cursor.advance(states[index], {name: values[index, :count] for name, values in outputs.items()}, count)
