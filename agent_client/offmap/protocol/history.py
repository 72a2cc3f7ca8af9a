"""An episode's latest steps, kept to restore its state elsewhere and as evidence for a halt."""

from collections import deque
from dataclasses import dataclass

from offmap.protocol.messages import HISTORY_STEPS, Excerpt, Reply, Restore, Source


@dataclass(slots=True)
class Entry:
    step: int
    time: float
    data: bytes
    reply: Reply | None = None
    judge: str = ""


class StepHistory:
    def __init__(self, source: Source, length: int = HISTORY_STEPS) -> None:
        self.source = source
        self.entries: deque[Entry] = deque(maxlen=max(1, min(length, HISTORY_STEPS)))
        self.judged = 0

    def note(self, entry: Entry, reply: Reply, judge: str) -> None:
        entry.reply, entry.judge = reply, judge
        self.judged = entry.step + 1

    def restore(self, judge: str, step: int) -> Restore:
        """The least that brings `judge` to its state before step number `step`."""
        entries = [entry for entry in self.entries if entry.step < step]
        checkpoints = _checkpoints(entries, judge)
        return Restore(self._excerpt(entries, checkpoints[-1] if checkpoints else None, judge, step), self.judged)

    def evidence(self) -> Excerpt | None:
        """The most steps that the latest judge can score again to the same result."""
        entries = list(self.entries)
        if not entries:
            return None
        judge = next((entry.judge for entry in reversed(entries) if entry.judge), "")
        checkpoints = [] if entries[0].step == 0 else _checkpoints(entries[:-1], judge)
        return self._excerpt(entries, checkpoints[0] if checkpoints else None, judge, 0)

    def _excerpt(self, entries: list[Entry], checkpoint: Reply | None, judge: str, end: int) -> Excerpt:
        if checkpoint:
            entries = [entry for entry in entries if entry.step > checkpoint.step]
        return Excerpt(
            source=self.source,
            judge=judge,
            step=entries[0].step if entries else end,
            row=checkpoint.row + 1 if checkpoint else 0,
            state=checkpoint.state if checkpoint else None,
            steps=[entry.data for entry in entries],
            times=[entry.time for entry in entries],
            scores=[entry.reply.scores if entry.reply and entry.judge == judge else [] for entry in entries],
        )


def _checkpoints(entries: list[Entry], judge: str) -> list[Reply]:
    return [entry.reply for entry in entries if entry.judge == judge and entry.reply and entry.reply.state]
