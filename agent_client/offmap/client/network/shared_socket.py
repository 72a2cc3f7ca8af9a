"""One websocket for a vector env's agents, with one frame for all that they send together.

Everything here runs in the network thread.
"""

import asyncio
import itertools
from collections.abc import AsyncIterator

from offmap.client.network.connections import Connection, Dialer, HttpRefusal, Socket
from offmap.protocol.messages import MAX_CHANNELS, MAX_FRAME_BYTES, Item, decode_items, encode_items

_CLEAN, _DROPPED = 1000, 1006


class _Channel:
    def __init__(self, shared: "_SharedSocket", number: int) -> None:
        self._shared, self._number = shared, number
        self.inbox: asyncio.Queue[str | bytes | Exception | None] = asyncio.Queue()

    async def __aiter__(self) -> AsyncIterator[str | bytes]:
        while (frame := await self.inbox.get()) is not None:
            if isinstance(frame, Exception):
                raise frame
            yield frame

    def send(self, frame: str | bytes) -> None:
        self._shared.send(Item(self._number, text=frame) if isinstance(frame, str) else Item(self._number, frame))

    def close(self) -> None:
        self._shared.send(Item(self._number, close=_CLEAN))

    def abort(self) -> None:
        self._shared.abort(ConnectionError("the shared connection went silent"))

    def release(self) -> None:
        self._shared.release(self._number)


class _SharedSocket:
    def __init__(self, socket: Socket, dialer: Dialer) -> None:
        self._socket, self._dialer = socket, dialer
        self._channels: dict[int, _Channel] = {}
        self._numbers = itertools.count()
        self._outbox: list[Item] = []
        self.takes_more = True
        """False once it is full, or a channel has ended, since the service may be shutting down."""
        self._reader = asyncio.create_task(self._read())

    def open(self, agent: str) -> _Channel:
        number = next(self._numbers)
        self.takes_more = number + 1 < MAX_CHANNELS
        self._channels[number] = _Channel(self, number)
        self.send(Item(number, agent=agent))
        return self._channels[number]

    def send(self, item: Item) -> None:
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(item)

    def release(self, number: int) -> None:
        self.takes_more = False
        if self._channels.pop(number, None) is not None:
            self.send(Item(number, close=_DROPPED))
        if not self._channels:
            self.abort(ConnectionError())

    def abort(self, error: Exception) -> None:
        self.takes_more = False
        self._socket.abort()
        self._reader.cancel()
        while self._channels:
            self._channels.popitem()[1].inbox.put_nowait(error)

    def _flush(self) -> None:
        items, self._outbox = self._outbox, []
        for frame in encode_items(items, min(self._dialer.max_message, MAX_FRAME_BYTES)):
            self._socket.send(frame)

    async def _read(self) -> None:
        try:
            async for frame in self._socket:
                for item in decode_items(frame):
                    if channel := self._channels.get(item.channel):
                        channel.inbox.put_nowait(item.text if item.data is None else item.data)
        except Exception as error:
            self.abort(error)
        else:
            self.abort(ConnectionError("the service closed the connection"))


class SharingDialer(Dialer):
    """Gives each agent a websocket of its own where the service offers no shared one, as a replica does not."""

    _opening: asyncio.Task[_SharedSocket | None] | None = None
    _shared: _SharedSocket | None = None

    async def dial(self, agent: str) -> Connection:
        if self._shared is None or not self._shared.takes_more:
            if self._opening is None or self._opening.done():
                self._opening = asyncio.create_task(self._open_shared())
                # Nobody may be left to hear that it failed.
                self._opening.add_done_callback(lambda task: task.cancelled() or task.exception())
            self._shared = await asyncio.shield(self._opening)
        if self._shared is None:
            return await super().dial(agent)
        if not self._shared.takes_more:
            raise ConnectionError("the shared connection is full or closed")
        return self._shared.open(agent)

    async def _open_shared(self) -> _SharedSocket | None:
        try:
            return _SharedSocket(await self._open("/v1/stream"), self)
        except HttpRefusal:
            return None
