"""Listing, raising, confirming and clearing halts."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Literal, TypeAlias

from fastapi import APIRouter, Path, Query, Response
from pydantic import BaseModel, Field

from offmap.protocol.halt import FLEET, Cause, Halt
from offmap_service.api.common import Body, Name, Signed, TheService, json_response
from offmap_service.api.guard import AGENT, OPERATOR
from offmap_service.errors import Refused, Unavailable
from offmap_service.replica.service import Service
from offmap_service.stores.base import KEPT_CLEARED

router = APIRouter(prefix="/v1/halts", tags=["halts"])

MAX_CLEARED_AT_ONCE = 5000
_STORE_SECONDS = 1.0

HaltId: TypeAlias = Annotated[str, Path(max_length=64)]


class Filter(BaseModel):
    active: bool | None = None
    agent: str | None = None
    cause: Cause | None = None
    model: str | None = None
    label: list[Annotated[str, Field(pattern="=")]] = Field([], description="NAME=VALUE; may be repeated.")
    limit: int = Field(1000, ge=1, le=KEPT_CLEARED, description="Of cleared halts; active ones are all listed.")

    def admits(self, halt: Halt) -> bool:
        wanted = (self.agent, halt.agent), (self.cause, halt.cause), (self.model, halt.model)
        labels = {f"{name}={value}" for name, value in halt.labels.items()}
        return all(want in (None, have) for want, have in wanted) and labels.issuperset(self.label)


class Grouping(Filter):
    by: list[Annotated[str, Field(pattern="^(cause|model|agent|label:.+)$")]] = Field(
        ["cause", "model"], description="cause, model, agent or label:NAME; may be repeated.", max_length=8
    )


@dataclass(frozen=True)
class Group:
    key: dict[str, str | None]
    count: int
    ids: list[str]


class Raising(Signed):
    agent: Name = Field(description=f'An agent id, or "{FLEET}" for the whole fleet.')


class Clearing(Signed):
    outcome: Literal["real", "false"] | None = Field(None, description="Whether the world had really changed.")


class ClearingMany(Clearing):
    ids: list[Annotated[str, Field(max_length=64)]] = Field(max_length=MAX_CLEARED_AT_ONCE)


class Confirming(Body):
    agent: Name | None = Field(None, description="The agent that has stopped; for a fleet halt.")


@router.get("", response_model=list[Halt], dependencies=[OPERATOR])
async def list_halts(service: TheService, wanted: Annotated[Filter, Query()]) -> Response:
    """Newest first. While the store is down, cleared halts are left out."""
    return json_response(await _select(service, wanted))


@router.get("/groups", dependencies=[OPERATOR])
async def group_halts(service: TheService, wanted: Annotated[Grouping, Query()]) -> list[Group]:
    """Largest group first."""
    groups: dict[tuple[str | None, ...], list[str]] = {}
    for halt in await _select(service, wanted):
        key = (halt.labels.get(by.removeprefix("label:")) if ":" in by else getattr(halt, by) for by in wanted.by)
        groups.setdefault(tuple(key), []).append(halt.id)
    listed = [Group(dict(zip(wanted.by, key, strict=True)), len(ids), ids) for key, ids in groups.items()]
    return sorted(listed, key=lambda group: -group.count)


async def _select(service: Service, wanted: Filter) -> list[Halt]:
    halts: dict[str, Halt] = {}
    if not wanted.active:
        with suppress(*[] if wanted.active is False else [Unavailable]):
            halts = {halt.id: halt for halt in await service.store_sync.ask(lambda: _cleared(service, wanted))}
    if wanted.active is not False:
        active = map(service.halt_manager.shown, filter(wanted.admits, service.active_halts.active.values()))
        halts = {halt.id: halt for halt in active} | halts
    return sorted(halts.values(), key=lambda halt: -halt.time)


def _cleared(service: Service, wanted: Filter) -> list[Halt]:
    narrowed = wanted.agent or wanted.cause or wanted.model or wanted.label
    halts = service.store_sync.store.cleared(KEPT_CLEARED if narrowed else wanted.limit)
    return [halt for halt in halts if wanted.admits(halt)][: wanted.limit]


@router.post(
    "",
    response_model=Halt,
    dependencies=[OPERATOR],
    responses={202: {"model": Halt, "description": "The store is down: so far, only this replica has the halt."}},
)
async def raise_halt(service: TheService, body: Raising) -> Response:
    session = service.registry.sessions.get(body.agent)
    halt = Halt(
        agent=body.agent,
        cause="operator",
        reason=body.reason,
        by=body.by,
        step=session.verdict().step if session else None,
        model=session.served.name if session else None,
        labels=session.labels if session else {},
    )
    service.halt_manager.raise_halt(halt)
    stored = await service.store_sync.flush(0 if service.store_sync.read_problem else _STORE_SECONDS)
    return json_response(halt, 200 if stored else 202)


@router.post("/clear", dependencies=[OPERATOR])
async def clear_halts(service: TheService, body: ClearingMany) -> list[Halt]:
    """Clear all of these, or none if an id is unknown."""
    return await service.halt_manager.clear(body.ids, body.by, body.reason, body.outcome)


@router.get("/{id}", dependencies=[AGENT])
async def get_halt(service: TheService, id: HaltId) -> Halt:
    return service.halt_manager.shown(await service.halt_manager.find(id))


@router.post("/{id}/clear", dependencies=[OPERATOR])
async def clear_halt(service: TheService, id: HaltId, body: Clearing) -> Halt:
    """Permit the agent to restart. Clearing a halt again changes nothing."""
    return (await service.halt_manager.clear([id], body.by, body.reason, body.outcome))[0]


@router.post("/{id}/confirm", dependencies=[AGENT])
async def confirm_halt(service: TheService, id: HaltId, body: Confirming | None = None) -> Halt:
    """Report that the machine has stopped."""
    halt, agent = await service.halt_manager.find(id), body.agent if body else None
    if agent and halt.agent not in (agent, FLEET):
        raise Refused(409, f"halt {halt.id} is for agent {halt.agent!r}, not {agent!r}")
    service.halt_manager.confirm(halt, agent)
    if service.store_sync.store.local:
        await service.store_sync.flush(_STORE_SECONDS)
    return await get_halt(service, id)


@router.get(
    "/{id}/evidence",
    dependencies=[OPERATOR],
    response_class=Response,
    responses={200: {"content": {"application/octet-stream": {}}, "description": "An episode file (.npz)."}},
)
async def get_evidence(service: TheService, id: HaltId) -> Response:
    """The steps that led to the halt, which `offmap replay` scores to the same result."""
    halt = await service.halt_manager.find(id)
    data = await service.halt_manager.evidence(halt)
    disposition = f'attachment; filename="halt-{halt.id}.npz"'
    return Response(data, media_type="application/octet-stream", headers={"Content-Disposition": disposition})
