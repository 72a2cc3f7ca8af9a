"""How long lists and searches take with many stored halts, and how long an agent's step waits meanwhile."""

import logging
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import click

import offmap
from benchmarks.speed import subjects
from tests.servers import Redis, Service, fill_store

SEARCHES: dict[str, dict[str, str]] = {
    "newest page": {},
    "one agent's history": {"agent": "agent-7", "with_fleet": "true"},
    "marked false, one site": {"outcome": "false", "label": "site=north"},
    "words that few have": {"q": "case 77."},
    "words that all have": {"q": "not moved"},
}


def timed(work: Callable[[], object], step: Callable[[], object]) -> tuple[float, float]:
    """Seconds for `work`, and for the longest `step` meanwhile."""
    worker, longest, start = threading.Thread(target=work), 0.0, time.perf_counter()
    worker.start()
    while worker.is_alive():
        before = time.perf_counter()
        step()
        longest = max(longest, time.perf_counter() - before)
        worker.join(0.01)
    return time.perf_counter() - start, longest


@click.command()
@click.option("--halts", default=100_000)
@click.option("--active", default=20_000, help="How many of them stand.")
@click.option("--redis", is_flag=True, help="In place of SQLite.")
def main(halts: int, active: int, redis: bool) -> None:
    logging.getLogger("offmap").setLevel(logging.ERROR)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        store = stack.enter_context(Redis(folder)).url if redis else folder / "halts.db"
        fill_store(store, halts, active)
        image = subjects.steps(folder)[0]["observation"]["image"]
        service = stack.enter_context(Service("doorkey", folder=folder, store=store))
        arm = stack.enter_context(offmap.connect(service.url, agent="arm", timeout=60, shadow=True, store=False))
        search = partial(service.get, "/v1/halts/search")
        command = [sys.executable, "-m", "offmap", "halts", "list", "--url", service.url]
        works: dict[str, Callable[[], object]] = {"first search after a start": search}
        works |= {name: partial(search, **query) for name, query in SEARCHES.items()}
        works["/metrics"] = partial(service.http.get, "/metrics")
        works["offmap halts list"] = partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
        for name, work in works.items():
            seconds, longest = timed(work, partial(arm.reset, image))
            click.echo(f"{name}: {seconds * 1e3:.0f} ms; longest step meanwhile {longest * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
