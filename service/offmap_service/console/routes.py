"""The console's files, and the answers that only it needs. None of this is part of the public API."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from difflib import get_close_matches
from typing import Annotated

from fastapi import APIRouter, Body, Query, Response
from fastapi.responses import FileResponse, HTMLResponse

from offmap.protocol.halt import HOLDING
from offmap_service.api.common import Name, TheService, json_response
from offmap_service.api.guard import OPERATOR
from offmap_service.api.halts import HaltId
from offmap_service.console.advice import advice_for
from offmap_service.console.assets import FILES, MEDIA_TYPES, PAGE, PAGE_POLICY
from offmap_service.console.evidence import draw_evidence
from offmap_service.console.fleet import FleetQuery, brief, overview
from offmap_service.console.incidents import in_same_incident, release
from offmap_service.errors import Refused

router = APIRouter(include_in_schema=False)

_HEADERS = {
    "Content-Security-Policy": f"{PAGE_POLICY}; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    # So that an upgrade never leaves a browser with a mix of old and new modules.
    "Cache-Control": "no-cache",
}
# One scene at a time, so that operators never take more than one core from the agents.
_drawing = ThreadPoolExecutor(1, "offmap-scenes")


@router.api_route("/", methods=["GET", "HEAD"])
async def page() -> Response:
    return HTMLResponse(PAGE, headers=_HEADERS)


@router.get("/console/static/{name:path}")
async def file(name: str) -> Response:
    if (path := FILES.get(name)) is None:
        raise Refused(404, "the console has no such file")
    return FileResponse(path, headers=_HEADERS, media_type=MEDIA_TYPES[path.suffix])


@router.get("/console/fleet", dependencies=[OPERATOR])
async def fleet(service: TheService, query: Annotated[FleetQuery, Query()]) -> Response:
    return json_response(await overview(service, query))


@router.get("/console/incidents/{id}", dependencies=[OPERATOR])
async def incident(service: TheService, id: HaltId) -> Response:
    halt = await service.halt_manager.find(id)
    alike = in_same_incident(halt, service.active_halts.active.values()) if halt.kind in HOLDING else []
    members = await service.halt_views.describe(alike)
    return json_response({"advice": advice_for(halt.cause, halt.finding), "members": list(map(brief, members))})


@router.get("/console/similar", dependencies=[OPERATOR])
async def similar(service: TheService, agent: Name) -> list[str]:
    """The agents that a mistyped name may have been meant for."""
    return await asyncio.to_thread(get_close_matches, agent, list(service.fleet.records))


@router.post("/console/releases", dependencies=[OPERATOR])
async def releases(service: TheService, ids: Annotated[set[str], Body(embed=True)]) -> Response:
    """Changes nothing. It is a POST because thousands of ids do not fit in an address."""
    return json_response(release(ids, service.active_halts.active.values()))


@router.get("/console/scenes/{id}", dependencies=[OPERATOR])
async def scene(service: TheService, id: HaltId, preview: bool = False) -> Response:
    halt = await service.halt_manager.find(id)
    evidence = await service.halt_manager.evidence_keeper.read(halt)
    served = service.served_models.find(halt.model)
    drawn = _drawing.submit(lambda: json_response(draw_evidence(halt, evidence, served, preview)))
    return await asyncio.wrap_future(drawn)
