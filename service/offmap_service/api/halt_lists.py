"""Listing, searching and counting halts."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, fields, replace
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from offmap.protocol.halt import HOLDING, MAX_NAME, Cause, Kind
from offmap_service.api.common import Body, TheService, json_response
from offmap_service.api.guard import OPERATOR
from offmap_service.halts import false_halts
from offmap_service.halts.views import HaltView
from offmap_service.replica.service import Service
from offmap_service.state.halt_index import Search
from offmap_service.stores.base import KEPT_CLEARED

router = APIRouter(prefix="/v1", tags=["halts"], dependencies=[OPERATOR])

_HALTS_AT_ONCE = 100


class Filter(Body):
    kind: list[Kind] = Field(list(HOLDING), description="May repeat. Without it, reports are left out.", max_length=8)
    active: bool | None = None
    agent: str | None = None
    agent_contains: str | None = Field(None, description="Part of the agent's id, in any case.", max_length=MAX_NAME)
    with_fleet: bool = Field(False, description="With `agent`: also the fleet's halts.")
    cause: Cause | None = None
    model: str | None = None
    label: list[Annotated[str, Field(pattern="=")]] = Field([], description="NAME=VALUE; may repeat.", max_length=16)
    outcome: Literal["real", "false", "none"] | None = Field(None, description="none: cleared, but not marked.")
    since: float | None = None
    until: float | None = None
    q: str = Field("", max_length=300, description="Words to find in the id, names, labels, reasons, state or time.")
    utc_offset: int = Field(0, ge=-1440, le=1440, description="The time zone of a time in `q`, in minutes east.")

    def search(self, service: Service) -> Search:
        search = Search(**{field.name: getattr(self, field.name) for field in fields(Search)})
        # The store has the cleared halts, and the others must be listed even without it.
        return replace(search, active=True) if service.store_sync.read_problem and self.active is None else search


class ListQuery(Filter):
    limit: int = Field(1000, ge=1, le=KEPT_CLEARED, description="Of cleared halts; active ones are all listed.")


class GroupQuery(ListQuery):
    by: list[Annotated[str, Field(pattern="^(cause|model|agent|finding|label:.+)$")]] = Field(
        ["cause", "model"], description="cause, model, agent, finding or label:NAME; may repeat.", max_length=8
    )


class PageQuery(Filter):
    limit: int = Field(100, ge=1, le=1000)
    cursor: str | None = Field(None, pattern=r"^[0-9]+(\.[0-9]+)?(e-?[0-9]+)?_.+$", description="A page's `next`.")


@dataclass(frozen=True)
class Group:
    key: dict[str, str | None]
    count: int
    ids: list[str]


@dataclass(frozen=True)
class Page:
    halts: list[HaltView]
    total: int
    next: str | None


@router.get("/halts", response_model=list[HaltView])
async def list_halts(service: TheService, query: Annotated[ListQuery, Query()]) -> Response:
    """Newest first. While the store is down, cleared halts are left out."""
    ids = await service.halt_index.ids(query.search(service), query.limit)
    pieces = []
    # A few at a time, with agents' steps in between.
    for start in range(0, len(ids), _HALTS_AT_ONCE):
        if views := await service.halt_views.of_ids(ids[start : start + _HALTS_AT_ONCE]):
            pieces.append(msgspec.json.encode(views)[1:-1])
        await asyncio.sleep(0)
    return StreamingResponse(_joined(pieces), media_type="application/json")


async def _joined(pieces: list[bytes]) -> AsyncIterator[bytes]:
    yield b"["
    for number, piece in enumerate(pieces):
        yield b"," + piece if number else piece
    yield b"]"


@router.get("/halts/search", response_model=Page)
async def search_halts(service: TheService, query: Annotated[PageQuery, Query()]) -> Response:
    """One page, newest first. While the store is down, cleared halts are left out."""
    when, _, halt_id = (query.cursor or "").partition("_")
    before = (float(when), halt_id) if query.cursor else None
    ids, total = await service.halt_index.page(query.search(service), query.limit + 1, before)
    halts = await service.halt_views.of_ids(ids[: query.limit])
    following = f"{halts[-1]['time']!r}_{halts[-1]['id']}" if halts and len(ids) > query.limit else None
    return json_response({"halts": halts, "total": total, "next": following})


@router.get("/halts/groups", response_model=list[Group])
async def group_halts(service: TheService, query: Annotated[GroupQuery, Query()]) -> Response:
    """Largest group first."""
    groups = await service.halt_index.groups(query.search(service), query.limit, query.by)
    return json_response([Group(dict(zip(query.by, key, strict=True)), len(ids), ids) for key, ids in groups])


@router.get("/false-halts")
async def list_false_halts(service: TheService) -> list[false_halts.FalseHalts]:
    """For each served model: the halts that operators marked false, beside what its budget allows."""
    parts = service.fleet, service.halt_index
    return [await false_halts.measure(served, *parts) for served in service.served_models.served.values()]
