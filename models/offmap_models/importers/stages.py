"""Turning a framework's layers into the stacks of `worlds.dreamer`, each layer together with its tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from offmap_models.importers.weights import Unit, Unsupported
from offmap_models.networks import layer_specs

_JAX_NAMES = {"gelu": "gelu_tanh", "leaky_relu": "leakyrelu", "none": "identity", "swish": "silu"}
_NO_ACTIVATIONS = {"clip", "flatten", "max_pool", "upsample"}


class Stage(NamedTuple):
    """`tensors` are in the order of the built layer's parameters."""

    layer: layer_specs.Layer
    tensors: tuple[Tensor, ...] = ()


Stages = list[Stage]


@dataclass(frozen=True)
class Style:
    """What follows a hidden layer. Its norm applies wherever the layer has a norm's weights."""

    activation: str
    norm: Literal["layer", "rms"] = "layer"
    epsilon: float = 1e-3

    def normed(self, unit: Unit) -> Stages:
        if unit.scale is None:
            return []
        shift = (torch.zeros_like(unit.scale) if unit.shift is None else unit.shift,)
        if self.norm == "rms" and unit.shift is not None:
            raise Unsupported(f"the norm after {unit.name!r} has a bias, though the config calls it an RMS norm")
        layer = layer_specs.Norm(kind=self.norm, units=len(unit.scale), epsilon=self.epsilon)
        return [Stage(layer, (unit.scale, *(shift if self.norm == "layer" else ())))]

    def after(self, unit: Unit) -> Stages:
        return self.normed(unit) + operation(self.activation)


def torch_activation(name: str) -> str:
    return _activation(name, name.removeprefix("torch.nn.").lower())


def jax_activation(name: str) -> str:
    return _activation(name, _JAX_NAMES.get(name, name))


def _activation(theirs: str, ours: str) -> str:
    if ours not in layer_specs.OPERATIONS or ours in _NO_ACTIVATIONS:
        raise Unsupported(f"the activation {theirs!r} is unknown")
    return ours


def operation(name: str) -> Stages:
    return [Stage(layer_specs.Operation(name=name))]


def unflatten(channels: int, height: int, width: int) -> Stages:
    return [Stage(layer_specs.Unflatten(channels=channels, height=height, width=width))]


def _with_bias(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, ...]:
    return (weight,) if bias is None else (weight, bias)


def linear(unit: Unit) -> Stages:
    layer = layer_specs.Linear(inputs=unit.inputs, outputs=unit.outputs, bias=unit.bias is not None, blocks=unit.blocks)
    weight = unit.weight[0].T if unit.weight.ndim == 3 and unit.blocks == 1 else unit.weight
    return [Stage(layer, _with_bias(weight, unit.bias))]


def hidden(units: Sequence[Unit], style: Style) -> Stages:
    return [stage for unit in units for stage in linear(unit) + style.after(unit)]


def mlp(units: Sequence[Unit], style: Style) -> Stages:
    """Hidden layers, and a last one that is plain."""
    return hidden(units[:-1], style) + linear(units[-1])


def conv(unit: Unit, stride: int, padding: int | None = None, *, transposed: bool = False) -> Stages:
    """`padding` is the amount before each axis, by default that of TensorFlow's SAME.

    The amount after it is such that the size is divided by the stride or, if transposed, multiplied by it.
    """
    kernel = unit.weight.shape[-1]
    before = (kernel - stride) // 2 if padding is None else padding
    after = kernel - stride - before
    both = max(0, min(before, after))
    sign = -1 if transposed else 1
    pad = layer_specs.Pad(before=sign * (before - both), after=sign * (after - both))
    rest = [] if before == after == both else [Stage(pad)]
    stages = plain_conv(unit, stride, both, transposed=transposed)
    return stages + rest if transposed else rest + stages


def plain_conv(unit: Unit, stride: int, padding: int = 0, *, transposed: bool = False) -> Stages:
    inputs, outputs = (unit.outputs, unit.inputs) if transposed else (unit.inputs, unit.outputs)
    layer = layer_specs.Conv(
        inputs=inputs,
        outputs=outputs,
        kernel=unit.weight.shape[-1],
        stride=stride,
        padding=padding,
        bias=unit.bias is not None,
        transposed=transposed,
    )
    return [Stage(layer, _with_bias(unit.weight, unit.bias))]


def chain(layers: Sequence[Stages], units: Sequence[Unit], style: Style, *, plain_last: bool = False) -> Stages:
    """Each of `layers`, followed by its unit's norm and the activation."""
    tails = [style.after(unit) for unit in units]
    if plain_last:
        tails[-1] = []
    return [stage for layer, tail in zip(layers, tails, strict=True) for stage in layer + tail]


def fork(join: Literal["concatenate", "add"], *parts: tuple[int, Stages | None]) -> Stages:
    """Consecutive parts of the inputs, each with its width and its layers, or None to leave it out."""
    branches, tensors, start = [], list[Tensor](), 0
    for width, stages in parts:
        if stages is not None:
            branches.append(layer_specs.Branch(start=start, stop=start + width, layers=tuple(s.layer for s in stages)))
            tensors += [tensor for stage in stages for tensor in stage.tensors]
        start += width
    return [Stage(layer_specs.Fork(join=join, branches=tuple(branches)), tuple(tensors))]
