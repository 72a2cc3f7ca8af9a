"""Exported graphs, kept between runs. A graph is used only if its model, its code and its checksum all match."""

import hashlib
import logging
import os
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

import offmap
from offmap.files import write_atomically

logger = logging.getLogger(__name__)
_GRAPHS_KEPT = 32


def source_files() -> list[Path]:
    """Both packages whole, so that no new or moved file that a graph is traced from can be left out."""
    folders = Path(offmap.__file__).parent, Path(__file__).parents[1]
    return [path for folder in folders for path in sorted(folder.rglob("*.py")) if path.is_file()]


def _code_digest() -> str:
    digest = hashlib.sha256()
    for path in source_files():
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


_IMPORTED_CODE = _code_digest()


class CachedGraph:
    """The cache's entry for one model and one size of h. The checksum is the last part of the file's name."""

    def __init__(self, model_digest: str, h_size: int) -> None:
        self._folder = Path(os.environ.get("OFFMAP_CACHE") or user_cache_path("offmap")) / "graphs"
        self._key = f"{model_digest[:24]}-{h_size}-{_IMPORTED_CODE}"

    def _path(self, graph: bytes) -> Path:
        # The checksum covers the key too, so that another model's graph fails it under this name.
        checksum = hashlib.sha256(self._key.encode())
        checksum.update(graph)
        return self._folder / f"{self._key}-{checksum.hexdigest()[:32]}.onnx"

    def read(self) -> bytes | None:
        # A cache that cannot be read or written only costs an export.
        with suppress(OSError):
            for path in self._folder.glob(f"{self._key}-*.onnx"):
                if path == self._path(graph := path.read_bytes()):
                    return graph
                logger.warning("the cached graph %s is damaged, and is made again", path)
                path.unlink()
        return None

    def write(self, graph: bytes) -> None:
        with suppress(OSError):
            # If offmap was upgraded under this process, the graph may come from a mix of old and new code.
            if _code_digest() != _IMPORTED_CODE:
                return
            self._folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path(graph), graph)
            for old in sorted(self._folder.glob("*.onnx"), key=os.path.getmtime)[:-_GRAPHS_KEPT]:
                old.unlink()
