"""Parsing holds up every agent, so a loop of refused requests is slowed until it takes next to no time."""

import time
from collections import deque

# Some 200 times what the worst JSON costs to parse.
_SECONDS_PER_BYTE = 8e-6
_FREE_SECONDS = 8.0
_LONGEST_SECONDS = 5.0
# Short enough for an agent that reconnects meanwhile to keep its deadline.
_ADMISSION_SECONDS = 0.1
_EMPTY_VISITS = 8


class Throttle:
    def __init__(self) -> None:
        self._paid_until = -float("inf")
        self._empty_visits: deque[float] = deque(maxlen=_EMPTY_VISITS)

    def note_empty_visit(self) -> None:
        """A websocket has come and gone without a step."""
        self._empty_visits.append(time.monotonic())

    def admission_pause(self) -> float:
        """Seconds to hold back a new websocket: none, unless somebody is connecting in a loop."""
        visits = self._empty_visits
        looping = len(visits) == _EMPTY_VISITS and time.monotonic() - visits[0] < 2 * _EMPTY_VISITS * _ADMISSION_SECONDS
        return _ADMISSION_SECONDS if looping else 0.0

    def pause(self, size: int) -> float:
        """Seconds to hold back the refusal of `size` bytes: none, unless much was refused lately."""
        now, cost = time.monotonic(), min(size * _SECONDS_PER_BYTE, _LONGEST_SECONDS)
        self._paid_until = min(max(self._paid_until, now - _FREE_SECONDS) + cost, now + _LONGEST_SECONDS)
        return max(0.0, min(cost, self._paid_until - now))
