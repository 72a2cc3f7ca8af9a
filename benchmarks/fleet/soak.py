"""The service's memory under a steady fleet, and then under agents that each come once."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

import offmap
from benchmarks.speed import load, subjects
from offmap.spaces import Steps
from tests.servers import Service


def _report(service: Service, moment: str) -> None:
    megabytes = service.metric("process_resident_memory_bytes") / 2**20
    page = len(service.http.get("/metrics").content) / 2**10
    agents, steps = service.metric("offmap_agents"), service.metric("offmap_steps_total")
    click.echo(f"{moment:>20}: {megabytes:6.1f} MB, metrics {page:3.0f} kB, {agents:4.0f} agents, {steps:.0f} steps")


def soak(service: Service, steps: Steps, agents: int, minutes: float, hz: float) -> None:
    with ThreadPoolExecutor(1) as thread:
        # The generator adds a third for warming up.
        running = thread.submit(load.run, load.StreamAgent, service.port, steps, agents, 45 * minutes, hz)
        for tenth in range(1, 11):
            time.sleep(6 * minutes)
            _report(service, f"{minutes * tenth / 10:.1f} min")
        running.result()


def churn(service: Service, steps: Steps, ids: int) -> None:
    image = steps[0]["observation"]["image"]
    body = {"observation": image.tolist(), "first": True, "last": True}
    request = service.http.build_request("POST", "/", json=body)

    def by_websocket(agent: str) -> None:
        with offmap.connect(
            service.url, agent=agent, shadow=True, timeout=60, connect_timeout=60, store=False
        ) as monitor:
            assert monitor.reset(image).kl is not None

    def by_http(agent: str) -> None:
        service.http.post(f"/v1/agents/{agent}/steps", content=request.content).raise_for_status()

    for name, visit in (("websocket", by_websocket), ("HTTP", by_http)):
        for quarter in range(4):
            with ThreadPoolExecutor(8) as threads:
                list(threads.map(visit, (f"{name}-{quarter}-{number}" for number in range(ids // 4))))
            _report(service, f"{(quarter + 1) * (ids // 4)} {name} ids")


@click.command()
@click.option("--agents", default=200)
@click.option("--minutes", default=10.0, help="0 leaves out the steady fleet.")
@click.option("--hz", default=1.0)
@click.option("--ids", default=10_000, help="Short-lived agents, for each transport.")
def main(agents: int, minutes: float, hz: float, ids: int) -> None:
    with tempfile.TemporaryDirectory() as name, Service("doorkey", folder=name) as service:
        steps = subjects.steps(Path(name))
        _report(service, "start")
        if minutes:
            soak(service, steps, agents, minutes, hz)
        churn(service, steps, ids)


if __name__ == "__main__":
    main()
