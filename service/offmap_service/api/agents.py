"""The agents of all replicas, lost ones included."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from offmap.protocol.halt import Halt, take_over_of
from offmap.protocol.verdict import Verdict, finite, under
from offmap_service.agents.session import TRACE_COLUMNS, Session, Status
from offmap_service.api.common import Name, Signed, TheService, json_response
from offmap_service.api.guard import OPERATOR
from offmap_service.errors import Refused
from offmap_service.halts.take_over import new_take_over
from offmap_service.halts.views import HaltView
from offmap_service.replica.service import Service
from offmap_service.state.halt_index import Search
from offmap_service.stores.events import raised
from offmap_service.stores.fleet import AgentRecord, Reading

router = APIRouter(prefix="/v1/agents", tags=["agents"], dependencies=[OPERATOR])

_ROWS_AT_ONCE = 200
_LATEST_HALTS = 16


@dataclass(frozen=True, kw_only=True)
class Agent(Verdict):
    """An agent and its latest verdict. Only its own replica (`here`) has its scores.

    `nearness` runs from 0 for a nominal step to 1 for a halt, and `nearness_peak` is its highest in the last minute.
    """

    id: str
    agent: str
    model: str
    labels: dict[str, str]
    transport: Literal["websocket", "http"]
    status: Status
    shadow: bool
    own_shadow: bool
    confirmed: bool
    idle_seconds: float
    last_seen: float
    replica: str
    here: bool
    nearness: float | None
    nearness_peak: float | None


@dataclass(frozen=True)
class Trace:
    """An agent's last 200 steps, across episodes."""

    time: list[float]
    step: list[int]
    kl: list[float | None]
    kl_bound: list[float | None]
    cusum: list[float | None]
    nearness: list[float | None]
    threshold: float | None


class DismissRequest(Signed):
    agents: list[Name] = Field(max_length=5000)


@router.get("", response_model=list[Agent])
async def list_agents(service: TheService) -> Response:
    agents = []
    for count, row in enumerate(agent_rows(service), 1):
        agents.append(_with_verdict(service, row))
        if count % _ROWS_AT_ONCE == 0:
            await asyncio.sleep(0)
    return json_response(agents)


@router.post("/dismiss")
async def dismiss_agents(service: TheService, body: DismissRequest) -> dict[str, list[str]]:
    """Take lost agents off the list. Their halts stay, and agents that are not lost are skipped."""
    return {"dismissed": await service.lost_agents.dismiss(body.agents, body.by, body.reason)}


@router.post("/{agent:path}/take-over", response_model=HaltView)
async def take_over(service: TheService, agent: str, body: Signed) -> Response:
    """Let a person drive the agent while its policy stays refused. Clearing the halt that this returns ends it."""
    known = await service.fleet.look_up(agent) or await _latest_halt(service, agent)
    halt = new_take_over(agent, known, service.active_halts.standing(agent), body.by, body.reason)
    # It lets a machine move, so it takes effect only once it is written.
    [halt] = await service.store_sync.commit([raised(halt)])
    return json_response(await service.halt_views.of(halt))


async def _latest_halt(service: Service, agent: str) -> Halt | None:
    """Or report. One that has no model was ordered for a name that never connected."""
    ids, _ = await service.halt_index.page(Search(kind=(), agent=agent), _LATEST_HALTS, None)
    halts = [await service.store_sync.find(halt_id) for halt_id in ids]
    return next((halt for halt in halts if halt and halt.model), None)


@router.get("/{agent:path}/trace", response_model=Trace)
async def trace(service: TheService, agent: str) -> Response:
    if (session := service.registry.sessions.get(agent)) is None:
        raise Refused(404, f"agent {agent!r} is not on this replica")
    columns = {name: [finite(value) for value in session.traced(name)] for name in TRACE_COLUMNS}
    steps = [int(step) for step in session.traced("step")]
    return json_response({**columns, "step": steps, "threshold": session.verdict().threshold})


def agent_rows(service: Service) -> list[dict[str, Any]]:
    """Every agent without its scores, from memory."""
    silent = service.settings.silent_seconds
    here = [_row(service, each, each.reading(silent), each.held) for each in service.registry.sessions.values()]
    return here + [_row_elsewhere(service, record) for record in service.fleet.absent()]


def _row_elsewhere(service: Service, record: AgentRecord) -> dict[str, Any]:
    standing = service.active_halts.standing(record.agent)
    held = next(iter(standing), None)
    reading = service.fleet.reading(record) or Reading("ok", record.step, None, None, service.fleet.last_seen(record))
    if record.state != "connected":
        status = "reconnecting" if record.state == "away" and record.sent_away else "lost"
    elif held:
        status = "taken_over" if take_over_of(standing) else "halted"
    else:
        status = "cleared" if reading.status in ("halted", "taken_over") else reading.status
    return _row(service, record, reading._replace(status=status), held)


def _row(service: Service, agent: Session | AgentRecord, reading: Reading, held: Halt | None) -> dict[str, Any]:
    return {
        "id": agent.agent,
        "model": agent.model,
        "labels": agent.labels,
        "transport": "http" if agent.instance is None else "websocket",
        "status": reading.status,
        "shadow": agent.shadow or service.active_halts.in_shadow(agent.agent, agent.model),
        "own_shadow": agent.shadow,
        "halt": held and held.id,
        "confirmed": held is not None and held.id in agent.confirmed,
        "idle": max(0.0, time.time() - reading.seen),
        "last_seen": reading.seen,
        "here": isinstance(agent, Session),
        "replica": service.address if isinstance(agent, Session) else agent.replica.rpartition(" ")[0],
        "step": reading.step,
        "nearness": reading.nearness,
        "nearness_peak": reading.nearness_peak,
    }


def _with_verdict(service: Service, row: dict[str, Any]) -> dict[str, Any]:
    halt_id, step, idle = row.pop("halt"), row.pop("step"), row.pop("idle")
    if session := service.registry.sessions.get(row["id"]):
        verdict = session.verdict()
    else:
        verdict = under(halt_id and service.active_halts.get(halt_id), Verdict(step=step or 0))
    return vars(verdict) | row | {"agent": row["id"], "idle_seconds": idle}
