"""Raising, confirming, clearing and correcting halts."""

import difflib
from dataclasses import dataclass
from typing import Annotated, TypeAlias

from fastapi import APIRouter, Path, Request, Response
from pydantic import Field

from offmap.protocol.halt import FLEET, Halt, Outcome, new_id
from offmap_service.api.common import Body, Name, Signed, TheService, json_response
from offmap_service.api.guard import AGENT, OPERATOR, is_operator
from offmap_service.errors import Refused
from offmap_service.halts.views import HaltView

router = APIRouter(prefix="/v1/halts", tags=["halts"])

MAX_CLEARED_AT_ONCE = 5000
_STORE_SECONDS = 1.0

HaltId: TypeAlias = Annotated[str, Path(max_length=64)]
HaltIds: TypeAlias = Annotated[list[Annotated[str, Field(max_length=64)]], Field(max_length=MAX_CLEARED_AT_ONCE)]


@dataclass(frozen=True, kw_only=True)
class RaisedHalt(HaltView):
    """If no such agent is known, `similar` has the known ids that may have been meant.

    `reached` is false while the store is down, unless the halt's one agent is connected to the replica that answers.
    """

    similar: list[str]
    reached: bool


class RaiseRequest(Signed):
    agent: Name = Field(description=f'An agent id, or "{FLEET}" for the whole fleet.')


class ClearRequest(Signed):
    outcome: Outcome | None = Field(None, description="Whether the world had really changed.")


class ClearManyRequest(ClearRequest):
    ids: HaltIds


class OutcomeRequest(Signed):
    outcome: Outcome | None


class OutcomesRequest(OutcomeRequest):
    ids: HaltIds


class ConfirmRequest(Body):
    agent: Name | None = Field(None, description="The agent that has stopped; for a fleet halt.")


@router.post(
    "",
    response_model=RaisedHalt,
    dependencies=[OPERATOR],
    responses={202: {"model": RaisedHalt, "description": "The store is down: so far, only this replica has the halt."}},
)
async def raise_halt(service: TheService, body: RaiseRequest) -> Response:
    """A halt for an id that is not connected stops nothing now, and holds that id when it connects."""
    fleet, sync = service.fleet, service.store_sync
    if body.agent != FLEET and body.agent not in fleet.records:
        await fleet.refresh(0.25)  # It may have just connected to another replica.
    session = service.registry.sessions.get(body.agent)
    record = session.record(fleet.replica) if session else fleet.records.get(body.agent)
    halt = Halt(
        id=service.halt_manager.fleet_halt_id() if body.agent == FLEET else new_id(),
        agent=body.agent,
        cause="operator",
        reason=body.reason,
        by=body.by,
        step=session.verdict().step if session else None,
        model=record.model if record else None,
        labels=record.labels if record else {},
    )
    service.halt_manager.raise_halt(halt)
    stored = await sync.flush(0 if sync.read_problem else _STORE_SECONDS)
    await service.backup.save()
    view = await service.halt_views.of(halt)
    similar = _similar(body.agent, list(fleet.records)) if view["presence"] == "absent" else []
    reached = stored or body.agent in service.registry.sessions
    return json_response(view | {"similar": similar, "reached": reached}, 200 if stored else 202)


def _similar(name: str, known: list[str]) -> list[str]:
    # difflib is slow, so it sees only the ids that share the most characters with the name.
    letters = set(enumerate(name)) | set(enumerate(reversed(name), 1000))
    known.sort(key=lambda each: -len(letters & (set(enumerate(each)) | set(enumerate(reversed(each), 1000)))))
    return difflib.get_close_matches(name, known[:50], cutoff=0.7)


@router.post("/clear", response_model=list[HaltView], dependencies=[OPERATOR])
async def clear_halts(service: TheService, body: ClearManyRequest) -> Response:
    """Clear all of these, or none if an id is unknown or was already cleared with another outcome.

    Among several halts, those that a person ordered are cleared without the outcome, unless all are the caller's own.
    """
    halts = await service.halt_manager.clear(body.ids, body.by, body.reason, body.outcome)
    return json_response(await service.halt_views.describe(halts))


@router.post("/outcome", response_model=list[HaltView], dependencies=[OPERATOR])
async def mark_halts(service: TheService, body: OutcomesRequest) -> Response:
    """Set the outcome of several reports or cleared halts, or of none if an id is unknown or in force."""
    halts = await service.halt_manager.mark(body.ids, body.by, body.reason, body.outcome)
    return json_response(await service.halt_views.describe(halts))


@router.get("/{id}", response_model=HaltView, dependencies=[AGENT])
async def get_halt(service: TheService, request: Request, id: HaltId) -> Response:
    """With the agent token, the lists that would name other agents are empty."""
    view = await service.halt_views.of(await service.halt_manager.find(id))
    return json_response(view if is_operator(request) else view | {"unconfirmed": [], "stopped": [], "held_by": []})


@router.post("/{id}/clear", response_model=HaltView, dependencies=[OPERATOR])
async def clear_halt(service: TheService, id: HaltId, body: ClearRequest) -> Response:
    """The agent may restart unless `held_by` lists other halts. A second clear with another outcome is a 409."""
    [halt] = await service.halt_manager.clear([id], body.by, body.reason, body.outcome)
    return json_response(await service.halt_views.of(halt))


@router.post("/{id}/outcome", response_model=HaltView, dependencies=[OPERATOR])
async def correct_outcome(service: TheService, id: HaltId, body: OutcomeRequest) -> Response:
    """Change a cleared halt's outcome. `corrections` keeps each change."""
    [halt] = await service.halt_manager.mark([id], body.by, body.reason, body.outcome)
    return json_response(await service.halt_views.of(halt))


@router.post("/{id}/confirm", response_model=HaltView, dependencies=[AGENT])
async def confirm_halt(
    service: TheService, request: Request, id: HaltId, body: ConfirmRequest | None = None
) -> Response:
    """Report that the machine has stopped."""
    halt, agent = await service.halt_manager.find(id), body.agent if body else None
    if agent and halt.agent not in (agent, FLEET):
        raise Refused(409, f"halt {halt.id} is for agent {halt.agent!r}, not {agent!r}")
    service.confirmations.confirm(halt, agent)
    if halt.agent == FLEET:
        await service.fleet.refresh()
    await service.halt_manager.await_disk()
    return await get_halt(service, request, id)


@router.get(
    "/{id}/evidence",
    dependencies=[OPERATOR],
    response_class=Response,
    responses={200: {"content": {"application/octet-stream": {}}, "description": "An episode file (.npz)."}},
)
async def get_evidence(service: TheService, id: HaltId) -> Response:
    """The steps that led to the halt, which `offmap replay` scores to the same result."""
    halt = await service.halt_manager.find(id)
    data = await service.halt_manager.evidence_keeper.read(halt)
    disposition = f'attachment; filename="halt-{halt.id}.npz"'
    return Response(data, media_type="application/octet-stream", headers={"Content-Disposition": disposition})
