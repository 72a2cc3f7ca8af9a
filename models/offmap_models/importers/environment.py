"""Finds the parts of a run's spaces that its checkpoint does not show, from its environment or the user's flags."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from typing import Any, Literal

import gymnasium as gym
import numpy as np

from offmap.errors import InputError
from offmap.spaces import Actions
from offmap_models.importers.settings import Flags, Settings

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class ActionEvidence:
    """What the weights show of the action space. `classes` are the sizes of a discrete policy's heads."""

    width: int
    kind: Literal["discrete", "continuous"] | None = None
    classes: Sequence[int] = ()

    def fits(self, actions: Actions) -> bool:
        same_classes = len(self.classes) < 2 or actions.classes == list(self.classes)
        return actions.width == self.width and self.kind in (None, actions.kind) and same_classes

    def __str__(self) -> str:
        if self.kind == "discrete":
            return f"a choice among {' x '.join(map(str, self.classes))}"
        return f"{self.width} {'continuous values' if self.kind else 'action inputs'}"


@dataclass(frozen=True)
class _EnvSpaces:
    actions: Actions
    shapes: Shapes


@dataclass(frozen=True)
class _StatedActions:
    type: Literal["discrete", "continuous"]
    n: int = 0
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()


@dataclass
class Environment:
    """`recorded` is the id in the run's config, and is made only if something needs it."""

    flags: Flags
    settings: Settings
    recorded: str | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    aliases: Sequence[str | None] = ()
    """The config's other names for this environment. `--env` with one of them is ignored."""
    _failure: str = field(default="", init=False)

    @cached_property
    def _named(self) -> _EnvSpaces | None:
        if self.flags.env is None or self.flags.env in (self.recorded, *self.aliases):
            return None
        return _inspect_env(self.flags.env, self.flags.make_env)

    @cached_property
    def _spaces(self) -> _EnvSpaces | None:
        if self._named or not self.recorded:
            return self._named
        # An id such as module:Env-v0 would import code, and text arguments may be paths. A config may supply neither.
        harmless = self.recorded in gym.registry or (self.recorded.startswith("dmc_") and self.recorded.isidentifier())
        if harmless or self.recorded == self.flags.env:
            numbers = {name: value for name, value in self.arguments.items() if isinstance(value, int | float)}
            try:
                return _inspect_env(self.recorded, self.flags.make_env, numbers)
            except InputError as error:
                self._failure = f" ({error})"
        return None

    def shapes(self) -> Shapes:
        """The observation's shapes by key, if known. A lone array has the key ""."""
        return self._spaces.shapes if self._spaces else {}

    def actions(self, evidence: ActionEvidence, otherwise: Actions | None = None) -> Actions:
        if given := self._given_actions(evidence.width):
            source, actions = given
            if not evidence.fits(actions):
                raise InputError(f"{source} has the actions {actions}, but the checkpoint takes {evidence}")
            return actions
        if otherwise:
            return otherwise
        if self._spaces and evidence.fits(self._spaces.actions):
            return self._spaces.actions
        if evidence.kind == "discrete":
            return _discrete(evidence.classes)
        wanted = "the limits of its continuous actions" if evidence.kind else "its action space"
        third = "" if evidence.kind else f", or --set action='{{type: discrete, n: {evidence.width}}}'"
        raise InputError(
            f"the run does not record {wanted}{self._failure}: give --env ID or --action-limits LOW HIGH{third}"
        )

    def _given_actions(self, width: int) -> tuple[str, Actions] | None:
        stated = self.settings.get("action", _StatedActions)
        if self.flags.action_limits:
            low, high = (limits * width if len(limits) == 1 else limits for limits in self.flags.action_limits)
            return "--action-limits", Actions("continuous", low, high)
        if self._named:
            return f"--env {self.flags.env}", self._named.actions
        if stated and stated.type == "discrete":
            return "the setting action", _discrete([stated.n])
        return ("the setting action", Actions("continuous", stated.low, stated.high)) if stated else None

    def vector_widths(self, names: Sequence[str], decoded: Mapping[str, int], total: int) -> dict[str, int]:
        """An encoder shows only the sum of its keys' widths; a decoder shows each that it has."""
        known = {name: math.prod(shape) for name, shape in self.settings.get("vector_keys", Shapes, {}).items()}
        known |= decoded
        if sum(name not in known for name in names) > 1:
            known = {name: math.prod(shape) for name, shape in self.shapes().items()} | known
        missing = [name for name in names if name not in known]
        if len(missing) == 1:
            known[missing.pop()] = total - sum(known.get(name, 0) for name in names)
        if missing or sum(known[name] for name in names) != total:
            raise InputError(
                f"the run does not record how its {total} vector inputs divide among keys: "
                "give --set vector_keys='{KEY: [LENGTH], ...}', in the encoder's order"
            )
        return {name: known[name] for name in names}


def unit_actions(width: int, *, bounded: bool) -> Actions:
    """Actions that reach the model as they are."""
    return Actions("continuous", (-1.0,) * width, (1.0,) * width, bounded)


def _discrete(classes: Sequence[int]) -> Actions:
    return Actions("discrete", (0.0,) * len(classes), tuple(count - 1.0 for count in classes))


def _inspect_env(
    name: str, make_env: Callable[[str], gym.Env[Any, Any]], arguments: Mapping[str, Any] | None = None
) -> _EnvSpaces:
    try:
        with warnings.catch_warnings(action="ignore"):
            if name.startswith("dmc_") and ":" not in name:
                return _control_task(name)
            if "NoFrameskip" in name:
                import_module("ale_py")
            env = gym.make(name, **arguments) if arguments else make_env(name)
            env.close()
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot make the environment {name}: {error!s:.200}") from error
    space = env.observation_space
    keys = space.spaces if isinstance(space, gym.spaces.Dict) else {"": space}
    return _EnvSpaces(_scaled(env.action_space), {key: part.shape or () for key, part in keys.items()})


def _control_task(name: str) -> _EnvSpaces:
    """`dmc_DOMAIN_TASK`, as the Dreamers name the control suite's tasks."""
    domain, _, task = name.removeprefix("dmc_").replace("ball_in_cup", "cup").partition("_")
    domain, task = {"cup": ("ball_in_cup", task), "point": ("point_mass", task[5:])}.get(domain, (domain, task))
    env = import_module("dm_control.suite").load(domain, task)
    spec = env.action_spec()
    box = gym.spaces.Box(spec.minimum, spec.maximum, spec.shape, np.float64)
    return _EnvSpaces(_scaled(box), {key: part.shape for key, part in env.observation_spec().items()})


def _scaled(space: gym.Space[Any]) -> Actions:
    """The frameworks rescale each dimension that has limits, even if another has none."""
    actions = Actions.declared_by(space)
    if actions.bounded or not isinstance(space, gym.spaces.Box):
        return actions
    limited = np.isfinite(space.low) & np.isfinite(space.high)
    low, high = np.where(limited, space.low, -1.0), np.where(limited, space.high, 1.0)
    return Actions("continuous", tuple(low.ravel().tolist()), tuple(high.ravel().tolist()), bounded=False)
