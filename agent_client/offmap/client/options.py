"""The keyword arguments that `connect`, `connect_async` and the wrappers share."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Literal

from offmap.errors import InputError
from offmap.protocol.halt import check_agent, check_labels
from offmap.protocol.verdict import Verdict


@dataclass(frozen=True, kw_only=True)
class Options:
    agent: str
    on_halt: Callable[[Verdict], object] | None = None
    model: str | None = None
    token: str | None = field(default=None, repr=False)
    timeout: float = 1.0
    connect_timeout: float = 5.0
    on_unreachable: Literal["halt", "continue"] = "halt"
    shadow: bool = False
    labels: Mapping[str, str] | None = None
    max_gap: float | None = None

    def __post_init__(self) -> None:
        check_agent(self.agent)
        check_labels(dict(self.labels or {}))
        if self.on_unreachable not in ("halt", "continue"):
            raise InputError(f'on_unreachable must be "halt" or "continue", not {self.on_unreachable!r}')
        if self.on_halt is not None and not callable(self.on_halt):
            raise InputError("on_halt must be a function that takes the verdict")
        _check_seconds("timeout", self.timeout)
        _check_seconds("connect_timeout", self.connect_timeout)
        if self.max_gap is not None:
            _check_seconds("max_gap", self.max_gap)


def _check_seconds(name: str, value: object) -> None:
    if not (isinstance(value, Real) and 0 < float(value) < threading.TIMEOUT_MAX):
        raise InputError(f"{name} must be a positive number of seconds, not {value!r}")
