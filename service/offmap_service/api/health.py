"""Probes, which need no token, and metrics."""

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from offmap_service.api.common import TheService, json_response
from offmap_service.api.guard import METRICS

router = APIRouter(tags=["operations"])


@router.get("/healthz")
async def healthz() -> dict[str, str]:
    """The process answers."""
    return {"status": "alive"}


@router.get("/readyz")
async def readyz(service: TheService) -> Response:
    """New agents are admitted: the models are loaded, the store can be read and no shutdown has begun."""
    if problem := service.not_ready:
        return json_response({"detail": problem}, 503)
    return json_response({"status": "ready"})


@router.get("/metrics", response_class=PlainTextResponse, dependencies=[METRICS])
async def metrics(service: TheService) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)
