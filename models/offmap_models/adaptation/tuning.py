"""Fine-tuning a copy of a model."""

import hashlib
import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import msgspec
import numpy as np
import torch

from offmap.spaces import Array
from offmap_models.adaptation.consolidation import consolidated_loss, fisher_information
from offmap_models.adaptation.hard_cases import HardCases
from offmap_models.adaptation.method import Method
from offmap_models.adaptation.regimes import Regime
from offmap_models.common.progress import tracked
from offmap_models.storage.model_folder import TRAINED_ON, Model, create_model
from offmap_models.training.descent.buffer import Buffer
from offmap_models.training.descent.learner import Learner
from offmap_models.training.descent.loop import fit, resume
from offmap_models.training.effort import Effort
from offmap_models.training.fitting import CHECKPOINT, TRAINING_LOG, training_log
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
        run = hashlib.sha256(msgspec.json.encode([self.parent.digest, identities, method])).hexdigest()
        progress = resume(folder / CHECKPOINT, learner, run)
        if progress.updates:
            logger.warning("resuming after update %d", progress.updates)
        mixture = _Mixture(self.buffers["old"], self.buffers["new"], method.rehearsal)
        rows = HardCases(mixture, lambda batch: world.reconstruction_errors(learner.sequences(batch)).cpu().numpy())
        preset = replace(_BATCHES, learning_rate=method.learning_rate)
        fit(learner, rows, preset, effort, progress, folder / CHECKPOINT, method.seed)
        origin = {"parent": self.parent.name, "parent_digest": self.parent.digest, **asdict(method)}
        origin |= {"episodes": sum(map(len, identities)), "updates": progress.updates}
        seen = sorted(self.parent.trained_on().union(*identities))
        notes = {TRAINED_ON: "\n".join(seen) + "\n", TRAINING_LOG: training_log(progress)}
        place, config = folder / "models" / name, self.parent.description.config
        shutil.rmtree(place.parent, ignore_errors=True)
        return create_model(place, world, self.parent.family, config, origin=origin, notes=notes)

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


@contextmanager
def open_tuner(parent: Model, regimes: Mapping[str, Regime], device: torch.device, folder: Path) -> Iterator[Tuner]:
    with ExitStack() as stack:
        buffers = {
            name: stack.enter_context(Buffer(regime.training, parent.spaces, folder))
            for name, regime in regimes.items()
        }
        yield Tuner(parent, regimes, buffers, device)
