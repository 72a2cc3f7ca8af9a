"""Shadow mode."""

import time

from fastapi import APIRouter
from pydantic import Field

from offmap.protocol.halt import check_agent
from offmap_service.api.common import Name, Signed, TheService
from offmap_service.api.guard import OPERATOR
from offmap_service.stores.events import Event, Scope, Shadow

router = APIRouter(prefix="/v1/shadows", tags=["halts"], dependencies=[OPERATOR])

_LONGEST_SECONDS = 30 * 24 * 3600


class ShadowRequest(Signed):
    scope: Scope
    name: Name = Field(description="The agent's id or the model's name.")
    seconds: float = Field(ge=0, le=_LONGEST_SECONDS, description="How long from now; 0 ends it.")


@router.get("")
async def list_shadows(service: TheService) -> list[Shadow]:
    """Those that operators have set, and the connected agents that asked for it themselves."""
    own = [record.agent for record in service.fleet.records.values() if record.shadow and record.state == "connected"]
    return service.active_halts.shadows() + [Shadow.asked_by(agent) for agent in own]


@router.post("")
async def set_shadow(service: TheService, body: ShadowRequest) -> Shadow:
    """Report novelty without halting for it, for a time. Halts that stand are not lifted."""
    if body.scope == "model":
        service.served_models.find(body.name)
    else:
        check_agent(body.name)
    now = time.time()
    shadow = Shadow(scope=body.scope, name=body.name, until=now + body.seconds, by=body.by, reason=body.reason)
    await service.store_sync.commit([Event(kind="shadow", by=body.by, reason=body.reason, time=now, shadow=shadow)])
    return shadow
