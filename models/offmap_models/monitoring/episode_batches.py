"""Running many logged episodes side by side, so that each step is scored in a batch."""

import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from typing import IO

import numpy as np

from offmap.spaces import Array, Steps

StepFunction = Callable[[Array, Steps, Array], tuple[Array, dict[str, Array]]]
"""(states, steps, rows) -> (next states, results), each with one entry for every lane."""

BATCH_EPISODES = 48
_BLOCK_ROWS = 16
_IN_MEMORY_BYTES = 1 << 20
_MOST_OVERTAKERS = 500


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
    _waiting: Array | None = None
    _next: Array | None = None
    _results: dict[str, _Results] = field(default_factory=dict)

    def waiting(self) -> Array | None:
        while self._waiting is None or not len(self._waiting):
            self.read_ahead()
            if self._next is None:
                return None
            self._waiting, self._next = self._next, None
        return self._waiting

    def read_ahead(self) -> None:
        if self._next is None:
            self._next = next(self.pieces, None)

    def advance(self, state: Array, results: dict[str, Array], rows: int) -> None:
        assert self._waiting is not None
        self.state, self.row, self._waiting = state, self.row + rows, self._waiting[rows:]
        self._results = self._results or {name: _Results(values) for name, values in results.items()}
        for name, values in results.items():
            self._results[name].append(values)

    def results(self) -> dict[str, Array]:
        return {name: results.array() for name, results in self._results.items()}


def run_batched(
    step: StepFunction, tracks: Iterable[EpisodeCursor], lanes: int = BATCH_EPISODES
) -> Iterator[dict[str, Array]]:
    """Each track's results, one entry a row, in the order given. Only `lanes` episodes are open at a time.

    `step` runs on a second thread, while this one reads on.
    """
    with ThreadPoolExecutor(1, "offmap-lanes") as scoring:
        yield from _run_batched(step, tracks, lanes, scoring)


def _run_batched(
    step: StepFunction, tracks: Iterable[EpisodeCursor], lanes: int, scoring: Executor
) -> Iterator[dict[str, Array]]:
    upcoming = enumerate(tracks)
    running: dict[int, EpisodeCursor] = {}
    finished: dict[int, dict[str, Array]] = {}
    due = 0
    while True:
        # Short episodes that finish behind a long one have to be kept until it is done.
        if len(finished) < _MOST_OVERTAKERS:
            running |= dict(islice(upcoming, lanes - len(running)))
        if not running:
            return
        if ended := [index for index, track in running.items() if track.waiting() is None]:
            finished |= {index: running.pop(index).results() for index in ended}
            while due in finished:
                yield finished.pop(due)
                due += 1
        else:
            _run_block(step, list(running.values()), scoring)


def _run_block(step: StepFunction, tracks: list[EpisodeCursor], scoring: Executor) -> None:
    waiting = [steps for track in tracks if (steps := track.waiting()) is not None]
    length, dtype = min(_BLOCK_ROWS, *map(len, waiting)), waiting[0].dtype
    # As bytes, because NumPy copies structured arrays field by field.
    block = np.stack([steps[:length].view(np.uint8).reshape(length, -1) for steps in waiting], axis=1)
    states, rows = np.stack([track.state for track in tracks]), np.array([track.row for track in tracks])
    running = scoring.submit(_run_rows, step, states, block.view(dtype)[..., 0], rows)
    for track, steps in zip(tracks, waiting, strict=True):
        if len(steps) <= length or not running.done():
            track.read_ahead()
    states, outputs = running.result()
    stacked = {name: np.stack([results[name] for results in outputs], axis=1) for name in outputs[0]}
    for lane, track in enumerate(tracks):
        track.advance(states[lane], {name: values[lane] for name, values in stacked.items()}, length)


def _run_rows(step: StepFunction, states: Array, block: Steps, rows: Array) -> tuple[Array, list[dict[str, Array]]]:
    outputs = []
    for offset, steps in enumerate(block):
        states, results = step(states, steps, rows + offset)
        outputs.append(results)
    return states, outputs
