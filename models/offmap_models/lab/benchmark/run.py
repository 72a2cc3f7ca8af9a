"""Runs suites in parallel. Each finished part is a file, so that the same command resumes."""

import logging
import multiprocessing
import re
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import TypeVar

import msgspec

from offmap.errors import InputError
from offmap.files import write_atomically
from offmap_models.lab.benchmark.playing import Counts, record, unplayed
from offmap_models.lab.benchmark.scores import SCORES_FILE
from offmap_models.lab.benchmark.scoring import Job, measure
from offmap_models.lab.benchmark.suites import Suite
from offmap_models.loading.open_model import open_model
from offmap_models.training.effort import Effort

logger = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(frozen=True)
class Plan:
    """`players` processes play episodes while `trainers` others train and score."""

    suites: Sequence[Suite]
    archs: Sequence[str]
    counts: Counts
    effort: Effort
    baseline_updates: int
    rate: float
    seed: int
    device: str
    players: int
    trainers: int
    out: Path
    model: str | None = None
    training_seeds: int = 1

    def jobs(self, suite: Suite) -> list[Job]:
        """Raises if the folders were started with other settings."""
        folder = self.out / _file_name(suite.name)
        _require_same_settings(folder, {"suite": suite, "episodes": self.counts, "seed": self.seed})
        given = open_model(self.model) if self.model else None
        archs = [f"model-{_file_name(given.name)}"] if given else self.archs
        source: dict[str, object] = {"model": given.digest} if given else {"effort": self.effort}
        jobs = []
        for arch, repeat in product(archs, range(1 if given else self.training_seeds)):
            # The baselines do not depend on the world model, so they run with its first seed alone.
            updates, seed = 0 if repeat else self.baseline_updates, self.seed + repeat
            own = folder / (f"{arch}-seed-{seed}" if repeat else arch)
            _require_same_settings(own, source | {"baseline_updates": updates, "rate": self.rate})
            settings = (self.effort, updates, self.rate, seed, self.device, folder / "episodes")
            jobs.append(Job(suite, arch, *settings, own, self.model, repeat))
        return jobs


def _file_name(name: str) -> str:
    return re.sub(r"[^\w-]", "_", name)


def _require_same_settings(folder: Path, settings: dict[str, object]) -> None:
    path, content = folder / "settings.json", msgspec.json.encode(settings)
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    elif path.read_bytes() != content:
        raise InputError(
            f"{folder} was started with other settings (see {path.name}): repeat them, or use another --out"
        )


def run(plan: Plan, say: Callable[[str], None]) -> tuple[list[Path], dict[str, BaseException]]:
    """The score files, and by name what failed. A failed suite does not stop the others."""
    jobs = {suite: plan.jobs(suite) for suite in plan.suites}
    started, failures = time.monotonic(), dict[str, BaseException]()

    def attempt(name: str, verb: str, work: Callable[[T], None], items: Iterable[T], processes: int) -> None:
        try:
            _perform(work, items, processes)
        except Exception as error:
            failures[name] = error
            expected = isinstance(error, InputError | ImportError)
            if len(jobs) > 1 or not expected:
                logger.error("%s failed: %s", name, error, exc_info=not expected)
        else:
            say(f"{time.monotonic() - started:5.0f} s  {verb} {name}")

    with ThreadPoolExecutor(plan.trainers) as trainers:
        for suite, its_jobs in jobs.items():
            if due := [job for job in its_jobs if not (job.folder / SCORES_FILE).exists()]:
                games = unplayed(suite, plan.counts, plan.seed, due[0].episodes)
                attempt(suite.name, "played", record, games, plan.players if plan.players > 1 else 0)
            for job in due if suite.name not in failures else ():
                name = f"{suite.name} ({job.folder.name})"
                if plan.trainers > 1:
                    trainers.submit(attempt, name, "scored", measure, [job], 1)
                else:
                    attempt(name, "scored", measure, [job], 0)
    paths = (job.folder / SCORES_FILE for its_jobs in jobs.values() for job in its_jobs)
    return [path for path in paths if path.exists()], failures


def _perform(work: Callable[[T], None], items: Iterable[T], processes: int) -> None:
    """In fresh processes, since neither CUDA nor a renderer survives a fork; or here, if `processes` is 0."""
    if not processes:
        for item in items:
            work(item)
        return
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(work, items, chunksize=4))
