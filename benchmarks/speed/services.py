"""Timings over loopback. The load generator shares the machine with the service."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil

from benchmarks.speed import load, subjects
from offmap.spaces import Steps
from offmap_models.storage.model_folder import Model
from tests.servers import free_port

_CONTROL_HZ = 30


class Running(NamedTuple):
    port: int
    process: psutil.Process
    ready_seconds: float


@contextmanager
def running(kind: str, model: Path, scratch: Path, python: Sequence[str] = (sys.executable,)) -> Iterator[Running]:
    port = free_port()
    command, ready = ["benchmarks.speed.peers", kind, str(model), str(port)], "health"
    if kind == "offmap":
        command = ["offmap", "serve", str(model), "--port", str(port), "--store", str(scratch / f"{port}.db")]
    if kind in ("offmap", "empty"):
        ready = "readyz"
    with (scratch / f"{kind}.log").open("w") as log, httpx.Client(trust_env=False) as http:
        start = time.perf_counter()
        # In a process group of its own, so that a peer's workers end with it.
        process = subprocess.Popen([*python, "-m", *command], stdout=log, stderr=log, process_group=0)
        try:
            while not _answers(http, f"http://{load.HOST}:{port}/{ready}"):
                if process.poll() is not None or time.perf_counter() - start > 120:
                    raise RuntimeError(f"the {kind} service did not start:\n{Path(log.name).read_text()}")
                time.sleep(0.03)
            yield Running(port, psutil.Process(process.pid), time.perf_counter() - start)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _answers(http: httpx.Client, url: str) -> bool:
    with suppress(httpx.TransportError):
        return http.get(url).is_success
    return False


def closed_loop(kind: str, model: Model, scratch: Path, seconds: float) -> dict[str, Any]:
    agent = {"plain": load.JsonAgent, "litserve": load.PackedAgent}.get(kind, load.StreamAgent)
    steps = subjects.steps(scratch)
    with running(kind, model.folder, scratch) as service:
        lengths = {1: seconds / 2, 20: seconds, 200: 2 * seconds}
        figures = {str(agents): load.run(agent, service.port, steps, agents, time) for agents, time in lengths.items()}
        processes = [service.process, *service.process.children(recursive=True)]
        memory = sum(process.memory_full_info().pss for process in processes)
    return figures | {"ready_s": service.ready_seconds, "memory_mb": memory / 1e6}


def fixed_rate(model: Model, scratch: Path, seconds: float, capacity: float) -> dict[str, Any]:
    """Latencies of agents at 30 Hz, and the most agents that the service keeps up with."""
    steps = subjects.steps(scratch)
    with running("offmap", model.folder, scratch) as service:
        figures: dict[str, Any] = {
            str(agents): load.run(load.StreamAgent, service.port, steps, agents, seconds, _CONTROL_HZ)
            for agents in (1, 20, 200)
            if agents <= max(1, 1.2 * capacity / _CONTROL_HZ)
        }
        return figures | {"most_agents": most_agents(service.port, steps, seconds, capacity)}


def most_agents(port: int, steps: Steps, seconds: float, capacity: float) -> int:
    """The most agents at 30 Hz whose p99 stays under one period, to within a thirtieth of `capacity` steps a second."""
    low, high = 0, int(1.1 * capacity / _CONTROL_HZ) + 1
    while high - low > max(1, capacity / _CONTROL_HZ / 30):
        agents = (low + high) // 2
        kept_up = load.run(load.StreamAgent, port, steps, agents, seconds, _CONTROL_HZ)["p99_ms"] < 1e3 / _CONTROL_HZ
        low, high = (agents, high) if kept_up else (low, agents)
    return low


def many_agents(model: Model, scratch: Path, seconds: float) -> dict[str, float]:
    """2,000 agents against 200. Memory is the service's growth over all that it holds for them, sockets included."""
    steps = subjects.steps(scratch)
    with running("offmap", model.folder, scratch) as service:
        few = load.run(load.StreamAgent, service.port, steps, 200, seconds)
        before = _peak_bytes(service.process)
        many = load.run(load.StreamAgent, service.port, steps, 2000, 2 * seconds)
        grown = _peak_bytes(service.process) - before
    return {"cost_2000_over_200": few["steps_per_s"] / many["steps_per_s"], "kb_per_agent": grown / 1800 / 1e3}


def _peak_bytes(process: psutil.Process) -> int:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


def import_milliseconds() -> float:
    """What `import offmap` and its wrapper add once gymnasium is loaded."""
    script = "import gymnasium, time; t = time.perf_counter(); import offmap; {}; print(time.perf_counter() - t)"
    command = [sys.executable, "-c", script.format("offmap.Monitored")]
    return 1e3 * min(float(subprocess.check_output(command)) for _ in range(3))
