"""Timings inside one process, on one core."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed import subjects
from benchmarks.speed.plain import PlainScorer
from offmap.spaces import Steps
from offmap_models.engines.selection import open_engine
from offmap_models.lab.baselines.common import Sample
from offmap_models.lab.baselines.riqn import RIQN
from offmap_models.loading.open_model import open_model
from offmap_models.logs.episode import Episode
from offmap_models.monitoring.detector import Detector
from offmap_models.monitoring.replay import replay_with
from offmap_models.scores.graph import ScoringGraph
from offmap_models.storage.model_folder import Model
from offmap_models.training.descent.buffer import Buffer
from offmap_models.training.descent.learner import Learner
from offmap_models.worlds import families
from offmap_models.worlds.interface import TrainableWorldModel, WorldModel

BATCH = 64
_ROUNDS = 5


def microseconds(calls: dict[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """Each call's median time. They take turns, so that a drifting machine treats them alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_ROUNDS):
        for name, call in calls.items():
            call()
            end = time.perf_counter() + seconds / _ROUNDS
            while (start := time.perf_counter()) < end:
                call()
                times[name].append(time.perf_counter() - start)
    return {name: 1e6 * median(values) for name, values in times.items()}


def detector_call(detector: Detector, steps: Steps, batch: int, row: int = 0) -> Callable[[], None]:
    """Each agent is at another place in the episode, and moves on with every call."""
    batches = [(np.arange(batch) + offset) % len(steps) for offset in range(len(steps))]
    feeds = [(steps[rows], rows + row * (rows > 0)) for rows in batches]
    states, turn = np.tile(detector.initial_state(), (batch, 1)), 0

    def call() -> None:
        nonlocal states, turn
        states, turn = detector.step(states, *feeds[turn]).states, (turn + 1) % len(feeds)

    return call


def plain_call(plain: PlainScorer, steps: Steps) -> Callable[[], dict[str, float]]:
    row = -1

    def call() -> dict[str, float]:
        nonlocal row
        row = (row + 1) % len(steps)
        return plain.step("agent", steps["observation"]["image"][row], int(steps["action"][row, 0]) if row else None)

    return call


def largest_disagreement(detector: Detector, plain: PlainScorer, steps: Steps) -> float:
    """Over one episode: relative, or absolute below 1."""
    states, call, gaps = detector.initial_state()[None], plain_call(plain, steps), []
    for row in range(len(steps)):
        decisions, expected = detector.step(states, steps[row : row + 1], np.array([row])), call()
        states = decisions.states
        wanted = np.array([expected[name] for name in detector.names])
        gaps.append(np.abs(decisions.scores[0] - wanted) / np.maximum(1, np.abs(wanted)))
    return float(np.max(gaps))


def scorer(model: Model, scratch: Path, seconds: float, device: str = "cpu") -> dict[str, float]:
    torch.set_num_threads(1)
    detector = Detector(model, engine=open_engine(model, 0, device, threads=1))
    steps = subjects.steps(scratch)
    calls = {"plain": plain_call(PlainScorer(model, device), steps), "single": detector_call(detector, steps, 1)}
    calls |= {"batched": detector_call(detector, steps, BATCH), "late": detector_call(detector, steps, 1, row=10**6)}
    times = microseconds(calls, seconds)
    return {
        "plain_us": times["plain"],
        "single_us": times["single"],
        "single_at_row_1e6_us": times["late"],
        "batched_us": times["batched"] / BATCH,
        "single_speedup": times["plain"] / times["single"],
        "batched_speedup": times["plain"] / times["batched"] * BATCH,
        "disagreement_with_plain_on_cpu": largest_disagreement(detector, PlainScorer(model), steps),
    }


def flops(world: WorldModel) -> int:
    """The matrix products of one more step in a batch. Those that all steps share, of h_0, are folded away."""
    graph, counts = ScoringGraph(world, 0), []
    for batch in (1, 2):
        with FlopCounterMode(display=False) as counter:
            graph(*graph.example(batch).values())
        counts.append(counter.get_total_flops())
    return counts[1] - counts[0]


def arithmetic(model: Model) -> dict[str, float]:
    """The matrix products of one step, and how fast one core multiplies large matrices."""
    torch.set_num_threads(1)
    matrix = np.random.default_rng(0).random((1024, 1024), np.float32)
    tensor = torch.from_numpy(matrix)
    rate = 2 * 1024**3 / microseconds({"torch": lambda: tensor @ tensor}, 1)["torch"]
    count = flops(model.load())
    return {"mflop": count / 1e6, "core_gflops": rate / 1e3, "core_us": count / rate}


def riqn_microseconds(scratch: Path) -> float:
    """A step of the novelty benchmark's RIQN, which takes a whole episode as one batch."""
    torch.set_num_threads(1)
    spaces = open_model("doorkey").spaces
    steps = np.concatenate(list(subjects.episodes(scratch / "long", 96)[0].steps(spaces)))[:BATCH]
    sample = Sample([steps], spaces, torch.device("cpu"))
    riqn = RIQN(sample).requires_grad_(False)
    return microseconds({"riqn": lambda: riqn(sample.flatten(steps))}, 1)["riqn"] / len(steps)


def replay_rate(model: Model, episodes: list[Episode]) -> float:
    """Steps a second, with reading and decompressing the files."""
    detector, start = Detector(model), time.perf_counter()
    rows = sum(len(result.fired) for result in replay_with(detector, episodes))
    return rows / (time.perf_counter() - start)


def rate_on_replayed_steps(model: Model, scratch: Path, count: int) -> float:
    """The batched scorer's, on the steps of `replay_rate`. A random policy's are decoded twice more often."""
    detector, episodes = Detector(model), subjects.episodes(scratch / "long", 96)[:count]
    played = [np.concatenate(list(episode.steps(model.spaces))) for episode in episodes]
    whole = [steps for steps in played if len(steps) == max(map(len, played))][:BATCH]
    rows, states = np.stack(whole, 1)[: 4 * count], np.tile(detector.initial_state(), (len(whole), 1))
    start = time.perf_counter()
    for row, steps in enumerate(rows):
        states = detector.step(states, steps, np.full(len(steps), row)).states
    return rows.size / (time.perf_counter() - start)


def training_rate(size: str, scratch: Path, seconds: float, device: str = "cpu") -> float:
    """Updates a second with the preset's batch, on two cores or the GPU."""
    torch.set_num_threads(2)
    preset, spaces, rng = families.PRESETS[size], open_model("doorkey").spaces, np.random.default_rng(0)
    world = families.build(preset.family, spaces, preset.config)
    assert isinstance(world, TrainableWorldModel)
    learner = Learner(world, torch.device(device), preset.weight_decay, soap=preset.soap)
    with Buffer(subjects.short_episodes(scratch), spaces) as buffer:

        def update() -> float:
            return float(learner.update(buffer.sample(rng, preset.batch, preset.length), 1e-4)["loss"])

        for _ in range(5):
            update()
        return 1e6 / microseconds({"update": update}, seconds)["update"]
