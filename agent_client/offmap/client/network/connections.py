"""Opening websockets to the service. Everything here runs in the network thread."""

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Protocol
from urllib.parse import quote

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus

from offmap.client.address import authorization, service_url
from offmap.client.forks import parent_only
from offmap.client.options import Options
from offmap.errors import InputError

CLOSE_SECONDS = 2.0
_PING_SECONDS = 5.0
_MAX_REPLY_BYTES = 64 << 20


class Connection(Protocol):
    """One agent's frames, to and from the service. Iteration ends, or raises, when it is closed."""

    def __aiter__(self) -> AsyncIterator[str | bytes]: ...

    def send(self, frame: str | bytes) -> None: ...

    def close(self) -> None:
        """Send what is queued, and then a clean close."""

    def abort(self) -> None:
        """It has gone silent."""

    def release(self) -> None:
        """It is no longer read."""


class Socket:
    """A websocket whose `send` never waits."""

    def __init__(self, websocket: ClientConnection) -> None:
        self._websocket = websocket
        self._file = websocket.transport.get_extra_info("socket")
        parent_only.add(self._file)
        self._outbox: asyncio.Queue[str | bytes | None] = asyncio.Queue()
        self._writer = asyncio.create_task(self._write())

    def __aiter__(self) -> AsyncIterator[str | bytes]:
        return aiter(self._websocket)

    def send(self, frame: str | bytes) -> None:
        self._outbox.put_nowait(frame)

    def close(self) -> None:
        self._outbox.put_nowait(None)

    def abort(self) -> None:
        parent_only.discard(self._file)
        self._writer.cancel()
        self._websocket.transport.abort()

    release = abort

    async def _write(self) -> None:
        with suppress(ConnectionClosed):
            while (frame := await self._outbox.get()) is not None:
                await self._websocket.send(frame)
            await self._websocket.close()


class HttpRefusal(InputError):
    """The server answered, but not with a websocket."""


class Dialer:
    """Gives each agent a websocket of its own."""

    def __init__(self, url: str, options: Options) -> None:
        self.url = service_url(url, "http")
        self._headers = authorization(options.token)
        self._options = options
        self.max_message = 0
        """The service's limit on a frame, once a welcome has stated it."""

    async def dial(self, agent: str) -> Connection:
        return await self._open(f"/v1/agents/{quote(agent, safe='')}/stream")

    async def _open(self, path: str) -> Socket:
        try:
            websocket = await connect(
                service_url(self.url, "ws") + path,
                additional_headers=self._headers,
                compression=None,
                proxy=None,
                open_timeout=self._options.connect_timeout,
                ping_interval=_PING_SECONDS,
                ping_timeout=max(_PING_SECONDS, self._options.timeout),
                close_timeout=CLOSE_SECONDS,
                max_size=_MAX_REPLY_BYTES,
            )
        except ssl.SSLCertVerificationError as error:
            raise InputError(f"{self.url} is not trusted: {error.verify_message}") from error
        except InvalidStatus as error:
            if error.response.status_code >= 500:
                raise
            said = " ".join(bytes(error.response.body[:200]).decode(errors="replace").split())
            raise HttpRefusal(f"{self.url} answered HTTP {error.response.status_code} {said}") from error
        return Socket(websocket)
