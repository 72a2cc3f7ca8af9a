"""The demo: a real service in its own process, and a DoorKey agent whose door stops opening."""

import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from minigrid.core.actions import Actions
from rich.console import Console

import offmap
from offmap.errors import OffmapError
from offmap_models.drills.playing import play
from offmap_models.lab import doorkey
from offmap_models.lab.catalog import make_policy
from offmap_service.demo.fleet import run_fleet

_SEED = 3
_SECONDS_A_STEP = 0.08
_START_SECONDS = 120
_BAR = 24


@contextmanager
def running_service(port: int) -> Iterator[str]:
    """The URL of a service with a throwaway store, untouched by the user's OFFMAP_* settings."""
    environment = {name: value for name, value in os.environ.items() if not re.match("OFFMAP_(?!CACHE$)", name)}
    with tempfile.TemporaryDirectory(prefix="offmap-demo-") as folder:
        environment["XDG_STATE_HOME"] = folder
        log = Path(folder, "service.log")
        command = [sys.executable, "-m", "offmap", "serve", "doorkey", "--port", str(port), "--store", "halts.db"]
        with log.open("w") as output:
            process = subprocess.Popen(
                [*command, "--drain-seconds", "0"], cwd=folder, env=environment, stdout=output, stderr=output
            )
        try:
            yield _wait_for_url(process, log)
        finally:
            process.terminate()
            process.wait()


def _wait_for_url(process: subprocess.Popen[bytes], log: Path) -> str:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        if found := re.search(r"serving .* at (http://[\d.]+:\d+)\D", log.read_text()):
            return found[1]
        time.sleep(0.05)
    cause = log.read_text().strip().rpartition("\n")[2].removeprefix("offmap: ")
    raise OffmapError(f"the demo's service did not start: {cause or 'it timed out'}")


def run_demo(port: int, fleet_size: int | None) -> None:
    """Two episodes of one agent or, with `fleet_size`, a fleet that runs until the user leaves."""
    console = Console(highlight=False, markup=False, soft_wrap=True)
    # The demo reports its halts in its own words.
    logging.getLogger("offmap").setLevel(logging.ERROR)
    # Unwinding, as after Ctrl-C, takes the service down too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    console.print("Starting the service with the shipped doorkey model ...")
    with running_service(port) as url:
        console.print(f"It is up, and its console is at {url}")
        if fleet_size:
            run_fleet(console, url, fleet_size)
            return
        console.print("\nThe agent fetches the key, opens the door and walks to the goal.", style="bold")
        if _episode(console, url, None):
            raise OffmapError("the demo failed: the agent was halted in a world that had not changed")
        console.print("\nThe same room, but now the door is broken: the key no longer opens it.", style="bold")
        if not _episode(console, url, "BrokenDoor"):
            raise OffmapError("the demo failed: the agent was not halted")
    console.print("\nTo see such halts in the console, and to break the world yourself: offmap demo --stay")
    console.print("To monitor your own agent, see docs/your-agent.md.")


def _episode(console: Console, url: str, novelty: str | None) -> bool:
    """Plays one episode, and says whether it was halted."""
    halts: list[offmap.Verdict] = []
    world = doorkey.make(novelty)
    with offmap.Monitored(world, url, agent="demo", on_halt=halts.append, timeout=10, store=False) as env:
        console.print(f"{'step':>4}  {'action':<8}{'kl':>8}{'kl_bound':>10}{'pp_mare':>9}{'cusum':>7}", style="dim")
        for action, _, info in play(env, make_policy("shortest-path", env, _SEED), _SEED):
            verdict = info["offmap"]
            console.print(_line(action, verdict), style="bold red" if verdict["halted"] else None)
            time.sleep(_SECONDS_A_STEP)
        if not halts:
            console.print("The agent reached the goal.", style="green")
            return False
        console.print(f"\nHALTED at step {halts[0].step}: {halts[0].reason}", style="bold red")
        try:
            env.reset()
        except offmap.Halted as halted:
            console.print(f"A reset is refused too, until an operator clears halt {halted.verdict.halt_id}.")
    return True


def _line(action: int | None, verdict: dict[str, Any]) -> str:
    name = "(reset)" if action is None else Actions(action).name
    if verdict["cusum"] is None:
        return f"{verdict['step']:>4}  {name:<8}  not scored"
    filled = round(_BAR * min(1, verdict["cusum"] / verdict["threshold"]))
    scores = "{kl:>8.2f}{kl_bound:>10.2f}{pp_mare:>9.2f}{cusum:>7.1f}".format(**verdict)
    return f"{verdict['step']:>4}  {name:<8}{scores}  {'#' * filled:.<{_BAR}}| {verdict['threshold']:.1f}"
