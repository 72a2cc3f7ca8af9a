"""Who may call: tokens, and the Host and Origin checks that keep other sites' pages out."""

import hmac
from typing import Annotated, Literal
from urllib.parse import urlsplit

from fastapi import Depends, Request
from fastapi.security import HTTPBearer
from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from offmap_service.api.common import service_of
from offmap_service.api.problems import refusal
from offmap_service.errors import Refused
from offmap_service.replica.service import Service
from offmap_service.settings import is_loopback

# Probes and scrapers call by whatever address the replica has.
_PROBES = ("/healthz", "/readyz")


def is_operator(connection: HTTPConnection) -> bool:
    token = service_of(connection).settings.operator_token
    return token is None or _matches(connection.headers.get("authorization", "").partition(" ")[2], token)


def require(connection: HTTPConnection, role: Literal["agent", "operator"]) -> None:
    """An operator may do all that an agent may. Without tokens, everybody is an operator."""
    settings = service_of(connection).settings
    if settings.agent_token is None or settings.operator_token is None:
        return
    scheme, _, token = connection.headers.get("authorization", "").partition(" ")
    agent, operator = _matches(token, settings.agent_token), is_operator(connection)
    if scheme.lower() != "bearer" or not (agent or operator):
        raise Refused(401, f"the token is {'wrong' if token else 'missing'}: this needs the {role} token")
    if role == "operator" and not operator:
        raise Refused(403, "this needs the operator token, not the agent token")


def _matches(given: str, token: SecretStr) -> bool:
    return hmac.compare_digest(given.strip().encode(), token.get_secret_value().strip().encode())


_documented = Depends(HTTPBearer(auto_error=False))


async def _agent(request: Request, _: Annotated[object, _documented]) -> None:
    require(request, "agent")


async def _operator(request: Request, _: Annotated[object, _documented]) -> None:
    require(request, "operator")


async def _scraper(request: Request, _: Annotated[object, _documented]) -> None:
    """Prometheus has a token of its own, so that it need not hold one that can clear halts."""
    token = service_of(request).settings.metrics_token
    if not (token and _matches(request.headers.get("authorization", "").removeprefix("Bearer "), token)):
        require(request, "operator")


METRICS = Depends(_scraper)
AGENT = Depends(_agent)
OPERATOR = Depends(_operator)


class Guard:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        settings = service.settings
        self._app = app
        self._service = service
        self._hosts = _listed(settings.allow_hosts)
        self._origins = _listed(settings.allow_origins)
        # Beyond loopback there are tokens, which a page that rebinds its name to this address does not have.
        self._any_host = not self._hosts and not is_loopback(settings.host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        checked = scope["type"] != "lifespan" and scope["path"] not in _PROBES
        if checked and (objection := self._objection(Headers(scope=scope))):
            await refusal(self._service, 403, objection)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _objection(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            name = ""
        if not (self._any_host or is_loopback(name) or name in self._hosts):
            return f"the Host {host!r} is not this service's: add it to --allow-hosts"
        if origin and origin not in (f"http://{host}", f"https://{host}") and origin not in self._origins:
            return f"pages from the Origin {origin!r} may not call this service: add it to --allow-origins"
        return None


def _listed(text: str) -> set[str]:
    return {entry.rstrip("/") for entry in text.lower().replace(",", " ").split()}
