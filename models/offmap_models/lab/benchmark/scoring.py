"""Training a world model and the baselines on a suite's episodes, and scoring the other episodes with them."""

import os
import platform
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, takewhile
from pathlib import Path

import numpy as np
import torch
from torch import nn

from offmap.errors import InputError
from offmap.spaces import Array, Spaces, Steps
from offmap_models.engines.eager import torch_device
from offmap_models.engines.selection import open_engine
from offmap_models.lab.baselines.common import Rows, Sample, fitted
from offmap_models.lab.baselines.distances import FrameDifference, NearestNeighbour
from offmap_models.lab.baselines.pedm import PEDM
from offmap_models.lab.baselines.riqn import RIQN
from offmap_models.lab.benchmark.playing import CALIBRATION, NOMINAL, NOVEL_COLUMN, TRAINING
from offmap_models.lab.benchmark.scores import SCORES_FILE, SCORES_FORMAT, Facts, Scored, Scores, storable
from offmap_models.lab.benchmark.suites import Suite
from offmap_models.loading.open_model import open_model
from offmap_models.logs.episode import Episode
from offmap_models.logs.formats import find_episodes
from offmap_models.monitoring.episode_batches import BATCH_EPISODES, EpisodeCursor, run_batched
from offmap_models.scores.scorer import Scorer
from offmap_models.storage.model_folder import Model
from offmap_models.training.cross_fitting import cross_fit
from offmap_models.training.effort import Effort
from offmap_models.training.fitting import TRAINING_LOG, train
from offmap_models.training.spaces import infer_spaces
from offmap_models.worlds.families import PRESETS

_BASELINE_VALUES = 4e8
_GPU_BATCH = 512
_TIMED_EPISODES, _TIMED_ROWS = 16, 24


@dataclass(frozen=True)
class Job:
    """One architecture, or a given `model`, on one suite. With no `baseline_updates` there are no baselines."""

    suite: Suite
    arch: str
    effort: Effort
    baseline_updates: int
    rate: float
    seed: int
    device: str
    episodes: Path
    folder: Path
    model: str | None = None
    repeat: int = 0


def measure(job: Job) -> None:
    groups = {name: find_episodes([job.episodes / name]) for name in (CALIBRATION, NOMINAL, *job.suite.novelties)}
    training, device = find_episodes([job.episodes / TRAINING]), torch_device(job.device)
    model = open_model(job.model) if job.model else _trained(job, training)
    world, engine = model.load() if model.has_network else None, open_engine(model, 0, str(device))
    crossed = cross_fit(engine, model.spaces, groups[CALIBRATION])
    scorer = Scorer(engine, model.spaces, crossed.fits)
    if not scorer.specs:
        raise InputError(f"--arch {job.arch} gives no score for {job.suite.name}: choose another")
    episodes = [episode for group in groups.values() for episode in group]
    steps = [_steps(episode, model.spaces) for episode in episodes]
    # The calibration episodes come first. Their scores must come from sources that were fitted on other episodes.
    others = steps[len(crossed.scores) :]
    columns = [crossed.scores + _run(scorer, others, _GPU_BATCH if device.type == "cuda" else BATCH_EPISODES)]
    timed = [each[:_TIMED_ROWS] for each in steps[:_TIMED_EPISODES]]
    names = list(scorer.names)
    microseconds = {"model": _microseconds(partial(_run, scorer, timed, BATCH_EPISODES), timed)}
    if job.baseline_updates:
        torch.manual_seed(job.seed)
        sample = Sample(list(_head(training, model.spaces, _BASELINE_VALUES)), model.spaces, device)
        baselines = dict(_baselines(sample, job.baseline_updates))
        keys, baseline_values = _run_baselines(baselines, sample, steps)
        names, columns = names + keys, [*columns, baseline_values]
        rows = Rows(*(part.cpu() for part in sample.flatten(steps[0])))
        with torch.no_grad():
            for name, baseline in baselines.items():
                microseconds[name] = _microseconds(partial(baseline.cpu(), rows), steps[:1])
    scored = (
        Scored(np.column_stack(parts), _column(NOVEL_COLUMN, episode))
        for episode, *parts in zip(episodes, *columns, strict=True)
    )
    origin, log = model.description.origin, model.folder / TRAINING_LOG
    facts = Facts(
        format_version=SCORES_FORMAT,
        suite=job.suite,
        arch=job.arch,
        hardware=_hardware(device),
        parameters=0 if world is None else sum(parameter.numel() for parameter in world.parameters()),
        state_size=scorer.state_size,
        training={name: origin[name] for name in ("steps", "updates", "seconds") if name in origin},
        training_log=log.read_text() if log.exists() else "",
        mean_return=float(np.mean([_column("reward", episode).sum() for episode in groups[NOMINAL]])),
        microseconds=microseconds,
        channels=tuple(spec.name for spec in scorer.specs if spec.may_halt),
        names=tuple(names),
        lengths={name: [episode.rows for episode in group] for name, group in groups.items()},
        specs=storable(scorer.specs),
        repeat=job.repeat,
    )
    by_group = {name: [next(scored) for _ in group] for name, group in groups.items()}
    Scores(facts, by_group).save(job.folder / SCORES_FILE)


