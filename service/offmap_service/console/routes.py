"""The console's files, and the two answers that only it needs. None of this is part of the public API."""

import asyncio
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse

from offmap_service.agents.session import TRACE_COLUMNS, Session
from offmap_service.api.common import TheService, json_response
from offmap_service.api.guard import OPERATOR
from offmap_service.api.halts import HaltId
from offmap_service.console.assets import FILES, MEDIA_TYPES, content_security_policy
from offmap_service.console.incident import explain
from offmap_service.errors import Refused

router = APIRouter(include_in_schema=False)

_POLICY = content_security_policy(script="'self'", style="'self'", connect="'self'", img="'self' data:")
_HEADERS = {
    "Content-Security-Policy": f"{_POLICY}; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    # So that an upgrade never leaves a browser with a mix of old and new modules.
    "Cache-Control": "no-cache",
}
_RECENT_STEPS = 30
_STRIDE = len(TRACE_COLUMNS)
# One scene at a time, so that operators never take more than one core from the agents.
_drawing = ThreadPoolExecutor(1, "offmap-scenes")


@router.api_route("/", methods=["GET", "HEAD"])
async def page() -> Response:
    return await file("index.html")


@router.get("/console/static/{name}")
async def file(name: str) -> Response:
    if (path := FILES.get(name)) is None:
        raise Refused(404, "the console has no such file")
    return FileResponse(path, headers=_HEADERS, media_type=MEDIA_TYPES[path.suffix])


@router.get("/console/fleet", dependencies=[OPERATOR])
async def fleet(service: TheService) -> Response:
    """Polled every second, so it is leaner than /v1/agents. `revision` changes when the halts do."""
    settings, store_sync, served = service.settings, service.store_sync, service.served_models.served
    return json_response(
        {
            "replica": f"{socket.gethostname()}:{settings.port}",
            "time": time.time(),
            "revision": f"{store_sync.cursor} {len(store_sync.outbox)} {len(service.active_halts.active)}",
            "problem": store_sync.read_problem or store_sync.write_problem,
            "unguarded": [name for name, each in served.items() if each.current.first_detector.rule is None],
            "agents": [
                _agent(session, settings.silent_seconds, service.processor.in_shadow(session))
                for session in service.registry.sessions.values()
            ],
        }
    )


def _agent(session: Session, silent_seconds: float, shadow: bool) -> dict[str, Any]:
    described = {
        "id": session.agent,
        "model": session.served.name,
        "labels": session.labels,
        "status": session.status(silent_seconds),
        "shadow": shadow,
        "halt": session.held and session.held.id,
        "idle": session.idle_seconds,
    }
    if session.latest is None:
        return described
    reply, terms = session.latest
    scores = dict(zip(terms.names, reply.scores, strict=False))
    return described | {
        "step": reply.step,
        "kl": scores.get("kl"),
        "kl_bound": scores.get("kl_bound"),
        "cusum": reply.cusum,
        "threshold": terms.threshold,
        "recent": _recent_cusum(session),
    }


def _recent_cusum(session: Session) -> list[float]:
    return session.trace[-_RECENT_STEPS * _STRIDE :][TRACE_COLUMNS.index("cusum") :: _STRIDE].tolist()


@router.get("/console/scenes/{id}", dependencies=[OPERATOR])
async def scene(service: TheService, id: HaltId) -> Response:
    halt = await service.halt_manager.find(id)
    evidence = await service.halt_manager.evidence(halt)
    served = service.served_models.find(halt.model)
    return await asyncio.wrap_future(_drawing.submit(lambda: json_response(explain(halt, evidence, served))))
