"""Steps over plain HTTP, for agents in any language."""

import asyncio
import math
import time
import zlib
from collections.abc import Hashable
from typing import Any

import pydantic_core
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, StrictBool, ValidationError, model_validator
from starlette.requests import ClientDisconnect

from offmap.client.options import DEFAULT_MAX_GAP
from offmap.errors import InputError, NotFinite, OffmapError
from offmap.protocol.attempts import DEFAULT_MAX_FAILURES
from offmap.protocol.halt import MAX_REASON
from offmap.protocol.history import Entry
from offmap.protocol.messages import Source
from offmap.protocol.verdict import Verdict
from offmap_models.storage.model_folder import Model
from offmap_service.agents.registry import DISPLACE_SECONDS
from offmap_service.agents.session import Session
from offmap_service.api.common import json_response, service_of
from offmap_service.api.guard import AGENT
from offmap_service.api.problems import first_fault, refusal
from offmap_service.errors import Refused, status_of
from offmap_service.models.served_models import LoadedModel
from offmap_service.replica.service import Service
from offmap_service.stores.events import own_shadow

router = APIRouter(tags=["agents"])

# Parsing holds up every other agent, so a body may be only as large as the models' steps could need.
_SPARE_BYTES = 256 << 10
_SPARE_LISTS = 16_384
_BYTES_PER_NUMBER = 26
_BYTES_PER_PIXEL = 16


class StepRequest(BaseModel):
    observation: Any = Field(description="Nested lists of numbers, or an object with such a value for each key.")
    action: Any = Field(None, description="The action that led to the observation. Ignored if `first`.")
    first: bool = Field(False, description="Whether this is the observation after a reset.")
    h: Any = Field(None, description="The agent's own recurrent state: in every step of an episode, or none.")
    model: str | None = Field(None, description="Needed with `first` if the service has several models.")
    seq: int | None = Field(None, ge=0, description="Counts up by one, so that retries and gaps are noticed.")
    time: float | None = Field(None, allow_inf_nan=False, description="The sensor's clock, in seconds.")
    last: StrictBool = Field(False, description="Whether the episode ends here. It needs no `observation`.")
    max_gap: float | None = Field(
        DEFAULT_MAX_GAP,
        gt=0,
        strict=True,
        allow_inf_nan=False,
        description="Read with `first`: halt after this many seconds without a step. Null turns that off.",
    )
    instance: str | None = Field(None, max_length=64, description="Random for each process, to notice a shared id.")
    shadow: StrictBool = Field(False, description="Read with `first`: report novelty, but do not halt for it.")
    task: str | None = Field(None, max_length=MAX_REASON, description="Read with `first`: which task it attempts.")
    max_failures: int | None = Field(
        DEFAULT_MAX_FAILURES,
        ge=1,
        strict=True,
        description="Read with `first`: halt after this many failed attempts in a row. Null turns that off.",
    )
    labels: dict[str, str] = Field({}, description="Read with `first`: copied to the agent's halts.")

    @model_validator(mode="before")
    @classmethod
    def _end_needs_no_observation(cls, body: Any) -> Any:
        return {"observation": None} | body if isinstance(body, dict) and body.get("last") is True else body

    @property
    def only_ends(self) -> bool:
        return self.last and self.observation is None and self.action is None and not self.first

    @property
    def source(self) -> Source:
        return "model" if self.h is None else "agent"


class _Harmless(Refused):
    """A refusal that costs the running episode no step, such as that of a late copy."""


_BODY = {"required": True, "content": {"application/json": {"schema": StepRequest.model_json_schema()}}}


@router.post(
    "/v1/agents/{agent:path}/steps",
    response_model=Verdict,
    dependencies=[AGENT],
    openapi_extra={"requestBody": _BODY},
    max_body_size=1 << 40,  # `_receive` has the real limit, because a step that is too large must halt.
)
async def take_step(agent: str, request: Request) -> Response:
    """Score one step. A step that is refused in mid-episode also halts the agent."""
    service, body = service_of(request), bytearray()
    session = service.registry.sessions.get(agent)
    running = session is not None and session.position is not None and session.held is None
    response = await _answer(service, agent, request, body)
    if response.status_code != 200 and not running:
        # No halt waits for this answer.
        await asyncio.sleep(service.throttle.pause(len(body)))
    return response


