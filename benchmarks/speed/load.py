"""A load generator. Its messages are encoded beforehand, so that it takes little CPU time from the service."""

import asyncio
import base64
import json
import re
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import uvloop
from websockets.client import ClientProtocol
from websockets.frames import CloseCode, Frame, Opcode
from websockets.protocol import State
from websockets.uri import parse_uri

from offmap.protocol import messages
from offmap.protocol.halt import new_id
from offmap.spaces import Steps

HOST = "127.0.0.1"


@dataclass
class Tally:
    """With `hz`, a step's latency counts from when it was due, so that falling behind shows."""

    hz: float | None
    latencies: list[float] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    running: bool = True


class Agent(asyncio.Protocol, ABC):
    """Plays one episode over and over, with one step in flight."""

    def __init__(self, name: str, port: int, messages: list[bytes], tally: Tally) -> None:
        self.name, self.port, self.messages, self.tally = name, port, messages, tally
        self.ready, self.closed = asyncio.Event(), asyncio.Event()
        self._row, self._due = -1, 0.0

    @staticmethod
    @abstractmethod
    def encode(steps: Steps) -> list[bytes]: ...

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.tally.running:
            self.tally.errors.append(f"{self.name} was disconnected")
        self.ready.set()
        self.closed.set()

    def begin(self, delay: float) -> None:
        self._due = time.perf_counter() + delay
        asyncio.get_running_loop().call_later(delay, self._send)

    def _send(self) -> None:
        if self.tally.running:
            # The loop's timers have a resolution of a millisecond, and may fire early.
            self._row, self._due = (self._row + 1) % len(self.messages), min(self._due, time.perf_counter())
            self.write(self.messages[self._row])

    def write(self, message: bytes) -> None:
        self.transport.write(message)

    def close(self) -> None:
        self.transport.abort()

    def answered(self) -> None:
        now = time.perf_counter()
        self.tally.latencies.append(now - self._due)
        self._due = self._due + 1 / self.tally.hz if self.tally.hz else now
        if self._due > now:
            asyncio.get_running_loop().call_later(self._due - now, self._send)
        else:
            self._send()


class StreamAgent(Agent):
    """offmap's websocket protocol, in shadow mode so that a false halt cannot end the run."""

    @staticmethod
    def encode(steps: Steps) -> list[bytes]:
        payloads = (messages.encode(messages.Step(row, "model", step.tobytes())) for row, step in enumerate(steps))
        return [Frame(Opcode.BINARY, cast(bytes, payload)).serialize(mask=True) for payload in payloads]

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._socket = ClientProtocol(parse_uri(f"ws://{HOST}:{self.port}/v1/agents/{self.name}/stream"))
        self._socket.send_request(self._socket.connect())
        self.transport.writelines(self._socket.data_to_send())

    def close(self) -> None:
        """The service halts an agent that leaves in mid-episode without a close frame."""
        if self._socket.state is State.OPEN and not self.transport.is_closing():
            self._socket.send_close(CloseCode.NORMAL_CLOSURE)
            self.transport.writelines(self._socket.data_to_send())

    def data_received(self, data: bytes) -> None:
        self._socket.receive_data(data)
        for event in self._socket.events_received():
            if not isinstance(event, Frame):
                self._socket.send_text(
                    str(messages.encode(messages.Hello(messages.VERSION, new_id(), shadow=True))).encode()
                )
            elif event.opcode is Opcode.BINARY:
                reply = messages.decode_from_service(bytes(event.data))
                if not isinstance(reply, messages.Reply) or reply.halt:
                    self.tally.errors.append(str(reply)[:200])
                self.answered()
            elif event.opcode is Opcode.TEXT:
                self.ready.set()
        for pending in self._socket.data_to_send():
            self.transport.write(pending)


class JsonAgent(Agent):
    """One keep-alive HTTP connection, with the observation as nested JSON lists."""

    @staticmethod
    def body(step: Any, row: int) -> dict[str, Any]:
        return {"observation": step["observation"]["image"].tolist(), "action": int(step["action"][0]) if row else None}

    @classmethod
    def encode(cls, steps: Steps) -> list[bytes]:
        return [json.dumps(cls.body(step, row), separators=(",", ":")).encode()[1:] for row, step in enumerate(steps)]

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._received = b""
        self.ready.set()

    def write(self, message: bytes) -> None:
        opening = f'{{"agent":"{self.name}",'
        head = f"POST /predict HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/json\r\n"
        self.transport.write(f"{head}Content-Length: {len(opening) + len(message)}\r\n\r\n{opening}".encode() + message)

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, blank, body = self._received.partition(b"\r\n\r\n")
        length = re.search(rb"content-length: (\d+)", head, re.IGNORECASE)
        if blank and length and len(body) >= int(length[1]):
            if b" 200 " not in head[:16]:
                self.tally.errors.append(self._received[:300].decode())
            self._received = b""
            self.answered()


class PackedAgent(JsonAgent):
    """The same, with the step's bytes in base64."""

    @staticmethod
    def body(step: Any, row: int) -> dict[str, Any]:
        return {"step": base64.b64encode(step.tobytes()).decode(), "row": row}


def run(
    kind: type[Agent], port: int, steps: Steps, agents: int, seconds: float, hz: float | None = None
) -> dict[str, float]:
    """Closed-loop, or at `hz` steps a second for each agent. A first third as long again is not counted."""
    return uvloop.run(_run(kind, port, kind.encode(steps), agents, seconds, Tally(hz)))


async def _wait(tally: Tally, seconds: float, answers: int) -> None:
    """Longer if a slow service needs it to answer every agent once."""
    await asyncio.sleep(seconds)
    for _ in range(1200):
        if len(tally.latencies) >= answers or tally.errors:
            return
        await asyncio.sleep(0.1)


async def _run(
    kind: type[Agent], port: int, messages: list[bytes], count: int, seconds: float, tally: Tally
) -> dict[str, float]:
    prefix = new_id()
    agents = [kind(f"load-{prefix}-{index}", port, messages, tally) for index in range(count)]
    for agent in agents:
        await asyncio.get_running_loop().create_connection(lambda agent=agent: agent, HOST, port)  # type: ignore[misc]
        await asyncio.wait_for(agent.ready.wait(), 60)
    for index, agent in enumerate(agents):
        agent.begin(index / count / (tally.hz or 100))
    await _wait(tally, seconds / 3, count)
    tally.latencies, start = [], time.perf_counter()
    await _wait(tally, seconds, count)
    latencies, elapsed, tally.running = list(tally.latencies), time.perf_counter() - start, False
    for agent in agents:
        agent.close()
    await asyncio.wait([asyncio.create_task(agent.closed.wait()) for agent in agents], timeout=10)
    if tally.errors or not latencies:
        raise RuntimeError(tally.errors[0] if tally.errors else "no step was answered")
    p50, p99 = np.percentile(latencies, [50, 99]) * 1e3
    return {"steps_per_s": len(latencies) / elapsed, "p50_ms": float(p50), "p99_ms": float(p99)}
