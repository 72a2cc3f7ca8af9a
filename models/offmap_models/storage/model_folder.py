"""The model folder: `model.json`, `weights.safetensors` and, once calibrated, `calibration.json`."""

import hashlib
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from offmap.errors import InputError
from offmap.files import hidden_sibling, write_atomically
from offmap.protocol.messages import Source
from offmap.spaces import Spaces
from offmap_models.storage.calibration_file import Calibration, encode_calibrations, read_calibrations
from offmap_models.storage.limits import check_nesting, check_sizes, read_limited
from offmap_models.storage.versions import decode_versioned
from offmap_models.worlds import families

if TYPE_CHECKING:
    from offmap_models.worlds.interface import WorldModel

MODEL_FORMAT = 1
DESCRIPTION = "model.json"
WEIGHTS = "weights.safetensors"
CALIBRATION = "calibration.json"
TRAINED_ON = "trained_on.txt"
PLUGIN = "plugin"
"""The family of a user's own model. Its folder holds the calibration, but neither weights nor the code's name."""
_SHIPPED = Path(__file__).parent.parent / "pretrained"


@dataclass(frozen=True)
class Description:
    """`model.json`. `origin` tells people where the model came from; no code depends on it."""

    format_version: int
    family: str
    config: dict[str, Any]
    spaces: Spaces
    h_size: int
    weights_sha256: str
    origin: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Model:
    """A checked model folder. `digest` covers the description and the weights, but not the calibrations."""

    name: str
    folder: Path
    description: Description
    digest: str
    calibrations: Mapping[Source, Calibration]
    plugin: "WorldModel | None" = None

    @property
    def family(self) -> str:
        return self.description.family

    @property
    def spaces(self) -> Spaces:
        return self.description.spaces

    @property
    def h_size(self) -> int:
        return self.description.h_size

    @property
    def has_network(self) -> bool:
        return self.family != families.NO_NETWORK

    def trained_on(self) -> set[str]:
        """The identities of the episodes that the weights were fitted to, as far as they are known."""
        path = self.folder / TRAINED_ON
        return set(path.read_text().split()) if path.exists() else set()

    def weights(self) -> bytes:
        """The content of the weights' file, which has the right checksum."""
        return _weights(self.folder, self.description)

    def load(self) -> "WorldModel":
        """The PyTorch module, in float32 on the CPU."""
        if self.plugin is not None:
            return deepcopy(self.plugin)
        if not self.has_network:
            raise InputError(f"model {self.name} has no network: it was made with --arch {self.family}")
        from offmap_models.storage.weights import load_world

        weights = self.weights()
        try:
            return load_world(self.family, self.spaces, self.description.config, self.h_size, weights)
        except InputError as error:
            raise InputError(f"model {self.name} cannot be loaded: {error}") from error

    def save(self, folder: Path, calibrations: Mapping[Source, Calibration]) -> "Model":
        """This model with other calibrations, in a new folder or in one that already holds it.

        There, the calibration that is replaced is kept as `calibration.N.json`.
        """
        content = encode_calibrations(self.digest, calibrations)
        if self.lives_in(folder):
            _keep_copy(folder / CALIBRATION)
            write_atomically(folder / CALIBRATION, content)
        else:
            with new_folder(folder) as partial:
                self._copy_to(partial)
                if calibrations:
                    write_atomically(partial / CALIBRATION, content)
        return replace(read_folder(folder), plugin=self.plugin)

    def _copy_to(self, folder: Path) -> None:
        if self.plugin is not None:
            write_atomically(folder / DESCRIPTION, encode_description(self.description))
            return
        for path in self.folder.iterdir():
            if path.is_file() and not path.name.startswith(".") and not path.match("calibration*.json"):
                write_atomically(folder / path.name, path.read_bytes())

    def lives_in(self, folder: Path) -> bool:
        try:
            return digest_of(read_limited(folder / DESCRIPTION)) == self.digest
        except (OSError, ValueError, RecursionError):
            return False


def _keep_copy(path: Path) -> None:
    if path.exists():
        copies = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in count(1))
        write_atomically(next(copy for copy in copies if not copy.exists()), path.read_bytes())


