"""The websocket transport. All links of a process share one background thread, which owns their state.

The agent's thread only hands over a step and waits on a future, so no stuck socket or name lookup can
keep it past its deadline.
"""

import asyncio
import atexit
import logging
import os
import random
import ssl
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from urllib.parse import quote

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, InvalidStatus

from offmap.client.address import authorization, service_url
from offmap.client.latch import Latch
from offmap.client.options import Options
from offmap.errors import InputError
from offmap.protocol import messages
from offmap.protocol.halt import FLEET, MAX_REASON, Halt, new_id
from offmap.protocol.history import Entry, StepHistory
from offmap.protocol.verdict import Verdict, verdict_of

log = logging.getLogger("offmap")

_FIRST_RETRY_SECONDS = 0.02
_LONGEST_RETRY_SECONDS = 0.5
_CLOSE_SECONDS = 2.0
_PING_SECONDS = 5.0
_MAX_REPLY_BYTES = 64 << 20

_starting = threading.Lock()


@cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    """Keyed by process id, because a forked child does not inherit the thread."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="offmap", daemon=True).start()
    return loop


class WebSocketTransport:
    def __init__(self, url: str, options: Options) -> None:
        self._url = service_url(url, "http")
        self._uri = f"{service_url(url, 'ws')}/v1/agents/{quote(options.agent, safe='')}/stream"
        self._headers = authorization(options.token)
        self._options = options
        self._instance = new_id()
        self.welcome: messages.Welcome | None = None
        self.problem = f"{self._url} does not answer"
        self.reachable = True
        self._opened: Future[None] = Future()
        self._socket: ClientConnection | None = None
        self._outbox: asyncio.Queue[messages.FromAgent | None] | None = None
        """Set while the service has welcomed the present connection."""
        self._tape = StepHistory("model")
        self._pending: tuple[Entry, Future[Verdict]] | None = None
        self._in_step = False
        """Whether the service's state is that after the tape's last sent step."""
        self._known: set[str] = set()
        self._confirmed: set[str] = set()
        self._evidence: dict[str, messages.Excerpt | None] = {}
        self._refusal = ""
        self._closing = False

    def open(self, latch: Latch) -> Future[None]:
        self._latch, self._process = latch, os.getpid()
        with _starting:
            self._loop = _loop_of(self._process)
        self._running = asyncio.run_coroutine_threadsafe(self._run(), self._loop)
        # A script that ends on `Halted` still owes the service its confirmation and evidence.
        atexit.register(self.close)
        return self._opened

    def submit(self, step: messages.Step, wanted: bool) -> Future[Verdict]:
        future: Future[Verdict] = Future()
        self._loop.call_soon_threadsafe(self._record, step, time.time(), future if wanted else None)
        return future

    def abandon(self) -> None:
        self.reachable = False
        self._loop.call_soon_threadsafe(self._drop)

    def sync(self) -> None:
        self._loop.call_soon_threadsafe(self._sync)

    def close(self) -> None:
        atexit.unregister(self.close)
        if self._process == os.getpid() and not self._running.done():
            with suppress(TimeoutError):
                asyncio.run_coroutine_threadsafe(self._finish(), self._loop).result(3 * _CLOSE_SECONDS)

    async def _finish(self) -> None:
        # An `unreachable` halt that is never registered would not hold the agent's next process.
        deadline = time.monotonic() + (_CLOSE_SECONDS if self.welcome and self._latch.standing() else 0)
        while self._outbox is None and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_FIRST_RETRY_SECONDS)
        self._closing = True
        if self._outbox is not None:
            self._outbox.put_nowait(None)
            await asyncio.wait([asyncio.wrap_future(self._running)], timeout=_CLOSE_SECONDS)
        self._drop()
        self._running.cancel()

    async def _run(self) -> None:
        delay = _FIRST_RETRY_SECONDS
        while True:
            started = time.monotonic()
            try:
                await self._converse()
            except InputError as error:
                self._refused(error)
            except Exception as error:
                self.problem = f"{self._url}: {str(error) or 'no answer'}"
            if self._closing or (self._opened.done() and self._opened.exception()):
                return
            lasted = time.monotonic() - started > _LONGEST_RETRY_SECONDS
            delay = _FIRST_RETRY_SECONDS if lasted else min(1.5 * delay, _LONGEST_RETRY_SECONDS)
            # Jitter keeps a fleet from returning in lockstep; the global generator is the user's.
            await asyncio.sleep(random.SystemRandom().uniform(0, delay))

    def _refused(self, error: InputError) -> None:
        if self.reachable and not self._opened.done():
            self._opened.set_exception(error)
        elif str(error) != self._refusal:
            log.warning("agent %r is refused: %s", self._options.agent, error)
        self.problem = self._refusal = str(error)

    async def _dial(self) -> ClientConnection:
        try:
            return await connect(
                self._uri,
                additional_headers=self._headers,
                compression=None,
                proxy=None,
                open_timeout=self._options.connect_timeout,
                ping_interval=_PING_SECONDS,
                ping_timeout=max(_PING_SECONDS, self._options.timeout),
                close_timeout=_CLOSE_SECONDS,
                max_size=_MAX_REPLY_BYTES,
            )
        except ssl.SSLCertVerificationError as error:
            raise InputError(f"{self._url} is not trusted: {error.verify_message}") from error
        except InvalidStatus as error:
            if error.response.status_code >= 500:
                raise
            said = " ".join(bytes(error.response.body[:200]).decode(errors="replace").split())
            raise InputError(f"{self._url} answered HTTP {error.response.status_code} {said}") from error

    async def _converse(self) -> None:
        self._socket = socket = await self._dial()
        outbox: asyncio.Queue[messages.FromAgent | None] = asyncio.Queue()
        writer = asyncio.create_task(_write(socket, outbox))
        try:
            await socket.send(messages.encode(self._hello()))
            self.problem = f"{self._url} does not answer"
            async for frame in socket:
                self._receive(messages.decode_from_service(frame), outbox)
        finally:
            self._socket = self._outbox = None
            writer.cancel()
            socket.transport.abort()

    def _hello(self) -> messages.Hello:
        options, halts = self._options, self._latch.standing()[: messages.MAX_CLAIMS]
        self._known, self._confirmed = {halt.id for halt in halts}, set()
        labels, claims = dict(options.labels or {}), [_claim(halt) for halt in halts]
        return messages.Hello(messages.VERSION, self._instance, options.model, bool(options.shadow), labels, claims)

    def _receive(self, message: messages.FromService, outbox: asyncio.Queue[messages.FromAgent | None]) -> None:
        match message:
            case messages.Reply():
                self._answer(message)
            case messages.Notice(halt):
                self._learn(halt)
            case messages.Welcome():
                self.welcome, self.reachable, self._outbox, self._in_step = message, True, outbox, False
                self._sync()
                self._send_pending()
                if not self._opened.done():
                    self._opened.set_result(None)
            case messages.Refusal(reason, retry=True):
                raise ConnectionError(reason)
            case messages.Refusal(reason):
                if self._outbox is not None and self._pending is not None:
                    self._pending[1].set_exception(InputError(reason))
                    self._pending = None
                raise InputError(reason)

    def _answer(self, reply: messages.Reply) -> None:
        pending = self._pending
        if pending is None or pending[0].step != reply.step or self.welcome is None:
            return
        self._pending, terms = None, self.welcome.terms[self._tape.source]
        self._tape.note(pending[0], reply, terms.judge)
        if reply.halt is not None:
            self._learn(reply.halt)
        pending[1].set_result(verdict_of(reply, terms))

    def _learn(self, halt: Halt) -> None:
        self._known.add(halt.id)
        self._latch.learn(halt)
        self._sync()

    def _record(self, step: messages.Step, now: float, future: Future[Verdict] | None) -> None:
        assert self.welcome is not None
        if self._pending is not None:  # Its waiter was interrupted, and its reply must not pass for this one's.
            self._drop()
        if step.step == 0 or step.source != self._tape.source:
            self._tape = StepHistory(step.source, self.welcome.max_message // (2 * len(step.data)))
        entry = Entry(step.step, now, step.data)
        self._tape.entries.append(entry)
        if future is None:
            self._in_step = False
        else:
            self._pending = entry, future
            self._send_pending()

    def _send_pending(self) -> None:
        if self._outbox is None or self._pending is None or self.welcome is None:
            return
        entry, tape = self._pending[0], self._tape
        if entry.step and not self._in_step:
            terms = self.welcome.terms.get(tape.source)
            self._outbox.put_nowait(tape.restore(terms.judge if terms else "", entry.step))
        self._outbox.put_nowait(messages.Step(entry.step, tape.source, entry.data))
        self._in_step = True

    def _drop(self) -> None:
        self._pending, self.reachable = None, False
        if self._socket is not None and self._outbox is not None:
            self._outbox = None
            self._socket.transport.abort()

    def _sync(self) -> None:
        """Tell the service what it lacks of the latch: halts, then confirmations and evidence."""
        halts = self._latch.standing()
        self._take_evidence(halts)
        if self._outbox is None:
            return
        for halt in halts:
            if halt.id not in self._known:
                self._outbox.put_nowait(_claim(halt))
            if self._latch.confirmed and halt.id not in self._confirmed:
                self._outbox.put_nowait(messages.Confirm(halt.id))
            if self._latch.attended and (excerpt := self._evidence.get(halt.id)):
                self._outbox.put_nowait(messages.Evidence(halt.id, excerpt))
                self._evidence[halt.id] = None
        self._known = {halt.id for halt in halts}
        self._confirmed = set(self._known) if self._latch.confirmed else set()

    def _take_evidence(self, halts: list[Halt]) -> None:
        """Before later steps push it off the tape, but only once the halting step has its scores."""
        wanted = {halt.id for halt in halts if halt.agent != FLEET and not halt.evidence}
        self._evidence = {halt_id: self._evidence[halt_id] for halt_id in wanted & self._evidence.keys()}
        if self._pending is None:
            self._evidence |= {halt_id: self._tape.evidence() for halt_id in wanted - self._evidence.keys()}


def _claim(halt: Halt) -> messages.Claim:
    reason = halt.reason[:MAX_REASON].encode(errors="replace").decode()
    return messages.Claim(halt.id, halt.cause, reason, halt.time, halt.step, halt.agent == FLEET, halt.finding)


async def _write(socket: ClientConnection, outbox: asyncio.Queue[messages.FromAgent | None]) -> None:
    with suppress(ConnectionClosed):
        while (message := await outbox.get()) is not None:
            await socket.send(messages.encode(message))
        await socket.close()
