"""From episodes to the weights of one family."""

import csv
import hashlib
import io
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
import torch

from offmap.spaces import Spaces
from offmap_models.engines.eager import torch_device
from offmap_models.logs.episode import Episode
from offmap_models.storage.model_folder import TRAINED_ON, Model, create_model
from offmap_models.training.buffer import Buffer
from offmap_models.training.counting import count_table
from offmap_models.training.learner import Learner
from offmap_models.training.loop import Effort, Progress, fit, resume
from offmap_models.worlds import families
from offmap_models.worlds.interface import TrainableWorldModel

logger = logging.getLogger(__name__)
CHECKPOINT = "checkpoint.safetensors"
TRAINING_LOG = "training_log.csv"
_SCALE_SAMPLE_ROWS = 2048


def train(
    episodes: Sequence[Episode],
    spaces: Spaces,
    preset: families.Preset,
    effort: Effort,
    folder: Path,
    *,
    device: str = "auto",
    seed: int = 0,
    half: bool = False,
) -> Model:
    """Train in the scratch `folder`, resuming its checkpoint, and leave an uncalibrated model inside it."""
    shutil.rmtree(folder / "model", ignore_errors=True)
    if preset.family == "tabular":
        return count_table(episodes, spaces, folder / "model")
    torch.manual_seed(seed)
    world = families.build(preset.family, spaces, preset.config)
    assert isinstance(world, TrainableWorldModel)
    learner = Learner(world, torch_device(device), preset.weight_decay, soap=preset.soap)
    identities = sorted(episode.identity for episode in episodes)
    run = hashlib.sha256(msgspec.json.encode([identities, spaces, preset, seed])).hexdigest()
    progress = resume(folder / CHECKPOINT, learner, run)
    with Buffer(episodes, spaces, folder) as buffer:
        if progress.updates:
            logger.warning("resuming after update %d", progress.updates)
        else:
            sample = learner.sequences(buffer.sample(np.random.default_rng(seed), _SCALE_SAMPLE_ROWS, 1))
            world.fit_scales({name: rows[:, 0] for name, rows in sample.observation.items()})
        fit(learner, buffer, preset, effort, progress, folder / CHECKPOINT, seed)
    origin = {"episodes": len(episodes), "steps": buffer.rows, "updates": progress.updates, "seed": seed}
    origin |= {"seconds": round(progress.seconds)}
    notes = {TRAINED_ON: "\n".join(identities) + "\n", TRAINING_LOG: training_log(progress)}
    return create_model(folder / "model", world, preset.family, preset.config, origin=origin, half=half, notes=notes)


def training_log(progress: Progress) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, progress.log[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: f"{value:.7g}" for name, value in entry.items()} for entry in progress.log)
    return text.getvalue()
