"""Making a child of a model: a fine-tuned copy, a copy with a further network, or a plain copy."""

import hashlib
import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from offmap.files import write_atomically
from offmap.spaces import Array
from offmap_models.adaptation.consolidation import consolidated_loss, fisher_information
from offmap_models.adaptation.hard_cases import HardCases
from offmap_models.adaptation.method import Method
from offmap_models.adaptation.regimes import Regime
from offmap_models.common.progress import tracked
from offmap_models.engines.eager import torch_device
from offmap_models.logs.episode import Episode
from offmap_models.storage.model_folder import (
    DESCRIPTION,
    TRAINED_ON,
    Model,
    create_model,
    encode_description,
    open_folder,
)
from offmap_models.training.descent.buffer import Buffer
from offmap_models.training.descent.learner import Learner
from offmap_models.training.descent.loop import fit, resume
from offmap_models.training.effort import Effort, Progress
from offmap_models.training.fitting import CHECKPOINT, TRAINING_LOG, training_log
from offmap_models.worlds.dynamics.model import Dynamics
from offmap_models.worlds.families import PRESETS
from offmap_models.worlds.latent import LatentModel

logger = logging.getLogger(__name__)
_BATCHES = PRESETS["small"]
_FISHER_BATCHES, _FISHER_SEQUENCES = 48, 4


def load_rssm(model: Model) -> LatentModel:
    world = model.load()
    assert isinstance(world, LatentModel)
    return world


@dataclass(frozen=True)
class _Mixture:
    old: Buffer
    new: Buffer
    old_share: float

    def sample(self, rng: np.random.Generator, batch: int, length: int) -> Array:
        old = min(int(np.ceil(self.old_share * batch)), batch - 1)
        return np.concatenate([self.old.sample(rng, old, length), self.new.sample(rng, batch - old, length)])


@dataclass(frozen=True)
class Tuner:
    parent: Model
    regimes: Mapping[str, Regime]
    buffers: Mapping[str, Buffer]
    device: torch.device

    def tune(self, method: Method, effort: Effort, folder: Path, name: str) -> Model:
        """Train in the scratch `folder`, resuming its checkpoint, and leave an uncalibrated model `name` inside it."""
        folder.mkdir(exist_ok=True)
        world = load_rssm(self.parent)
        learner = self._learner(world, method)
        identities = [sorted(episode.identity for episode in regime.training) for regime in self.regimes.values()]
        progress = _resume(learner, folder, self.parent, identities, method)
        mixture = _Mixture(self.buffers["old"], self.buffers["new"], method.rehearsal)
        rows = HardCases(mixture, lambda batch: world.reconstruction_errors(learner.sequences(batch)).cpu().numpy())
        preset = replace(_BATCHES, learning_rate=method.learning_rate)
        fit(learner, rows, preset, effort, progress, folder / CHECKPOINT, method.seed)
        trained_on, config = [each for own in identities for each in own], self.parent.description.config
        return _save(self.parent, learner, config, trained_on, progress, folder / "models" / name, **asdict(method))

    def _learner(self, world: LatentModel, method: Method) -> Learner:
        plain = Learner(world, self.device, weight_decay=0, soap=True)
        if not method.ewc:
            return plain
        torch.manual_seed(method.seed)
        rng = np.random.default_rng(method.seed)
        batches = (
            plain.sequences(self.buffers["old"].sample(rng, _FISHER_SEQUENCES, _BATCHES.length))
            for _ in tracked(range(_FISHER_BATCHES), "measuring the Fisher information")
        )
        loss = consolidated_loss(world, fisher_information(world, batches), method.ewc)
        return Learner(world, self.device, 0, loss, soap=True)


def with_new_network(
    parent: Model, new: Sequence[Episode], method: Method, effort: Effort, folder: Path, place: Path, device: str
) -> Model:
    """Trains in the scratch `folder`, resuming its checkpoint. The old networks are not touched."""
    loaded = parent.load()
    assert isinstance(loaded, Dynamics)
    world, preset = loaded.with_new_regime(), replace(PRESETS["dynamics"], learning_rate=method.learning_rate)
    learner = Learner(world, torch_device(device), preset.weight_decay, soap=preset.soap)
    identities = sorted(episode.identity for episode in new)
    progress = _resume(learner, folder, parent, identities, method)
    with Buffer(new, parent.spaces, folder) as buffer:
        fit(learner, buffer, preset, effort, progress, folder / CHECKPOINT, method.seed)
    return _save(parent, learner, world.config.model_dump(), identities, progress, place)


def copy_of(parent: Model, place: Path) -> Model:
    """Uncalibrated, and naming its parent."""
    shutil.rmtree(place, ignore_errors=True)
    parent.save(place, {})
    origin = {"parent": parent.name, "parent_digest": parent.digest, "episodes": 0, "updates": 0}
    write_atomically(place / DESCRIPTION, encode_description(replace(parent.description, origin=origin)))
    return open_folder(place)


def _resume(learner: Learner, folder: Path, parent: Model, identities: Sequence[object], method: Method) -> Progress:
    run = hashlib.sha256(msgspec.json.encode([parent.digest, identities, method])).hexdigest()
    progress = resume(folder / CHECKPOINT, learner, run)
    if progress.updates:
        logger.warning("resuming after update %d", progress.updates)
    return progress


def _save(
    parent: Model, learner: Learner, config: dict[str, Any], new: list[str], progress: Progress, place: Path, **how: Any
) -> Model:
    """`new` holds the identities of the episodes that it was just trained on."""
    origin = {"parent": parent.name, "parent_digest": parent.digest, **how}
    origin |= {"episodes": len(new), "updates": progress.updates}
    notes = {TRAINED_ON: "\n".join(sorted(parent.trained_on().union(new))) + "\n", TRAINING_LOG: training_log(progress)}
    shutil.rmtree(place.parent, ignore_errors=True)
    return create_model(place, learner.world, parent.family, config, origin=origin, notes=notes)
