"""Datasets are often cloned without Git LFS, which leaves a short note in place of each large file."""

from contextlib import suppress
from pathlib import Path

from offmap.errors import InputError

_POINTER = b"version https://git-lfs"


def refuse_pointer(path: Path) -> None:
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(_POINTER)) == _POINTER:
            raise InputError(f"{path} is only a Git LFS pointer: run `git lfs pull`")
