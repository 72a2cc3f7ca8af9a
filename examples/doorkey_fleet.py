"""DoorKey agents that run until stopped. Now and then the first one meets a broken door, and waits for an operator."""

import itertools
import signal
import threading
from contextlib import suppress

import click

import offmap
from offmap_models.lab import doorkey
from offmap_models.lab.catalog import make_policy, play

ending = threading.Event()


def run_shift(url: str, agent: str, novelty: str | None, seeds: range, hz: float) -> None:
    with offmap.Monitored(doorkey.make(novelty), url, agent=agent, timeout=5, connect_timeout=60) as env:
        for seed in seeds:
            with suppress(offmap.Halted):
                for _ in play(env, make_policy("shortest-path", env, seed), seed):
                    if ending.wait(1 / hz):
                        return
            while not env.wait_until_cleared(0.2):
                if ending.is_set():
                    return


@click.command()
@click.option("--url", default="http://127.0.0.1:8470")
@click.option("--agents", default=4)
@click.option("--hz", default=5.0)
@click.option("--calm-episodes", default=20, help="Between two broken doors.")
def main(url: str, agents: int, hz: float, calm_episodes: int) -> None:
    def work(number: int) -> None:
        for seed in itertools.count(number * 10**9, calm_episodes):
            run_shift(url, f"doorkey-{number}", None, range(seed, seed + calm_episodes), hz)
            if number == 0 and not ending.is_set():
                run_shift(url, f"doorkey-{number}", "BrokenDoor", range(seed, seed + 1), hz)
            if ending.is_set():
                return

    # An agent that dies in mid-episode is halted, so each gets the time to close.
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, lambda *_: ending.set())
    threads = [threading.Thread(target=work, args=[number]) for number in range(agents)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


if __name__ == "__main__":
    main()
