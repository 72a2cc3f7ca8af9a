"""The audit trail, as a list and as a stream."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated

import msgspec
from fastapi import APIRouter, Depends, Header, Query, Response
from fastapi.sse import EventSourceResponse, ServerSentEvent

from offmap_service.api.common import TheService, json_response
from offmap_service.api.guard import OPERATOR
from offmap_service.errors import Unavailable
from offmap_service.stores.events import Event

router = APIRouter(prefix="/v1", tags=["halts"], dependencies=[OPERATOR])

MAX_LISTENERS = 64
_CURSOR = r"^[0-9]{1,18}(-[0-9]{1,18})?$"
_BATCH = 256


@router.get("/audit", response_model=list[Event])
async def audit(service: TheService, limit: Annotated[int, Query(ge=1, le=10_000)] = 1000) -> Response:
    """Who did what, and why. Newest first."""
    return json_response(await service.store_sync.ask(service.store_sync.store.latest_events, limit))


async def _listener(
    service: TheService,
    after: Annotated[str | None, Query(pattern=_CURSOR, description="An event's id; 0 for all.")] = None,
    last_event_id: Annotated[str | None, Header(pattern=_CURSOR)] = None,
) -> AsyncIterator[str]:
    """Counts the listener, and gives the id after which its stream starts."""
    if service.listeners >= MAX_LISTENERS:
        raise Unavailable(f"a replica streams events to at most {MAX_LISTENERS} listeners")
    service.listeners += 1
    try:
        yield last_event_id or after or service.store_sync.cursor
    finally:
        service.listeners -= 1


@router.get("/events", response_class=EventSourceResponse)
async def events(service: TheService, cursor: Annotated[str, Depends(_listener)]) -> AsyncIterator[ServerSentEvent]:
    """The same events as they happen, on any replica. Without an id to resume from, it starts now."""
    sync = service.store_sync
    # So that a listener that has seen no event yet also has an id to resume from.
    yield ServerSentEvent(id=cursor, comment="connected")
    while not service.closing:
        news = sync.news
        with suppress(Unavailable):
            if _order(cursor) > _order(sync.cursor):
                latest = await sync.ask(sync.store.latest_events, 1)
                # An id that the store has not reached yet comes from a store that has been replaced.
                cursor = cursor if latest and _order(latest[0].id) >= _order(cursor) else "0"
            while batch := await sync.ask(sync.store.events, cursor, _BATCH):
                cursor = batch[-1].id
                for event in batch:
                    yield ServerSentEvent(id=event.id, event=event.kind, raw_data=msgspec.json.encode(event).decode())
        await news.wait()


def _order(event_id: str) -> list[int]:
    return [int(part) for part in event_id.split("-")]
