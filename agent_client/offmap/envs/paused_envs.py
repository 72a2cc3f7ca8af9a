"""Lets some envs of a vector env sit out a call, which neither gymnasium nor Stable-Baselines3 offers.

For the length of the call, the env or the pipe to its process is exchanged for a stand-in. The stand-in
passes on no action, ever. It answers with the env's last observation or, if told to restart it, resets it.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple


class Rest(NamedTuple):
    observation: Any
    restart: bool = False


@dataclass
class PausableEnv:
    real: Any
    rest: Rest


class ForEnv(PausableEnv):
    def reset(self, **_: Any) -> Any:
        return self.real.reset() if self.rest.restart else (self.rest.observation, {})

    def step(self, action: Any) -> Any:
        observation, info = self.reset()
        return observation, 0.0, False, False, info


class ForPipe(PausableEnv):
    reset_arguments: Any
    _command = ""

    def send(self, message: tuple[str, Any]) -> None:
        self._command = message[0]
        if self.rest.restart:
            self.real.send(("reset", self.reset_arguments))


class ForGymnasiumPipe(ForPipe):
    reset_arguments: Any = {}  # noqa: RUF012

    def recv(self) -> Any:
        result, succeeded = self.real.recv() if self.rest.restart else ((self.rest.observation, {}), True)
        if succeeded and self._command == "step":
            result = result[0], 0.0, False, False, result[1]
        return result, succeeded

    def close(self) -> None:
        self.real.close()


class ForBaselinesPipe(ForPipe):
    reset_arguments = (None, None)

    def recv(self) -> Any:
        observation, info = self.real.recv() if self.rest.restart else (self.rest.observation, {})
        return (observation, 0.0, False, {}, info) if self._command == "step" else (observation, info)


class Seats(NamedTuple):
    """The attribute in which a vector env lists its envs or their pipes."""

    owner: Any
    attribute: str
    stand_in: type[PausableEnv]

    @contextmanager
    def resting(self, rests: Mapping[int, Rest]) -> Iterator[None]:
        real = getattr(self.owner, self.attribute)
        seated = [self.stand_in(each, rests[index]) if index in rests else each for index, each in enumerate(real)]
        setattr(self.owner, self.attribute, seated)
        try:
            yield
        finally:
            # Gymnasium strikes out the pipe of a process that has failed.
            restored = [each.real if isinstance(each, PausableEnv) else each for each in seated]
            setattr(self.owner, self.attribute, type(real)(restored))
