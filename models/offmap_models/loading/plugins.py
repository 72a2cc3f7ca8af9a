"""The user's own world model: `module:factory`, or `module:factory@FOLDER` once FOLDER holds its calibration."""

import hashlib
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import torch

from offmap.errors import InputError
from offmap_models.common.user_code import resolve
from offmap_models.loading.conformance import check_essentials, fingerprint
from offmap_models.storage.model_folder import (
    MODEL_FORMAT,
    PLUGIN,
    Description,
    Model,
    digest_of,
    encode_description,
    read_folder,
)
from offmap_models.worlds.interface import WorldModel


def open_plugin(reference: str, folder: Path | None) -> Model:
    world = _make(reference)
    check_essentials(world)
    made = _describe(world)
    if folder is None:
        return Model(
            reference.rpartition(":")[2], Path(reference), made, digest_of(encode_description(made)), {}, world
        )
    stored = read_folder(folder)
    if change := _change(stored.description, made):
        raise InputError(f"{reference} {change} the model that {folder} was calibrated for: calibrate it again")
    return replace(stored, plugin=world)


def _make(reference: str) -> WorldModel:
    try:
        world = resolve(reference)()
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{reference} raised {type(error).__name__}: {error!s:.200}") from error
    if not isinstance(world, WorldModel):
        raise InputError(f"{reference} returned {type(world).__name__}, not an offmap_models.WorldModel")
    return world.cpu().eval()


def _describe(world: WorldModel) -> Description:
    """Encoded and decoded, so that it compares equal to one read from `model.json`."""
    config = {"fingerprint": fingerprint(world)}
    described = Description(MODEL_FORMAT, PLUGIN, config, world.spaces, world.h_size, _checksum(world))
    return msgspec.json.decode(msgspec.json.encode(described, enc_hook=lambda number: number.item()), type=Description)


def _checksum(world: WorldModel) -> str:
    checksum = hashlib.sha256()
    for name, tensor in sorted(world.state_dict().items()):
        if isinstance(tensor, torch.Tensor):
            checksum.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            checksum.update(tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return checksum.hexdigest()


def _change(stored: Description, made: Description) -> str | None:
    if stored.family != PLUGIN:
        return "is not"
    if stored.weights_sha256 != made.weights_sha256:
        return "has other weights than"
    if msgspec.json.encode([stored.spaces, stored.h_size]) != msgspec.json.encode([made.spaces, made.h_size]):
        return "has other spaces than"
    then, now = (np.array(each.config.get("fingerprint", [])) for each in (stored, made))
    # Other hardware rounds differently, which may flip a near-tie between classes in a row or two.
    if then.shape != now.shape or np.isclose(then, now, 1e-3, 1e-5).all(1).mean() < 0.5:
        return "gives other outputs than"
    return None
