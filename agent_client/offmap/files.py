"""Writing files so that a reader, or a crash, never meets half of one."""

import os
import uuid
from pathlib import Path


def hidden_sibling(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def write_atomically(path: Path, content: bytes, mode: int = 0o666) -> None:
    """`mode` is as for `os.open`: 0o600 keeps the file from other users."""
    partial = hidden_sibling(path)
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
