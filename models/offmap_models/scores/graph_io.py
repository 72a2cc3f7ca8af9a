"""What goes into and comes out of a model's scoring graph, whichever engine runs it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from offmap.spaces import Array

SIDES = ("prior", "post")
DRAWN = "drawn"
"""An input that an exported graph may have: the rows whose pictures are wanted."""


def observation_input(index: int) -> str:
    return f"observation_{index}"


def picture_output(side: str, index: int) -> str:
    return f"{side}_{index}"


@dataclass(frozen=True)
class GraphIO:
    """The inputs are `state`, `first`, `action`, each key's `observation_input` and perhaps `h`.

    The outputs are `next_state`, `scores`, `action_code` and a `picture_output` for each key that a side decodes.
    With images there is also `patches`: the errors of every patch, end to end, for each of the `patch_maps` in turn.
    `extras` names the model's own further outputs, each with the shape of one row.
    """

    state_size: int
    score_names: tuple[str, ...]
    outputs: tuple[str, ...]
    patch_maps: dict[str, int]
    extras: dict[str, tuple[int, ...]] = field(default_factory=dict)


class Engine(Protocol):
    """Runs the graph. It must be safe to call from several threads."""

    name: str
    layout: GraphIO

    def run(self, outputs: Sequence[str], inputs: dict[str, Array]) -> list[Array]: ...


def in_parts(
    run: Callable[[Sequence[str], dict[str, Array]], list[Array]],
    outputs: Sequence[str],
    inputs: dict[str, Array],
    most: int,
) -> list[Array]:
    """`run`, on at most `most` steps at a time."""
    count = len(next(iter(inputs.values())))
    if count <= most:
        return run(outputs, inputs)
    size = math.ceil(count / math.ceil(count / most))
    parts = [run(outputs, {name: array[i : i + size] for name, array in inputs.items()}) for i in range(0, count, size)]
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]
