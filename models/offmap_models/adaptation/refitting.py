"""Adapting a model whose weights stay as they are: a dynamics model gains a network, and others only a calibration."""

import hashlib
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from offmap.files import write_atomically
from offmap_models.adaptation.method import Method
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
from offmap_models.training.effort import Effort
from offmap_models.training.fitting import CHECKPOINT, TRAINING_LOG, training_log
from offmap_models.worlds.dynamics.model import Dynamics
from offmap_models.worlds.families import PRESETS


def copy_of(parent: Model, place: Path) -> Model:
    """Uncalibrated, and naming its parent."""
    shutil.rmtree(place, ignore_errors=True)
    parent.save(place, {})
    origin = {"parent": parent.name, "parent_digest": parent.digest, "episodes": 0, "updates": 0}
    write_atomically(place / DESCRIPTION, encode_description(replace(parent.description, origin=origin)))
    return open_folder(place)


def with_new_network(
    parent: Model, new: Sequence[Episode], method: Method, effort: Effort, folder: Path, place: Path, device: str
) -> Model:
    """Trains in the scratch `folder`, resuming its checkpoint. The old networks are not touched."""
    loaded = parent.load()
    assert isinstance(loaded, Dynamics)
    world, preset = loaded.with_new_regime(), replace(PRESETS["dynamics"], learning_rate=method.learning_rate)
    learner = Learner(world, torch_device(device), preset.weight_decay, soap=preset.soap)
    identities = sorted(episode.identity for episode in new)
    run = hashlib.sha256(msgspec.json.encode([parent.digest, identities, method])).hexdigest()
    progress = resume(folder / CHECKPOINT, learner, run)
    with Buffer(new, parent.spaces, folder) as buffer:
        fit(learner, buffer, preset, effort, progress, folder / CHECKPOINT, method.seed)
    origin = {"parent": parent.name, "parent_digest": parent.digest, "episodes": len(new), "updates": progress.updates}
    seen = sorted(parent.trained_on().union(identities))
    notes = {TRAINED_ON: "\n".join(seen) + "\n", TRAINING_LOG: training_log(progress)}
    shutil.rmtree(place, ignore_errors=True)
    return create_model(place, world, parent.family, world.config.model_dump(), origin=origin, notes=notes)
