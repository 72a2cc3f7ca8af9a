"""The audit trail, as a list and as a stream."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated

import msgspec
from fastapi import APIRouter, Header, Query, Response
from fastapi.responses import StreamingResponse

from offmap_service.api.common import TheService, json_response
from offmap_service.api.guard import OPERATOR
from offmap_service.errors import Unavailable
from offmap_service.replica.service import Service
from offmap_service.stores.events import Event

router = APIRouter(prefix="/v1", tags=["halts"], dependencies=[OPERATOR])

MAX_LISTENERS = 64
_CURSOR = r"^[0-9]{1,18}(-[0-9]{1,18})?$"
_KEEP_ALIVE_SECONDS = 10.0
_BATCH = 256
_MEDIA_TYPE = "text/event-stream"


@router.get("/audit", response_model=list[Event])
async def audit(service: TheService, limit: Annotated[int, Query(ge=1, le=10_000)] = 1000) -> Response:
    """Who raised, confirmed, cleared, shadowed and swapped what, and why. Newest first."""
    return json_response(await service.store_sync.ask(lambda: service.store_sync.store.latest_events(limit)))


@router.get("/events", response_class=Response, responses={200: {"content": {_MEDIA_TYPE: {}}}})
async def events(
    service: TheService,
    after: Annotated[str | None, Query(pattern=_CURSOR, description="An event's id; 0 for all.")] = None,
    last_event_id: Annotated[str | None, Header(pattern=_CURSOR)] = None,
) -> Response:
    """The same events as they happen, on any replica. Without an id to resume from, it starts now."""
    if service.listeners >= MAX_LISTENERS:
        raise Unavailable(f"a replica streams events to at most {MAX_LISTENERS} listeners")
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    cursor = last_event_id or after or service.store_sync.cursor
    return StreamingResponse(_stream(service, cursor), headers=headers, media_type=_MEDIA_TYPE)


async def _stream(service: Service, cursor: str) -> AsyncIterator[bytes]:
    store_sync = service.store_sync
    service.listeners += 1
    try:
        yield b": connected\n\n"
        while not service.closing:
            news = store_sync.news
            try:
                batch = await store_sync.ask(partial(store_sync.store.events, cursor, _BATCH))
            except Unavailable:
                batch = []
            if batch:
                cursor = batch[-1].id
                yield b"".join(map(_frame, batch))
                continue
            try:
                await asyncio.wait_for(news.wait(), _KEEP_ALIVE_SECONDS)
            except TimeoutError:
                yield b": still here\n\n"
    finally:
        service.listeners -= 1


def _frame(event: Event) -> bytes:
    return b"id: %s\nevent: %s\ndata: %s\n\n" % (event.id.encode(), event.kind.encode(), msgspec.json.encode(event))
