"""Reading a JSON file that states the version of its format."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from offmap.errors import InputError

T = TypeVar("T")


@dataclass(frozen=True)
class _Versioned:
    format_version: int


def decode_versioned(path: Path, content: bytes, kind: type[T], version: int) -> T:
    if (found := version_of(path, content)) != version:
        raise InputError(f"{path} has format {found}, but this offmap reads format {version}")
    return _decode(path, content, kind)


def version_of(path: Path, content: bytes) -> int:
    return _decode(path, content, _Versioned).format_version


def _decode(path: Path, content: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from error
    except RecursionError as error:
        raise InputError(f"{path} is damaged: its values are nested too deeply") from error
