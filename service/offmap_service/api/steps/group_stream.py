"""Many agents on one websocket. Each has an ordinary stream, over a channel that acts as its own websocket."""

import asyncio
import logging
from contextlib import suppress

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from starlette.types import Message

from offmap.errors import InputError, OffmapError
from offmap.protocol.messages import MAX_CHANNELS, Item, decode_items, encode_items
from offmap_service.api.common import service_of
from offmap_service.api.guard import require
from offmap_service.api.steps.stream import stream

log = logging.getLogger("offmap")
router = APIRouter()

_DROPPED, _REFUSED, _FAILED = 1006, 1008, 1011
_FIRST_FRAME_SECONDS = 10.0


@router.websocket("/v1/stream")
async def group_stream(websocket: WebSocket) -> None:
    service = service_of(websocket)
    await asyncio.sleep(service.throttle.admission_pause())
    # A balancer sends each agent to its replica by the id in the path, so replicas decline. So does a wrong token,
    # which the client then hears of on a stream of its own.
    with suppress(OffmapError):
        require(websocket, "agent")
        if service.store_sync.store.local:
            await websocket.accept()
            await _Group(websocket).run()
            return
    await websocket.close()


class _Group:
    def __init__(self, websocket: WebSocket) -> None:
        self._websocket = websocket
        self._service = service_of(websocket)
        self._inboxes: dict[int, asyncio.Queue[Item]] = {}
        self._streams: set[asyncio.Task[None]] = set()
        self._outbox: list[Item] = []
        self._has_output = asyncio.Event()
        self._queued_bytes = 0
        """In both directions. No frame is read while there are too many."""

    async def run(self) -> None:
        writer, code = asyncio.create_task(self._write()), _DROPPED
        try:
            frame = await asyncio.wait_for(self._websocket.receive(), _FIRST_FRAME_SECONDS)
            while frame["type"] != "websocket.disconnect":
                for item in decode_items(frame["text"] if frame.get("bytes") is None else frame["bytes"]):
                    self._route(item)
                while self._queued_bytes > self._service.settings.max_message:  # noqa: ASYNC110
                    await asyncio.sleep(0.001)
                frame = await self._websocket.receive()
            code = frame["code"]
        except (InputError, TimeoutError) as error:
            self._service.throttle.note_empty_visit()
            with suppress(WebSocketDisconnect, RuntimeError):
                await self._websocket.close(_REFUSED, str(error).encode()[:123].decode(errors="ignore"))
        finally:
            for channel in self._inboxes:
                self._route(Item(channel, close=code))
            await asyncio.gather(*self._streams)
            writer.cancel()

    def _route(self, item: Item) -> None:
        if item.agent is None:
            if (inbox := self._inboxes.get(item.channel)) is not None:
                self._queued_bytes += item.size
                inbox.put_nowait(item)
        elif item.channel in self._inboxes or len(self._inboxes) >= MAX_CHANNELS:
            raise InputError(f"a shared stream has at most {MAX_CHANNELS} channels, each opened once")
        else:
            self._inboxes[item.channel] = asyncio.Queue()
            self._streams.add(task := asyncio.create_task(self._serve(item.channel, item.agent)))
            task.add_done_callback(self._streams.discard)

    async def _serve(self, channel: int, agent: str) -> None:
        inbox, connected = self._inboxes[channel], False

        async def receive() -> Message:
            nonlocal connected
            if not connected:
                connected = True
                return {"type": "websocket.connect"}
            item = await inbox.get()
            self._queued_bytes -= item.size
            if item.close is not None:
                return {"type": "websocket.disconnect", "code": item.close}
            return {"type": "websocket.receive", "bytes": item.data, "text": item.text or ""}

        async def send(message: Message) -> None:
            if message["type"] == "websocket.send":
                self._send(Item(channel, message.get("bytes"), message.get("text")))
            elif message["type"] == "websocket.close":
                self._send(Item(channel, close=message["code"]))
                self._route(Item(channel, close=message["code"]))

        code = 1000
        try:
            await stream(WebSocket(self._websocket.scope, receive, send), agent)
        except Exception:
            log.exception("the stream of agent %r failed", agent)
            code = _FAILED
        del self._inboxes[channel]
        while not inbox.empty():
            self._queued_bytes -= inbox.get_nowait().size
        self._send(Item(channel, close=code))

    def _send(self, item: Item) -> None:
        self._queued_bytes += item.size
        self._outbox.append(item)
        self._has_output.set()

    async def _write(self) -> None:
        while await self._has_output.wait():
            self._has_output.clear()
            items, self._outbox = self._outbox, []
            # What a departed client sent last must still be read.
            with suppress(WebSocketDisconnect, RuntimeError):
                for frame in encode_items(items):
                    await self._websocket.send_bytes(frame)
            self._queued_bytes -= sum(item.size for item in items)
