"""The client's record of its halts. It does no I/O, and any thread may use it.

Invariants:
- A halt stands until the transport says that this very id was cleared.
- From the first halt the agent is held, until `rearm` finds none standing.
- Each time the agent is held, `claim` succeeds once, so `on_halt` runs once.
"""

import threading
from collections.abc import Callable

from offmap.protocol.halt import Halt


class Latch:
    def __init__(self, on_held: Callable[[], None]) -> None:
        self._on_held = on_held
        self._changed = threading.Condition()
        self._standing: dict[str, Halt] = {}
        self._claimed = False
        self.held: Halt | None = None
        """Why the agent may not act: the oldest standing halt, else the last one cleared."""
        self.attended = False
        """Whether `on_halt` has ended; `confirmed` if it returned."""
        self.confirmed = False

    def standing(self) -> list[Halt]:
        with self._changed:
            return list(self._standing.values())

    def learn(self, halt: Halt) -> None:
        """Take in a halt that is new, or that was cleared."""
        with self._changed:
            was_free = self.held is None
            if halt.active:
                self._standing[halt.id] = halt
            else:
                self._standing.pop(halt.id, None)
            self.held = next(iter(self._standing.values()), halt)
            self._changed.notify_all()
        if was_free:
            self._on_held()

    def claim(self) -> bool:
        """Whether the caller is the one to stop the machine."""
        with self._changed:
            if self.held is None or self._claimed:
                return False
            self._claimed = True
            return True

    def attend(self, stopped: bool) -> None:
        with self._changed:
            self.attended, self.confirmed = self._claimed, self._claimed and stopped

    def rearm(self) -> bool:
        """Let the agent go, if no halt stands."""
        with self._changed:
            if not self._standing:
                self.held = None
                self._claimed = self.attended = self.confirmed = False
            return self.held is None

    def wait_until_cleared(self, timeout: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._standing, timeout)
