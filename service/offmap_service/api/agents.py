"""The agents on this replica."""

from dataclasses import dataclass
from typing import Literal

from fastapi import APIRouter, Response

from offmap.protocol.verdict import Verdict, finite
from offmap_service.agents.session import TRACE_COLUMNS, Session, Status
from offmap_service.api.common import TheService, json_response
from offmap_service.api.guard import OPERATOR
from offmap_service.errors import Refused
from offmap_service.replica.service import Service

router = APIRouter(prefix="/v1/agents", tags=["agents"], dependencies=[OPERATOR])


@dataclass(frozen=True, kw_only=True)
class Agent(Verdict):
    """An agent and its latest verdict."""

    id: str
    agent: str
    model: str
    labels: dict[str, str]
    transport: Literal["websocket", "http"]
    status: Status
    shadow: bool
    confirmed: bool
    idle_seconds: float


@dataclass(frozen=True)
class Trace:
    """An agent's last 200 steps, across episodes."""

    time: list[float]
    step: list[int]
    kl: list[float | None]
    kl_bound: list[float | None]
    cusum: list[float | None]
    threshold: float | None


@router.get("", response_model=list[Agent])
async def list_agents(service: TheService) -> Response:
    """The agents on the replica that answers."""
    return json_response([_describe(service, session) for session in service.registry.sessions.values()])


@router.get("/{agent:path}/trace", response_model=Trace)
async def trace(service: TheService, agent: str) -> Response:
    if (session := service.registry.sessions.get(agent)) is None:
        raise Refused(404, f"agent {agent!r} is not on this replica")
    columns = {name: [finite(value) for value in session.traced(name)] for name in TRACE_COLUMNS}
    steps = [int(step) for step in session.traced("step")]
    return json_response({**columns, "step": steps, "threshold": session.verdict().threshold})


def _describe(service: Service, session: Session) -> Agent:
    return Agent(
        **session.verdict().as_dict(),
        id=session.agent,
        agent=session.agent,
        model=session.served.name,
        labels=session.labels,
        transport="http" if session.peer is None else "websocket",
        status=session.status(service.settings.silent_seconds),
        shadow=service.processor.in_shadow(session),
        confirmed=session.held is not None and session.held.id in session.confirmed,
        idle_seconds=session.idle_seconds,
    )
