"""What one slow or misbehaving client does to the latency of the others, on a service that this starts."""

import itertools
import multiprocessing
import os
import socket
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import click
import httpx
from websockets.exceptions import WebSocketException
from websockets.sync.client import ClientConnection, connect

from benchmarks.speed import load, subjects
from offmap.protocol import messages
from offmap.protocol.halt import new_id
from offmap.spaces import Steps
from tests.servers import Service

_STEPS_PATH = "/v1/agents/neighbour/steps"


def _stream(port: int) -> ClientConnection:
    return connect(f"ws://{load.HOST}:{port}/v1/agents/{new_id()}/stream", proxy=None, compression=None)


def _hello(stream: ClientConnection) -> None:
    stream.send(messages.encode(messages.Hello(messages.VERSION, new_id(), shadow=True)))
    stream.recv()


def trickles_a_body(port: int, steps: Steps) -> None:
    with socket.create_connection((load.HOST, port)) as connection:
        connection.sendall(
            f"POST {_STEPS_PATH} HTTP/1.1\r\nHost: {load.HOST}\r\nContent-Length: 99999\r\n\r\n".encode()
        )
        while connection.send(b" "):
            time.sleep(0.01)


def floods_without_reading(port: int, steps: Steps) -> None:
    with _stream(port) as stream:
        _hello(stream)
        for message in itertools.cycle(messages.Step(row, "model", step.tobytes()) for row, step in enumerate(steps)):
            stream.send(messages.encode(message))


def sends_largest_garbage(port: int, steps: Steps) -> None:
    with _stream(port) as stream:
        _hello(stream)
        stream.send(bytes(8 << 20))
        stream.recv()


def reconnects_without_pause(port: int, steps: Steps) -> None:
    with _stream(port) as stream:
        _hello(stream)


def posts_largest_json(port: int, steps: Steps) -> None:
    body = b'{"first": true, "observation": [' + b"[0]," * 100_000 + b"[0]]}"
    with httpx.Client(base_url=f"http://{load.HOST}:{port}", trust_env=False) as client:
        while client.post(_STEPS_PATH, content=body).is_client_error:
            pass


NEIGHBOURS = (
    trickles_a_body,
    floods_without_reading,
    sends_largest_garbage,
    reconnects_without_pause,
    posts_largest_json,
)


def _keep_doing(neighbour: int, port: int, steps: Steps) -> None:
    # A real neighbour runs on another machine, so this one should not take CPU time from the service.
    os.nice(19)
    while True:
        with suppress(OSError, WebSocketException, httpx.TransportError):
            NEIGHBOURS[neighbour](port, steps)


@click.command()
@click.option("--agents", default=50)
@click.option("--hz", default=10.0)
@click.option("--seconds", default=6.0)
def main(agents: int, hz: float, seconds: float) -> None:
    with tempfile.TemporaryDirectory() as name, Service("doorkey", folder=name) as service:
        steps = subjects.steps(Path(name))

        def measure(label: str, alone: float | None = None) -> float:
            used = service.metric("process_cpu_seconds_total")
            p99 = load.run(load.StreamAgent, service.port, steps, agents, seconds, hz)["p99_ms"]
            used = service.metric("process_cpu_seconds_total") - used
            click.echo(f"{label:25} p99 {p99:6.1f} ms, {p99 / (alone or p99):4.1f}x; service CPU {used:.1f} s")
            return p99

        alone = measure("alone")
        for index, neighbour in enumerate(NEIGHBOURS):
            process = multiprocessing.get_context("fork").Process(target=_keep_doing, args=(index, service.port, steps))
            process.start()
            try:
                measure(neighbour.__name__.replace("_", " "), alone)
                assert process.is_alive()
            finally:
                process.kill()
                process.join()
        measure("alone again", alone)


if __name__ == "__main__":
    main()
