"""Runs one family's `fit` on episodes, and writes the model. torch is imported only for a family with a network."""

import csv
import hashlib
import io
import logging
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from offmap.errors import InputError
from offmap.spaces import Spaces, Steps
from offmap_models.common.progress import tracked
from offmap_models.logs.episode import Episode
from offmap_models.storage.model_folder import TRAINED_ON, Model, create_model, create_model_without_network
from offmap_models.training.descent.buffer import Buffer
from offmap_models.training.effort import Effort, Progress
from offmap_models.worlds.families import find_family
from offmap_models.worlds.family import Preset

if TYPE_CHECKING:
    from offmap_models.worlds.interface import TrainableWorldModel

logger = logging.getLogger(__name__)
CHECKPOINT = "checkpoint.safetensors"
TRAINING_LOG = "training_log.csv"
_SCALE_SAMPLE_ROWS = 2048


@dataclass
class _Training:
    """Implements `worlds.family.Training`."""

    spaces: Spaces
    preset: Preset
    seed: int
    device: str
    logged: Sequence[Episode]
    effort: Effort
    folder: Path
    progress: Progress | None = None

    @property
    def identities(self) -> list[str]:
        return sorted(episode.identity for episode in self.logged)

    def episodes(self, spaces: Spaces | None = None) -> Iterator[Steps]:
        for episode in tracked(self.logged, "reading"):
            yield np.concatenate(list(episode.valid_steps(spaces or self.spaces)))

    def descend(self, world: "TrainableWorldModel") -> int:
        from offmap_models.engines.eager import torch_device
        from offmap_models.training.descent.learner import Learner
        from offmap_models.training.descent.loop import fit, resume

        preset, checkpoint = self.preset, self.folder / CHECKPOINT
        learner = Learner(world, torch_device(self.device), preset.weight_decay, soap=preset.soap)
        run = hashlib.sha256(msgspec.json.encode([self.identities, self.spaces, preset, self.seed])).hexdigest()
        self.progress = resume(checkpoint, learner, run)
        with Buffer(self.logged, world.spaces, self.folder) as buffer:
            if self.progress.updates:
                logger.warning("resuming after update %d", self.progress.updates)
            else:
                sample = learner.sequences(buffer.sample(np.random.default_rng(self.seed), _SCALE_SAMPLE_ROWS, 1))
                world.fit_scales({name: rows[:, 0] for name, rows in sample.observation.items()})
            fit(learner, buffer, preset, self.effort, self.progress, checkpoint, self.seed)
        return self.progress.updates


def train(
    episodes: Sequence[Episode],
    spaces: Spaces,
    preset: Preset,
    effort: Effort,
    folder: Path,
    *,
    device: str = "auto",
    seed: int = 0,
    half: bool = False,
) -> Model:
    """Train in the scratch `folder`, resuming its checkpoint, and leave an uncalibrated model inside it."""
    family, out, started = find_family(preset.family), folder / "model", time.monotonic()
    if family.fit is None:
        raise InputError(f"a model of the family {preset.family} can be imported, but not trained")
    shutil.rmtree(out, ignore_errors=True)
    if family.build is not None:
        import torch

        torch.manual_seed(seed)
    training = _Training(spaces, preset, seed, device, episodes, effort, folder)
    fitted = family.fit(training)
    notes, seconds = {TRAINED_ON: "".join(f"{each}\n" for each in training.identities)}, time.monotonic() - started
    if training.progress:
        notes[TRAINING_LOG], seconds = training_log(training.progress), training.progress.seconds
    origin: dict[str, Any] = {"episodes": len(episodes), "steps": sum(episode.rows for episode in episodes)}
    origin |= {"updates": fitted.updates, "seed": seed, "seconds": round(seconds)}
    if not preset.learns:
        # Two robots' models would otherwise be equal, and saving one could replace the other's calibration.
        origin["id"] = uuid.uuid4().hex
    if fitted.world is None:
        return create_model_without_network(out, spaces, origin)
    config = preset.config if fitted.config is None else fitted.config
    return create_model(out, fitted.world, preset.family, config, origin=origin, half=half, notes=notes)


def training_log(progress: Progress) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, progress.log[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: f"{value:.7g}" for name, value in entry.items()} for entry in progress.log)
    return text.getvalue()
