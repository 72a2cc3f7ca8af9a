"""`offmap demo --stay`: a few DoorKey agents whose worlds the user breaks from the terminal."""

import sys
import threading
from contextlib import suppress
from itertools import count

from rich.console import Console

import offmap
from offmap.errors import InputError
from offmap_models.drills.playing import play
from offmap_models.lab import doorkey
from offmap_models.lab.catalog import make_policy

_SECONDS_A_STEP = 0.3
_SITES = ("north", "south")
_MENU = dict(enumerate(doorkey.NOVELTIES, 1))


class _Robot(threading.Thread):
    """Plays episodes in a world with its `novelty`, which is mended when an operator clears its halt."""

    def __init__(self, number: int, url: str, console: Console, leaving: threading.Event) -> None:
        super().__init__(name=f"robot-{number}", daemon=True)
        self.novelty: str | None = None
        self._console, self._url, self._leaving = console, url, leaving
        self._seeds = count(number * 1_000_000)
        labels = {"site": _SITES[number % len(_SITES)]}
        self.monitor = offmap.connect(url, agent=self.name, labels=labels, timeout=10, connect_timeout=30, store=False)

    def run(self) -> None:
        with self.monitor:
            while not self._leaving.is_set():
                if verdict := self._episode():
                    self._sit_out(verdict)

    def _episode(self) -> offmap.Verdict | None:
        """The verdict that halted it, if one did. A change of world ends the episode early."""
        novelty, seed = self.novelty, next(self._seeds)
        with doorkey.make(novelty) as env:
            for action, observation, _ in play(env, make_policy("shortest-path", env, seed), seed):
                verdict = self.monitor.reset(observation) if action is None else self.monitor.step(action, observation)
                if verdict.halted:
                    return verdict
                if self._leaving.wait(_SECONDS_A_STEP) or self.novelty != novelty or self.monitor.halted:
                    break
        return None

    def _sit_out(self, verdict: offmap.Verdict) -> None:
        false_alarm = " (a false alarm)" if verdict.cause == "novelty" and self.novelty is None else ""
        self._console.print(f"{self.name} is HALTED{false_alarm}: {verdict.reason}", style="red")
        self._console.print(f"  review and clear it at {self._url}/#/halt/{verdict.halt_id}")
        while not self.monitor.wait_until_cleared(_SECONDS_A_STEP):
            if self._leaving.is_set():
                return
        self.novelty = None
        self._console.print(f"{self.name} is cleared, and restarts in a mended world.", style="green")


def run_fleet(console: Console, url: str, size: int) -> None:
    leaving = threading.Event()
    robots = [_Robot(number, url, console, leaving) for number in range(1, size + 1)]
    for robot in robots:
        robot.start()
    with suppress(KeyboardInterrupt):
        _show_menu(console, url, size)
        _obey(console, robots)
    leaving.set()
    for robot in robots:
        robot.join(1)


def _show_menu(console: Console, url: str, size: int) -> None:
    console.print(f"\nOpen {url} to watch the fleet of {size}. Then break a world:\n", style="bold")
    for number, name in _MENU.items():
        console.print(f"  {number}  {name:<11} {doorkey.NOVELTIES[name].__doc__}")
    console.print('\nType a number and Enter for one robot, such as "5"; "5 all" for every robot; "q" to quit.')


def _obey(console: Console, robots: list[_Robot]) -> None:
    for line in sys.stdin:
        if line.strip().lower() in ("q", "quit"):
            return
        try:
            console.print(_break_worlds(robots, line.lower().split()))
        except InputError as error:
            console.print(str(error), style="yellow")
    # Started without a terminal, it stays up for a browser until it is interrupted.
    threading.Event().wait()


def _break_worlds(robots: list[_Robot], words: list[str]) -> str:
    by_word = {word: name for number, name in _MENU.items() for word in (str(number), name.lower())}
    if not words or words[0] not in by_word or words[1:] not in ([], ["all"]):
        raise InputError(f'Type a number from 1 to {len(_MENU)}, with or without "all", or "q" to quit.')
    if not (running := [robot for robot in robots if robot.novelty is None and not robot.monitor.halted]):
        raise InputError("Every robot is halted or in a broken world: clear a halt in the console first.")
    chosen = running if words[1:] else running[:1]
    for robot in chosen:
        robot.novelty = by_word[words[0]]
    return f"{by_word[words[0]]} for {', '.join(robot.name for robot in chosen)}, from a new episode on."
