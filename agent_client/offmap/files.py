"""Writing files so that a reader, or a crash, never meets half of one."""

import os
import sys
import uuid
from contextlib import suppress
from pathlib import Path


def hidden_sibling(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def write_atomically(path: Path, content: bytes, mode: int = 0o666, durably: bool = False) -> None:
    """`mode` is as for `os.open`: 0o600 keeps the file from other users.

    A power cut can bring the file's earlier content back, unless it is written `durably`.
    """
    partial = hidden_sibling(path)
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if durably and sys.platform != "win32":
        _flush_folder(path.parent)


def _flush_folder(folder: Path) -> None:
    with suppress(OSError):  # Some network file systems refuse, and the file is written all the same.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
            if sys.platform == "darwin":
                import fcntl

                # There, fsync leaves the data in the drive's cache. This empties the whole cache.
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        finally:
            os.close(descriptor)