async def _answer(service: Service, agent: str, request: Request, body: bytearray) -> Response:
    step = None
    try:
        await _receive(service, request, body)
        _check_lists(service, body)
        step = _parse(body)
        await service.registry.await_handover(agent, None)
        session = await _session(service, agent, step)
        _check_instance(session, step)
    except OffmapError as error:
        return await _refuse(service, service.registry.sessions.get(agent), step, error)
    service.sockets.note(request.client, agent)
    async with session.turn:
        try:
            await service.lost_agents.before_http_step(session, step.instance)
            _check_sender(service, session, step, request.client)
            await _take(service, session, step)
        except OffmapError as error:
            return await _refuse(service, session, step, error)
        _keep_evidence(service, session)
        return json_response(session.verdict())


async def _receive(service: Service, request: Request, body: bytearray) -> None:
    limit = _body_limit(service)
    too_large = Refused(413, f"the body is too large: a step for this service has at most {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
    except ClientDisconnect:
        raise _Harmless(400, "the connection closed before the body ended") from None


def _check_lists(service: Service, body: bytearray) -> None:
    """Lists are what makes JSON slow to parse, and counting them is quick. An image has at most one for each pixel."""
    keys = [served.current.model.spaces.observations.values() for served in service.served_models.served.values()]
    limit = _SPARE_LISTS + max(sum(math.prod((key.source_shape or key.shape)[:2]) for key in each) for each in keys)
    if body.count(b"[") + body.count(b"{") > limit:
        raise Refused(413, f"the body is too large: a step for this service has at most {limit} lists and objects")


def _parse(body: bytearray) -> StepRequest:
    try:
        return StepRequest.model_validate(pydantic_core.from_json(body, allow_inf_nan=True))
    except ValidationError as error:
        raise InputError(first_fault(error.errors(include_input=False))) from None
    except ValueError as error:
        raise InputError(f"the body is not valid JSON: {error}") from None


def _body_limit(service: Service) -> int:
    def needed(model: Model) -> int:
        keys = model.spaces.observations.values()
        pixels = sum(math.prod(key.source_shape or key.shape) for key in keys if key.kind == "image")
        numbers = sum(key.width for key in keys if key.kind != "image") + model.h_size
        return pixels * _BYTES_PER_PIXEL + numbers * _BYTES_PER_NUMBER

    largest = max(needed(served.current.model) for served in service.served_models.served.values())
    return min(service.settings.max_message, _SPARE_BYTES + largest)


async def _session(service: Service, agent: str, step: StepRequest) -> Session:
    session = service.registry.sessions.get(agent)
    if session is None or session.peer is not None:
        session = service.new_session(agent, step.model, step.labels, step.shadow)
        session.sender.instance = step.instance
        before = await service.lost_agents.predecessor(session)
        if (other := service.registry.sessions.get(agent)) and other.peer is None:
            return other  # Another request has admitted it meanwhile.
        service.admit(session, before)
        await service.halt_manager.await_disk()
    return session


def _check_instance(session: Session, step: StepRequest) -> None:
    if session.sender.instance in (None, step.instance):
        return
    if not step.first or not (session.at_rest or session.idle_seconds > DISPLACE_SECONDS):
        raise _Harmless(409, f"an agent with the id {session.agent!r} is already connected")


def _check_sender(service: Service, session: Session, step: StepRequest, socket: Hashable) -> None:
    if step.first:
        session.sender.start(socket, step.instance, interrupts=not session.at_rest)
    elif step.seq is None and step.instance is None and session.sender.is_another(socket, service.sockets):
        raise Refused(409, f"two clients are sending steps with the id {session.agent!r}: give each its own id")


async def _take(service: Service, session: Session, step: StepRequest) -> None:
    if step.only_ends:
        service.processor.rest(session)
        return
    served = service.served_models.find(step.model or session.served.name)
    if step.first:
        service.check_options(session.agent, served, step.labels, step.shadow)
    elif session.position is None and session.held is not None:
        session.seen = time.monotonic()
        return  # Its episode ended with an earlier process, but its halt did not.
    else:
        service.processor.position(session, step.source)
        if served is not session.served:
            raise InputError(f"this episode began with model {session.served.name}, not {served.name}")
    data = _pack(step, served.current if step.first else session.version, served.name)
    if _is_retry(session, step, checksum := zlib.crc32(data, step.first)):
        return
    if step.first:
        _keep_evidence(service, session)
        session.served, session.version = served, served.current.for_agent(session.agent)
        session.source, session.position, session.attempts.max_failures = step.source, None, step.max_failures
        if step.shadow != session.shadow:
            service.store_sync.record(own_shadow(session.agent, step.shadow))
            service.fleet.update(session, urgent=True)
        session.labels, session.shadow, session.max_gap = step.labels, step.shadow, step.max_gap
        service.registry.drop_history(session)
    await _score(service, session, data, step.task)
    session.seq, session.checksum = step.seq, checksum
    if step.last:
        service.processor.rest(session)


def _pack(step: StepRequest, version: LoadedModel, model: str) -> bytes:
    if step.action is None and not step.first and version.model.spaces.actions.low:
        raise InputError('the action is missing: only a step with "first": true has none')
    spaces, h_size = version.model.spaces, version.detector(step.source).h_size
    action = None if step.first else step.action
    packed = spaces.pack(step.observation, action, step.h, time=step.time, h_size=h_size, taker=f"model {model}")
    # A NaN is no mistake in the request: it goes on to the detector, and comes back as a halted verdict.
    if (fault := spaces.fault(packed, step.first)) and not isinstance(fault, NotFinite):
        raise fault
    return packed.tobytes()


def _is_retry(session: Session, step: StepRequest, checksum: int) -> bool:
    if step.seq is None or session.seq is None:
        return False
    if step.first:
        awaits_reset = session.held is not None and not session.held.active
        return step.seq == session.seq and checksum == session.checksum and not awaits_reset
    if step.seq == session.seq and checksum != session.checksum:
        raise Refused(409, f"seq {step.seq} was already used for another step")
    if step.seq < session.seq:
        raise _Harmless(409, f"seq {step.seq} is out of date: seq {session.seq} has been scored")
    if step.seq > session.seq + 1:
        raise Refused(409, f"steps are missing: got seq {step.seq}, but seq {session.seq + 1} is next")
    return step.seq == session.seq


async def _score(service: Service, session: Session, data: bytes, task: str | None) -> None:
    source, number = session.source, session.position.step if session.position else 0
    detector = session.version.detector(source)
    largest = Entry(number, 0, data, scores=[0] * len(detector.names), state=detector.initial_state().tobytes())
    history = service.registry.history(session, largest.size)
    if not number:
        history.task = task
    if number and source in session.served.current.detectors and service.processor.should_move(session, first=False):
        session.version, history.judged = session.served.current.for_agent(session.agent), number
        await service.processor.restore(session, history.restore(session.version.terms[source].judge, number))
    entry = Entry(number, time.time(), data)
    reply = await service.processor.step(session, number, source, data, task)
    history.add(entry)
    history.note(entry, reply, session.version.terms[source].judge)


async def _refuse(service: Service, session: Session | None, step: StepRequest | None, error: OffmapError) -> Response:
    if session is None or session.peer is not None:
        return refusal(service, status_of(error), str(error))
    first = step is not None and step.first
    is_nan = isinstance(error, NotFinite)
    if is_nan and first:
        session.rearm()
    if not isinstance(error, _Harmless):
        await service.processor.refuse(session, error, halt=is_nan or (session.position is not None and not first))
    _keep_evidence(service, session)
    if session.latest is None and session.history is None:
        service.registry.remove(session)
    held = session.held
    return refusal(service, status_of(error), str(error), halted=held is not None, halt_id=held and held.id)


def _keep_evidence(service: Service, session: Session) -> None:
    reports, session.reports = session.reports, []
    standing = service.active_halts.standing(session.agent) if session.held else []
    for halt in (*reports, *standing):
        wanted = halt.agent == session.agent and not halt.evidence and halt.id not in session.evidenced
        if wanted and session.history and (excerpt := session.history.evidence(halt.finding)):
            service.halt_manager.evidence_keeper.keep(session, halt, excerpt)
