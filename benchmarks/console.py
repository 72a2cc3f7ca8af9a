"""The console of a service with 2,000 agents and 100,000 stored halts. It takes about four minutes.

First, how long each page waits for the service while the agents step at `--hz`. Then, what an open fleet page costs
a service that the agents keep fully busy. Chromium runs on the same machine, so its drawing is part of that cost.
"""

import resource
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, median, stdev

import click
from playwright.sync_api import Page, sync_playwright

from benchmarks.speed import load, subjects
from tests.browser import launch
from tests.servers import Service, fill_store, wait_for

# Pairs in alternating order, so that a drifting machine favours neither side.
ROUNDS = (False, True, True, False) * 2
SETTLE_SECONDS = 1
VISITS = 5
HALTS_IN_FORCE = 200
SLOWEST_REQUEST = """Math.max(...performance.getEntriesByType("resource")
    .filter((entry) => entry.initiatorType === "fetch").map((entry) => entry.duration))"""


def pages(service: Service) -> dict[str, tuple[str, str]]:
    """For each page, its address and an element that is there once it is drawn."""
    [halt] = service.get("/v1/halts/search", active=True, limit=1)["halts"]
    agent, row = service.get("/console/fleet", show="running", limit=1)["agents"][0]["id"], "tbody tr"
    return {
        "Fleet": ("#/", row),
        "Fleet, filtered": ("#/?q=load+7&sort=peak", row),
        "Agent": (f"#/agent/{agent}", ".tall"),
        "Agent's history": ("#/agent/agent-7", row),
        "Halts": ("#/halts", row),
        "Halts, by words": ("#/halts?q=joint+north+case", row),
        "Halts, by outcome": ("#/halts?outcome=false", row),
        "Halt": (f"#/halt/{halt['id']}", row),
    }


def visit(page: Page, url: str, shown: str) -> tuple[float, float]:
    """Milliseconds: the page's slowest request, and from following a link to it until it is drawn."""
    page.goto(f"{url.partition('#')[0]}#/agent/nobody")
    page.locator(".summary .notice").wait_for()
    drawn = page.evaluate(
        """async ([url, shown]) => {
            performance.clearResourceTimings();
            const start = performance.now();
            location.href = url;
            while (!document.querySelector(shown)?.checkVisibility()) {
                if (performance.now() - start > 30_000) throw new Error(`${url} does not show ${shown}`);
                await new Promise(requestAnimationFrame);
            }
            return performance.now() - start;
        }""",
        [url, shown],
    )
    # Some answers, such as the false-halt rates, are asked for once the first has come.
    time.sleep(SETTLE_SECONDS)
    return page.evaluate(SLOWEST_REQUEST), drawn


def throughput(page: Page, service: Service, is_open: bool, seconds: float) -> float:
    """Steps a second, as the service counts them."""
    page.goto(service.url if is_open else "about:blank")
    if is_open:
        page.locator("tbody tr").first.wait_for()
    time.sleep(SETTLE_SECONDS)
    before, start = service.metric("offmap_steps_total"), time.perf_counter()
    time.sleep(seconds)
    return (service.metric("offmap_steps_total") - before) / (time.perf_counter() - start)


@contextmanager
def busy_service(scratch: Path, agents: int, halts: int, hz: float | None) -> Iterator[Service]:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    fill_store(folder / "halts.db", halts, HALTS_IN_FORCE)
    with Service("doorkey", "--max-agents", agents, folder=folder) as service:
        arguments = (load.StreamAgent, service.port, subjects.steps(scratch), agents, 3600, hz)
        driver = get_context("spawn").Process(target=load.run, args=arguments, daemon=True)
        driver.start()
        try:
            wait_for(lambda: service.metric("offmap_steps_total") > 2 * agents, 300, every=1)
            yield service
        finally:
            driver.terminate()


@click.command()
@click.option("--agents", default=2000)
@click.option("--halts", default=100_000)
@click.option("--hz", default=1.0, help="Each agent's steps a second while the pages are timed.")
@click.option("--seconds", default=10.0, help="The length of a round of the throughput.")
def main(agents: int, halts: int, hz: float, seconds: float) -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    rates: dict[bool, list[float]] = {False: [], True: []}
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        page = launch(playwright).new_page()
        with busy_service(Path(scratch), agents, halts, hz) as service:
            click.echo(f"{'ms, median (worst)':20}{'slowest request':>18}{'until drawn':>18}")
            for name, (address, shown) in pages(service).items():
                times = zip(*(visit(page, f"{service.url}/{address}", shown) for _ in range(VISITS)), strict=True)
                click.echo(f"{name:20}" + "".join(f"{median(each):.0f} ({max(each):.0f})".rjust(18) for each in times))
        with busy_service(Path(scratch), agents, halts, None) as service:
            for is_open in ROUNDS:
                rates[is_open].append(throughput(page, service, is_open, seconds))
    for is_open, values in rates.items():
        click.echo(
            f"console {'open  ' if is_open else 'closed'} {fmean(values):,.0f} steps/s (sd {stdev(values):,.0f})"
        )
    click.echo(f"cost {1 - fmean(rates[True]) / fmean(rates[False]):.1%}")


if __name__ == "__main__":
    main()