def open_folder(name_or_folder: str | Path) -> Model:
    model = read_folder(name_or_folder)
    if model.family == PLUGIN:
        raise InputError(f"{model.folder} holds only a calibration: name its model too, as module:factory@FOLDER")
    families.require_known(model.family)
    if model.has_network:
        _weights(model.folder, model.description)
    return model


def read_folder(name_or_folder: str | Path) -> Model:
    """Does not check the weights."""
    folder = _locate(name_or_folder)
    described = read_limited(folder / DESCRIPTION)
    description = decode_versioned(folder / DESCRIPTION, described, Description, MODEL_FORMAT)
    check_nesting(folder / DESCRIPTION, [description.config, description.origin])
    check_sizes(folder / DESCRIPTION, description.spaces, description.h_size)
    digest = digest_of(described)
    return Model(folder.resolve().name, folder, description, digest, _calibrations(folder, digest))


def encode_description(description: Description) -> bytes:
    return msgspec.json.format(msgspec.json.encode(description)) + b"\n"


def create_model(
    folder: Path,
    world: "WorldModel",
    family: str,
    config: dict[str, Any],
    *,
    origin: dict[str, Any],
    half: bool = False,
    notes: Mapping[str, str] | None = None,
) -> Model:
    """Write an uncalibrated model. `half` stores its matrices as float16; `notes` are text files to put beside it."""
    from offmap_models.storage.weights import encode_weights

    weights = encode_weights(world, half)
    checksum = hashlib.sha256(weights).hexdigest()
    description = Description(MODEL_FORMAT, family, config, world.spaces, world.h_size, checksum, origin)
    with new_folder(folder) as partial:
        write_atomically(partial / WEIGHTS, weights)
        write_atomically(partial / DESCRIPTION, encode_description(description))
        for name, text in (notes or {}).items():
            write_atomically(partial / name, text.encode())
    return open_folder(folder)


def create_model_without_network(folder: Path, spaces: Spaces, origin: dict[str, Any]) -> Model:
    description = Description(MODEL_FORMAT, families.NO_NETWORK, {}, spaces, 0, "", origin)
    with new_folder(folder) as partial:
        write_atomically(partial / DESCRIPTION, encode_description(description))
    return open_folder(folder)


def require_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists, and offmap overwrites no model: choose another --out")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A folder to fill, which appears under its name only when it is complete."""
    require_free(folder)
    partial = hidden_sibling(folder.resolve())
    partial.mkdir(parents=True)
    try:
        yield partial
        partial.replace(folder.resolve())
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def shipped_names() -> list[str]:
    return sorted(path.parent.name for path in _SHIPPED.glob(f"*/{DESCRIPTION}"))


def _locate(name_or_folder: str | Path) -> Path:
    folder = Path(name_or_folder)
    if (folder / DESCRIPTION).is_file():
        return folder
    if str(name_or_folder) in shipped_names():
        return _SHIPPED / name_or_folder
    if folder.exists():
        raise InputError(f"{folder} is not a model: a model is a folder with a {DESCRIPTION}")
    raise InputError(f"unknown model {name_or_folder}: no such folder, nor one of {', '.join(shipped_names())}")


def digest_of(described: bytes) -> str:
    """Ignores whitespace, so that a change of line endings does not invalidate the calibration."""
    return hashlib.sha256(msgspec.json.format(described, indent=-1)).hexdigest()


def _weights(folder: Path, description: Description) -> bytes:
    path = folder / WEIGHTS
    if not path.is_file():
        raise InputError(f"{path} is missing")
    weights = path.read_bytes()
    if hashlib.sha256(weights).hexdigest() != description.weights_sha256:
        raise InputError(f"{path} is truncated or damaged: it does not have the checksum in {DESCRIPTION}")
    return weights


def _calibrations(folder: Path, digest: str) -> dict[Source, Calibration]:
    path = folder / CALIBRATION
    if not path.exists():
        return {}
    made_for, calibrations = read_calibrations(path)
    if made_for != digest:
        raise InputError(f"{path} was made for another model, or {DESCRIPTION} was edited: delete it and calibrate")
    return calibrations
