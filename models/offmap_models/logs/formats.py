"""Finding episodes in files and folders, whatever wrote them."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from offmap.errors import InputError
from offmap.spaces import Spaces
from offmap_models.logs.archive import Archive
from offmap_models.logs.dreamer_replay import is_chunk, read_chunks
from offmap_models.logs.episode import Episode
from offmap_models.logs.layout import LogLayout
from offmap_models.logs.minari import is_dataset, read_minari
from offmap_models.logs.npz import read_npz
from offmap_models.logs.tables.files import is_table
from offmap_models.logs.tables.reader import read_tables

logger = logging.getLogger(__name__)
_FORMATS = ".npz, .csv, .tsv, .parquet or .jsonl files, or Minari datasets"


def find_episodes(
    paths: Iterable[Path], layout: LogLayout | None = None, spaces: Spaces | None = None
) -> list[Episode]:
    """Every episode under `paths`, once each, by format and file name. `spaces` picks a table's columns."""
    layout = layout or LogLayout()
    found: dict[str, list[Path]] = defaultdict(list)
    for source in {source.resolve(): source for path in paths for source in _sources(path)}.values():
        found["minari" if source.is_dir() else "table" if is_table(source) else "npz"].append(source)
    archives = [Archive(path) for path in found["npz"]]
    episodes = [
        *read_npz([archive for archive in archives if not is_chunk(archive)], layout),
        *read_chunks(filter(is_chunk, archives)),
        *(episode for folder in found["minari"] for episode in read_minari(folder)),
        *(read_tables(found["table"], layout, spaces) if found["table"] else ()),
    ]
    if found["minari"] and not episodes:
        raise InputError(f"{found['minari'][0]} holds no episodes")
    return episodes


def _sources(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not path.is_dir():
        if is_dataset(path.parent) and path.name in ("main_data.hdf5", "metadata.json"):
            return [path.parent]
        if not is_table(path) and path.suffix.lower() not in (".npz", ""):
            raise InputError(f"{path} is no log that offmap reads ({_FORMATS})")
        return [path]
    if not (sources := sorted(_walk(path))):
        raise InputError(f"{path} holds no episodes ({_FORMATS})")
    # A training run's folder also holds tables of metrics.
    others = [source for source in sources if not is_table(source)]
    if others and (tables := [source for source in sources if is_table(source)]):
        logger.warning(
            "left out %d tables beside other logs, such as %s: name them to read them", len(tables), tables[0]
        )
    return others or sources


def _walk(root: Path) -> Iterator[Path]:
    for place, folders, files in os.walk(root):
        if is_dataset(folder := Path(place)):
            folders.clear()
            yield folder
        else:
            folders[:] = [name for name in folders if not name.startswith(".")]
            visible = (folder / name for name in files if not name.startswith("."))
            yield from (file for file in visible if file.suffix.lower() == ".npz" or is_table(file))
