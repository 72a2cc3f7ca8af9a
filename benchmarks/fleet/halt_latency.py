"""From an operator's request to one replica until an agent on the other is stopped."""

import logging
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import click
import numpy as np

import offmap
from benchmarks.speed import subjects
from offmap.spaces import Steps
from tests.fleet.topology import AGENT_TOKEN, cluster
from tests.servers import Service

_PERIOD_SECONDS = 1 / 30


def measure(operated: Service, serving: Service, steps: Steps, target: str, trials: int) -> list[tuple[float, float]]:
    """Seconds until the agent may not act, and until `on_halt` is called though its loop is busy elsewhere."""
    stops: SimpleQueue[float] = SimpleQueue()
    options = {"token": AGENT_TOKEN, "shadow": True, "timeout": 10, "store": False}
    delays = []
    with (
        ThreadPoolExecutor(1) as operator,
        offmap.connect(serving.url, agent="arm", on_halt=lambda _: stops.put(time.perf_counter()), **options) as arm,
    ):
        for _ in range(trials):
            assert not arm.reset(steps[0]["observation"]["image"]).halted
            time.sleep(random.uniform(0, _PERIOD_SECONDS))
            start, halt = time.perf_counter(), operator.submit(operated.halt, target)
            while not arm.halted:
                time.sleep(0.0005)
            delays.append((time.perf_counter() - start, stops.get() - start))
            operated.clear(halt.result()["id"])
            arm.wait_until_cleared()
    return delays


@click.command()
@click.option("--trials", default=100)
def main(trials: int) -> None:
    logging.getLogger("offmap").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as name, cluster("doorkey", Path(name)) as rig:
        steps = subjects.steps(Path(name))
        for kind, target in (("one agent", "arm"), ("the fleet", "*")):
            delays = np.array(measure(*rig.replicas, steps, target, trials)) * 1e3
            for what, column in zip(("latched", "on_halt of a busy loop"), delays.T, strict=True):
                p50, p99, most = np.percentile(column, [50, 99, 100])
                click.echo(f"{kind}, {what}: p50 {p50:.1f} ms, p99 {p99:.1f} ms, longest {most:.1f} ms")


if __name__ == "__main__":
    main()
