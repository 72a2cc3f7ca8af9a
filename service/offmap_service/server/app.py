"""The web application. It answers only inside `Service.running()`."""

from importlib.metadata import version

from fastapi_offline import FastAPIOffline
from starlette.types import ASGIApp

from offmap_service.api import agents, events, halt_lists, halts, health, models, problems, shadows
from offmap_service.api.guard import Guard
from offmap_service.api.steps import group_stream, http, stream
from offmap_service.console import routes as console
from offmap_service.replica.gauges import Gauges
from offmap_service.replica.service import Service

_MAX_BODY_BYTES = 256 << 10


def create_app(service: Service) -> ASGIApp:
    app = FastAPIOffline(
        title="offmap",
        summary="Halts a deployed RL agent when its world stops behaving as its world model predicts.",
        version=version("offmap"),
        redoc_url=None,
        redirect_slashes=False,
        max_body_size=_MAX_BODY_BYTES,
        responses=problems.RESPONSES,
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.state.service = service
    service.metrics.registry.register(Gauges(service))
    app.add_middleware(Guard, service=service)
    problems.install(app)
    for module in (http, stream, group_stream, agents, halt_lists, halts, shadows, models, events, health, console):
        app.include_router(module.router)
    return problems.with_json_413(app, service, _MAX_BODY_BYTES)
