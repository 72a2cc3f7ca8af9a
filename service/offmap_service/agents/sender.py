"""Notices when two HTTP clients send steps under one agent id. Their steps would mix in one episode.

`seq` or `instance` shows it for certain. Without them, the clients' sockets are all there is to go by.
"""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

_REMEMBERED_SOCKETS = 16_384


class Sockets:
    """Knows which sockets carry one agent alone. A pool's or a proxy's sockets say nothing about the sender."""

    def __init__(self) -> None:
        self._agents: OrderedDict[Hashable, str | None] = OrderedDict()

    def note(self, socket: Hashable, agent: str) -> None:
        self._agents[socket] = agent if self._agents.pop(socket, agent) == agent else None
        if len(self._agents) > _REMEMBERED_SOCKETS:
            self._agents.popitem(last=False)

    def is_private(self, socket: Hashable) -> bool:
        return self._agents.get(socket) is not None


@dataclass(slots=True)
class Sender:
    instance: str | None = None
    socket: Hashable = None
    """The one socket that has carried all of this episode, if there is one."""
    interrupted: Hashable = None
    """The same for the episode that this one cut short."""

    def start(self, socket: Hashable, instance: str | None, interrupts: bool) -> None:
        self.interrupted = self.socket if interrupts and self.socket != socket else None
        self.instance, self.socket = instance, socket

    def is_another(self, socket: Hashable, sockets: Sockets) -> bool:
        """Whether this step goes on with the episode that was cut short."""
        if socket == self.socket:
            return False
        if (
            self.socket
            and socket == self.interrupted
            and sockets.is_private(socket)
            and sockets.is_private(self.socket)
        ):
            return True
        self.socket = None
        return False
