"""What is known about a run besides its weights: its config, and what the user adds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, overload

import gymnasium as gym
import msgspec
import yaml

from offmap.errors import InputError

T = TypeVar("T")
_ABSENT = object()


@dataclass(frozen=True)
class Flags:
    """The command line's additions. `settings` are named as the framework names them, with dots for nesting."""

    settings: Mapping[str, Any]
    config: Path | None = None
    env: str | None = None
    action_limits: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    defaults: bool = False
    make_env: Callable[[str], gym.Env[Any, Any]] = gym.make


class Settings:
    """Values by dotted name: first from the command line, then from the file, then from `defaults`."""

    def __init__(self, given: Mapping[str, Any], file: Path | None, defaults: Mapping[str, Any] | None = None) -> None:
        self._given, self._file, self._defaults = given, file, defaults or {}
        self._content = _read(file) if file else {}
        self._asked: set[str] = set()

    def _find(self, name: str) -> object:
        self._asked.add(name)
        if name in self._given:
            return self._given[name]
        node: object = self._content
        for part in name.split("."):
            node = node.get(part, _ABSENT) if isinstance(node, dict) else _ABSENT
        return self._defaults.get(name, _ABSENT) if node is _ABSENT else node

    def has(self, name: str) -> bool:
        return self._find(name) is not _ABSENT

    def need(self, name: str, kind: type[T]) -> T:
        if (value := self._find(name)) is _ABSENT:
            raise InputError(f"{self._file or 'the run'} does not record {name}: give it with --set {name}=VALUE")
        try:
            # Not strict, because YAML 1.1 reads 1e-05 as text.
            return msgspec.convert(value, kind, strict=False)
        except msgspec.ValidationError as error:
            raise InputError(f"{name} in {'--set' if name in self._given else self._file}: {error}") from error

    @overload
    def get(self, name: str, kind: type[T]) -> T | None: ...
    @overload
    def get(self, name: str, kind: type[T], default: T) -> T: ...
    def get(self, name: str, kind: type[T], default: T | None = None) -> T | None:
        return default if self._find(name) in (_ABSENT, None) else self.need(name, kind)

    def refuse_unused(self) -> None:
        if unused := [name for name in self._given if name not in self._asked]:
            raise InputError(f"--set {unused[0]} is not used by this run's world model: check its name")


def parse_value(text: str) -> object:
    """One YAML value."""
    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read the value {text!r:.80}") from error


def _read(path: Path) -> dict[Any, Any]:
    text = path.read_bytes()
    try:
        content = msgspec.json.decode(text.decode("utf-8-sig")) if path.suffix == ".json" else yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read: {' '.join(str(error).split()):.200}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no settings")
    return content
