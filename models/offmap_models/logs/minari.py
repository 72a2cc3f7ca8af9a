"""Minari datasets, read by `minari` itself. An episode there has N actions and N + 1 observations."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from offmap.errors import InputError
from offmap.protocol.episode_file import bare_key, is_observation
from offmap.spaces import Actions
from offmap_models.logs.episode import (
    Column,
    Episode,
    Rows,
    blamed,
    piece_rows,
    require_few_classes,
    require_few_episodes,
    require_small_rows,
)
from offmap_models.logs.formats import LogFormat
from offmap_models.logs.options import ReadOptions
from offmap_models.logs.temp_arrays import TempArrays

if TYPE_CHECKING:
    from minari.dataset.minari_storage import MinariStorage

_Place = tuple[Any, ...]
"""The keys and indices that lead to one part of a nested observation."""


def _claims(path: Path) -> bool:
    """Whether this is a dataset's `data` folder, or one of the files that describe it."""
    folder = path.parent if path.name in ("main_data.hdf5", "metadata.json") else path
    contents = ("main_data.hdf5", "0/metadata.json")
    return (folder / "metadata.json").is_file() and any((folder / name).is_file() for name in contents)


def _read_all(paths: Sequence[Path], options: ReadOptions) -> Iterator[Episode]:
    for folder in dict.fromkeys(path if path.is_dir() else path.parent for path in paths):
        with options.reading(folder):
            yield from _episodes(folder, options)


FORMAT = LogFormat("Minari datasets", "formats", _claims, _read_all)


def _episodes(folder: Path, options: ReadOptions) -> list[Episode]:
    from minari.dataset.minari_storage import MinariStorage, is_image_space

    with _blamed(folder):
        metadata = MinariStorage.read_raw_metadata(folder)
        if not {"observation_space", "action_space"} <= metadata.keys():
            # Minari would call whatever entry point the dataset names, to learn them.
            raise ValueError("it does not state its spaces, and offmap runs no code that a file names")
        storage = MinariStorage.read(folder)
        require_few_episodes(storage.total_episodes)
        if "jpeg_encoding" not in metadata and storage.total_episodes and not _decodes(storage):
            # Minari takes the silence of a dataset from before JPEG storage for JPEG.
            storage = type(storage)(folder, storage.observation_space, storage.action_space, jpeg_encoding=False)
        actions = Actions.declared_by(storage.action_space)
        parts = _parts(storage.observation_space)
        listed = list(storage.get_episode_metadata(range(storage.total_episodes)))
        lengths = [int(entry["total_steps"]) + 1 for entry in listed]
    spaces = {name: space for name, (_, space) in parts.items()}
    columns = {name: _column(space) for name, space in spaces.items()} | {"action": _column(storage.action_space)}
    columns |= {"reward": Column((), np.dtype(float)), "is_terminal": Column((), np.dtype(bool))}
    with blamed(folder):
        for name, column in columns.items():
            require_small_rows(f'"{name}"', math.prod(column.shape) * column.dtype.itemsize)
        sizes = [int(space.n) for space in spaces.values() if isinstance(space, gym.spaces.Discrete)]
        require_few_classes([*sizes, *(actions.classes if actions.kind == "discrete" else ())])
    places = {name: place for name, (place, _) in parts.items()}
    classes = {name: int(s.n) for name, s in spaces.items() if isinstance(s, gym.spaces.Discrete) and not s.start}
    lossy = tuple(name for name, space in spaces.items() if storage.jpeg_encoding and is_image_space(space))
    return [
        Episode(
            name=f"{folder.parent if folder.name == 'data' else folder}[{index}]",
            identity=hashlib.sha256(repr([metadata.get("dataset_id"), entry]).encode()).hexdigest()[:16],
            rows=rows,
            columns=columns,
            read=partial(_read, storage, places, index, rows),
            actions=actions,
            classes=classes,
            lossy=() if options.lossy_images else lossy,
            timing="next",
            timing_stated=True,
        )
        for index, (entry, rows) in enumerate(zip(listed, lengths, strict=True))
    ]


def _decodes(storage: "MinariStorage") -> bool:
    """Whether the first episode can be read as the storage says that it is encoded."""
    try:
        next(iter(storage.get_episodes([0])))
    except (OSError, TypeError):
        return False
    return True


@contextmanager
def _blamed(folder: Path) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        # Minari hides which module is missing behind an error of its own.
        raise error.__context__ or error from None
    except (OSError, ValueError, KeyError, TypeError, AssertionError, RuntimeError, MemoryError) as error:
        raise InputError(f"{folder} cannot be read as a Minari dataset: {error!s:.200}") from error


def _column(space: gym.Space[Any]) -> Column:
    return Column(space.shape or (), np.dtype(space.dtype))


def _leaves(space: gym.Space[Any], place: _Place = ()) -> Iterator[tuple[_Place, gym.Space[Any]]]:
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        for key, part in space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space):
            yield from _leaves(part, (*place, key))
    elif space.shape is not None and np.dtype(space.dtype).kind in "biuf":
        yield place, space


def _parts(space: gym.Space[Any]) -> dict[str, tuple[_Place, gym.Space[Any]]]:
    """The numeric parts of the observation, under the names that the recorder gives them."""
    parts = {".".join(map(str, place)) or bare_key(*_column(leaf)): (place, leaf) for place, leaf in _leaves(space)}
    if not (parts := {name: part for name, part in parts.items() if is_observation(name)}):
        raise ValueError("its observations hold no numbers")
    return parts


def _load(storage: "MinariStorage", places: dict[str, _Place], index: int, rows: int) -> Rows:
    with _blamed(storage.data_path):
        episode = next(iter(storage.get_episodes([index])))
        arrays = {"action": episode["actions"], "reward": episode["rewards"], "is_terminal": episode["terminations"]}
        arrays = {name: np.insert(values, 0, 0, axis=0) for name, values in arrays.items()}
        for name, place in places.items():
            arrays[name] = episode["observations"]
            for key in place:
                arrays[name] = arrays[name][key]
        if short := [name for name, array in arrays.items() if len(array) != rows]:
            raise ValueError(f'in episode {index}, "{short[0]}" has {len(arrays[short[0]])} rows, not {rows}')
    return arrays


def _read(
    storage: "MinariStorage", places: dict[str, _Place], index: int, rows: int, names: Sequence[str]
) -> Iterator[Rows]:
    """Minari decodes an episode whole. It waits on disk, because many are scored side by side."""
    arrays, stored = _load(storage, places, index, rows), TempArrays()
    length = piece_rows(sum(arrays[name][:1].nbytes for name in names))
    pieces = [{name: stored.put(arrays[name][low : low + length]) for name in names} for low in range(0, rows, length)]
    del arrays
    for tickets in pieces:
        yield {name: stored.get(ticket) for name, ticket in tickets.items()}
