"""What the routes share."""

from typing import Annotated, TypeAlias

import msgspec
from fastapi import Depends, Response
from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from starlette.requests import HTTPConnection

from offmap.protocol.halt import MAX_NAME, MAX_REASON, check_name
from offmap_service.replica.service import Service


def service_of(connection: HTTPConnection) -> Service:
    service: Service = connection.app.state.service
    return service


async def _service(connection: HTTPConnection) -> Service:
    # A dependency that is not a coroutine would be sent to a thread.
    return service_of(connection)


def _name(text: str) -> str:
    check_name(text, "it")
    return text


def _reason(text: str) -> str:
    if not text.strip():
        raise ValueError("it must not be blank")
    return text


TheService: TypeAlias = Annotated[Service, Depends(_service)]
Name: TypeAlias = Annotated[str, Field(min_length=1, max_length=MAX_NAME), AfterValidator(_name)]
Reason: TypeAlias = Annotated[str, Field(min_length=1, max_length=MAX_REASON), AfterValidator(_reason)]


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Signed(Body):
    """Who acts and why, for the audit trail."""

    by: Name
    reason: Reason


def json_response(content: object, status: int = 200) -> Response:
    """Several times faster than a response model, for the routes that are polled or called at every step."""
    return Response(msgspec.json.encode(content), status, media_type="application/json")
