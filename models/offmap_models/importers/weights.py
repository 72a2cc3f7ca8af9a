"""Reading a checkpoint's tensors as layers. Every size comes from their shapes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from offmap.errors import InputError


class Unsupported(InputError):
    def __init__(self, finding: str) -> None:
        super().__init__(f"unsupported architecture: {finding}")


@dataclass(frozen=True)
class Unit:
    """A linear layer or a convolution in PyTorch's layout, and the norm after it if there is one.

    A block-diagonal layer's weight is blocks x inputs x outputs.
    """

    name: str
    weight: Tensor
    bias: Tensor | None
    scale: Tensor | None = None
    shift: Tensor | None = None

    @property
    def blocks(self) -> int:
        return len(self.weight) if self.weight.ndim == 3 else 1

    @property
    def inputs(self) -> int:
        return self.blocks * self.weight.shape[1]

    @property
    def outputs(self) -> int:
        return self.blocks * self.weight.shape[2 if self.weight.ndim == 3 else 0]

    def rolled(self, last: int) -> "Unit":
        """For inputs whose `last` entries have moved to the front."""
        return replace(self, weight=self.weight.roll(last, 1))

    def reordered(self, order: Tensor) -> "Unit":
        """With the outputs of each block taken in `order`."""
        bias = None if self.bias is None else self.bias.reshape(self.blocks, -1)[:, order].flatten()
        return replace(self, weight=self.weight.index_select(2 if self.weight.ndim == 3 else 0, order), bias=bias)


def channels_first(height: int, width: int, channels: int) -> Tensor:
    """The permutation from a map flattened channels last to the same map flattened channels first."""
    return torch.arange(height * width * channels).reshape(height, width, channels).permute(2, 0, 1).flatten()


class Weights:
    """Tensors named `module.weight` and `module.bias`. It records which were read, so that unused ones are refused."""

    def __init__(self, tensors: object) -> None:
        if not isinstance(tensors, Mapping):
            raise Unsupported("the checkpoint holds no named tensors")
        # torch.compile and Fabric put their wrappers' names into the keys.
        self._tensors: dict[str, Any] = {
            re.sub(r"\b(_orig_mod|_forward_module)\.", "", str(name)): tensor for name, tensor in tensors.items()
        }
        self._read: set[str] = set()

    def modules(self, pattern: str) -> list[re.Match[str]]:
        """The modules whose names match, in the checkpoint's order."""
        names = (name.removesuffix(".weight") for name in self._tensors if name.endswith(".weight"))
        return [match for name in names if (match := re.fullmatch(pattern, name))]

    def tensor(self, name: str) -> Tensor | None:
        if name not in self._tensors:
            return None
        self._read.add(name)
        tensor = self._tensors[name]
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            raise Unsupported(f"{name!r} is not a floating-point tensor")
        if not tensor.isfinite().all():
            raise InputError(f"{name!r} holds NaN or infinity: the run has diverged, so import an earlier checkpoint")
        return tensor.detach().float()

    def units(self, *patterns: str) -> list[Unit]:
        """The layers that match each pattern in turn, ordered by the numbers in their names."""
        units: list[Unit] = []
        for pattern in patterns:
            for name in sorted((match[0] for match in self.modules(pattern)), key=_position):
                weight, bias = self.tensor(f"{name}.weight"), self.tensor(f"{name}.bias")
                assert weight is not None
                if weight.ndim > 1:
                    units.append(Unit(name, weight, bias))
                elif units and units[-1].scale is None:
                    units[-1] = replace(units[-1], scale=weight, shift=bias)
                else:
                    raise Unsupported(f"the norm {name!r} follows no layer")
        return units

    def some(self, *patterns: str) -> list[Unit]:
        if units := self.units(*patterns):
            return units
        raise Unsupported(f"the checkpoint has no layer named like {patterns[0]}")

    def one(self, *patterns: str) -> Unit:
        first, *others = self.some(*patterns)
        if others:
            raise Unsupported(f"the layer {others[0].name!r} is unknown")
        return first

    def refuse_unread(self, needed: str) -> None:
        if unread := [name for name in self._tensors if name not in self._read and re.match(needed, name)]:
            raise Unsupported(f"the tensor {unread[0]!r} belongs to no layer that offmap knows")


def _position(name: str) -> tuple[list[int], str]:
    return [int(number) for number in re.findall(r"\d+", name)], name