def _trained(job: Job, episodes: list[Episode]) -> Model:
    kept, scratch = job.folder / "model", job.folder / "training"
    if not kept.exists():
        scratch.mkdir(exist_ok=True)
        spaces, preset = infer_spaces(episodes, encoder=job.arch == "pretrained"), PRESETS[job.arch]
        train(episodes, spaces, preset, job.effort, scratch, device=job.device, seed=job.seed, half=True).save(kept, {})
        shutil.rmtree(scratch)
    return open_model(kept)


def _steps(episode: Episode, spaces: Spaces) -> Steps:
    return np.concatenate(list(episode.valid_steps(spaces)))


def _column(name: str, episode: Episode) -> Array:
    return np.concatenate([rows[name] for rows in episode.read([name])])


def _head(episodes: list[Episode], spaces: Spaces, values: float) -> Iterator[Steps]:
    """As many episodes as hold this many values."""
    rows = values / sum(key.width for key in spaces.observations.values())
    before = takewhile(lambda total: total < rows, accumulate((episode.rows for episode in episodes), initial=0))
    return (_steps(episode, spaces) for episode, _ in zip(episodes, before, strict=False))


def _run(scorer: Scorer, episodes: Iterable[Steps], batch: int) -> list[Array]:
    def step(states: Array, steps: Steps, rows: Array) -> tuple[Array, dict[str, Array]]:
        scored = scorer.score(states, steps, rows)
        return scored.states, {"scores": scored.scores.astype(np.float32)}

    cursors = (EpisodeCursor(iter([steps]), np.zeros(scorer.state_size, np.float32)) for steps in episodes)
    return [result["scores"] for result in run_batched(step, cursors, batch)]


def _baselines(sample: Sample, updates: int) -> Iterator[tuple[str, nn.Module]]:
    yield "frame-difference", FrameDifference()
    yield "nearest-neighbour", NearestNeighbour(sample)
    yield "riqn", fitted(RIQN(sample), sample, updates)
    if all(key.kind != "image" for key in sample.spaces.observations.values()):
        yield "pedm", fitted(PEDM(sample), sample, updates)


@torch.no_grad()
def _run_baselines(
    baselines: dict[str, nn.Module], sample: Sample, episodes: list[Steps]
) -> tuple[list[str], list[Array]]:
    values = []
    for rows in map(sample.flatten, episodes):
        scores = {f"{name}/{key}": score for name, each in baselines.items() for key, score in each(rows).items()}
        values.append(torch.stack(list(scores.values()), 1))
    return list(scores), [each.cpu().numpy() for each in values]


def _microseconds(work: Callable[[], object], episodes: list[Steps]) -> float:
    """Processor time, not wall time, so that other jobs on the machine count for little."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    started = time.process_time()
    work()
    seconds = time.process_time() - started
    torch.set_num_threads(threads)
    return 1e6 * seconds / sum(map(len, episodes))


def _hardware(device: torch.device) -> str:
    cores = f"{os.cpu_count()} {platform.machine()} cores"
    return f"{torch.cuda.get_device_name(device)}, {cores}" if device.type == "cuda" else cores
