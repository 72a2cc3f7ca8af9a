"""Demonstrations in HDF5, as robomimic and ALOHA write them. A row holds the action chosen next.

robomimic has `data/demo_N/obs/*` and `data/demo_N/actions`. ALOHA has one episode a file, with `observations/*`
and `action`.
"""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from offmap.errors import InputError
from offmap.robots.pictures import decode_picture
from offmap.spaces import Array, shape_text
from offmap_models.logs.episode import Column, Episode, Rows, blamed
from offmap_models.logs.formats import LogFormat
from offmap_models.logs.options import ReadOptions
from offmap_models.logs.robots.roles import Roles, is_large, rows_at_once

_OBSERVATIONS = ("obs", "observations")
_END_FLAG = re.compile(r"dones?|terminals?|timeouts?|terminated|truncated|is_last")
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")


def claims(path: Path) -> bool:
    """Not the weights or other HDF5 files that a run's folder may hold. A damaged file is claimed, and so named."""
    if path.suffix.lower() not in (".hdf5", ".h5") or path.name == "main_data.hdf5" or path.is_dir():
        return False
    try:
        with _opened(path) as file:
            return bool(_demonstrations(file))
    except (InputError, ModuleNotFoundError):
        return True


def read(paths: Sequence[Path], options: ReadOptions) -> Iterator[Episode]:
    for path in paths:
        with options.reading(path), _opened(path) as file:
            rate = _rate(file)
            yield from [_episode(path, group, rate, options) for group in _demonstrations(file)]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import h5py

    try:
        with h5py.File(path, locking=False) as file:
            yield file
    except (OSError, KeyError, RuntimeError) as error:
        raise InputError(f"{path} is truncated or is not an HDF5 file ({error!s:.200})") from error


def _demonstrations(file: Any) -> list[Any]:
    import h5py

    if any(isinstance(file.get(name), h5py.Group) for name in _OBSERVATIONS):
        return [file]
    data = file.get("data")
    groups = [data[name] for name in sorted(data, key=_by_number)] if isinstance(data, h5py.Group) else []
    return [group for group in groups if isinstance(group, h5py.Group) and {"actions", *_OBSERVATIONS} & {*group}]


def _by_number(name: str) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _rate(file: Any) -> float | None:
    """robosuite's control rate, which robomimic keeps among the environment's arguments."""
    with suppress(KeyError, TypeError, ValueError):
        rate = float(json.loads(file["data"].attrs["env_args"])["env_kwargs"]["control_freq"])
        return rate if 0 < rate < math.inf else None
    return None


def _arrays(group: Any) -> tuple[dict[str, Any], list[str]]:
    """The arrays by key, and which keys are observations. `observations/images/top` is `images.top`."""
    import h5py

    places: list[str] = []
    group.visit(places.append)
    arrays, observed = {}, []
    for place in places:
        folder, _, inside = place.partition("/")
        array = group[place]
        # Such arrays keep their values in other files, which nobody named.
        if folder == "next_obs" or not isinstance(array, h5py.Dataset) or array.external or array.is_virtual:
            continue
        key = (inside or "state" if folder in _OBSERVATIONS else place).replace("/", ".")
        key = f"{folder}.{key}" if folder in _OBSERVATIONS and (key in group or key.startswith("action")) else key
        arrays[key] = array
        observed += [key] if folder in _OBSERVATIONS else []
    return arrays, observed


def _episode(path: Path, group: Any, rate: float | None, options: ReadOptions) -> Episode:
    name = str(path) if group.name == "/" else f"{path}[{group.name.rpartition('/')[2]}]"
    arrays, observed = _arrays(group)
    with blamed(name):
        if not observed and not options.observation_columns:
            raise InputError("it has no observations: add them with robomimic's dataset_states_to_obs.py")
        filled = {key: array for key, array in arrays.items() if array.shape and (array.size or 0) > 0}
        filled = {key: array for key, array in filled.items() if not ("depth" in key and _is_encoded(array))}
        encoded = {key for key in observed if key in filled and _is_encoded(filled[key])}
        columns = {
            key: Column(decode_picture(bytes(array[0])).shape, np.dtype(np.uint8))
            if key in encoded
            else Column(array.shape[1:], array.dtype)
            for key, array in filled.items()
            if key in encoded or array.dtype.kind in "biuf"
        }
        if group.name == "/" and (flag := next((key for key in columns if _divides(key, arrays[key])), None)):
            raise InputError(f'its "{flag}" shows several episodes, but a file in ALOHA\'s layout holds one')
        roles = Roles(columns, observed, options)
        rows = len(arrays[(roles.action_parts or roles.observations)[0]])
        if uneven := [key for key in roles.sources([*roles.observations, "action"]) if len(arrays[key]) != rows]:
            raise InputError(f'"{uneven[0]}" has {len(arrays[uneven[0]])} rows, but the action has {rows}')
    identity = hashlib.sha256()
    for key in sorted(columns.keys() - encoded):
        identity.update(arrays[key][: 1 if is_large(columns[key]) else 1000].tobytes())
    read = partial(_read, path, {key: arrays[key].name for key in columns}, encoded, roles, rows)
    left_out = dict.fromkeys(arrays.keys() - columns.keys(), "not numbers or colour pictures")
    return roles.completed(Episode(name, identity.hexdigest()[:16], rows, {}, read, rate=rate, left_out=left_out))


def _divides(key: str, array: Any) -> bool:
    """Whether this marks an episode's end before the file's."""
    if key == "episode_ends":
        return len(array) > 1
    return bool(_END_FLAG.fullmatch(key) and (np.diff(array[:].ravel().astype(float)) < 0).any())


def _is_encoded(array: Any) -> bool:
    """Mobile ALOHA keeps a JPEG in each row, padded with zeros. Others keep byte strings."""
    as_bytes = (array.ndim == 2 and array.dtype == np.uint8) or (array.ndim == 1 and array.dtype.kind in "OS")
    return as_bytes and isinstance(row := array[0], bytes | np.ndarray) and bytes(row[:4]).startswith(_SIGNATURES)


def _read(
    path: Path, places: dict[str, str], encoded: set[str], roles: Roles, rows: int, names: Sequence[str]
) -> Iterator[Rows]:
    sources = roles.sources(names)
    size = rows_at_once(roles.columns[key] for key in sources)
    with _opened(path) as file:
        arrays = {key: file[places[key]] for key in sources}
        for low in range(0, rows, size):
            piece = {key: array[low : low + size] for key, array in arrays.items()}
            for key in encoded & piece.keys():
                with blamed(f'{path}: "{key}"'):
                    piece[key] = np.stack([_decoded(row, roles.columns[key].shape) for row in piece[key]])
            yield roles.joined(piece, names)


def _decoded(row: Any, shape: tuple[int, ...]) -> Array:
    pixels = decode_picture(bytes(row))
    if pixels.shape != shape:
        raise InputError(f"a picture is {shape_text(pixels.shape)}, but the first is {shape_text(shape)}")
    # These recorders hand their frames to OpenCV, which stores the channels in reverse.
    return pixels[..., ::-1]


FORMAT = LogFormat(name="robomimic and ALOHA .hdf5 files", extra="robots", claims=claims, read=read)
