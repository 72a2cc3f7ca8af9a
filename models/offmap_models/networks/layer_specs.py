"""Layers as `model.json` describes them. A stack is a list of layers. Feature maps are channels first."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Literal, TypeAlias

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator
from torch import Tensor, nn

from offmap_models.networks.config import Stored


class _SquaredReLU(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        return values.relu().square()


OPERATIONS: dict[str, Callable[[], nn.Module]] = {
    "celu": nn.CELU,
    "clip": nn.Hardtanh,
    "elu": nn.ELU,
    "flatten": nn.Flatten,
    "gelu": nn.GELU,
    "gelu_tanh": partial(nn.GELU, "tanh"),
    "identity": nn.Identity,
    "leakyrelu": nn.LeakyReLU,
    "max_pool": partial(nn.MaxPool2d, 2),
    "mish": nn.Mish,
    "relu": nn.ReLU,
    "relu2": _SquaredReLU,
    "selu": nn.SELU,
    "sigmoid": nn.Sigmoid,
    "silu": nn.SiLU,
    "softplus": nn.Softplus,
    "tanh": nn.Tanh,
    "upsample": partial(nn.Upsample, scale_factor=2),
}


class Operation(Stored):
    """A layer with neither weights nor settings."""

    type: Literal["operation"] = "operation"
    name: str

    @field_validator("name")
    @classmethod
    def _known(cls, name: str) -> str:
        if name not in OPERATIONS:
            raise ValueError(f"this offmap has no operation {name!r}")
        return name

    def build(self) -> nn.Module:
        return OPERATIONS[self.name]()


class Linear(Stored):
    """With several blocks, each maps its own share of the inputs to its own share of the outputs."""

    type: Literal["linear"] = "linear"
    inputs: PositiveInt
    outputs: PositiveInt
    bias: bool
    blocks: PositiveInt = 1

    def build(self) -> nn.Module:
        return nn.Linear(self.inputs, self.outputs, self.bias) if self.blocks == 1 else _BlockLinear(self)


class Conv(Stored):
    type: Literal["conv"] = "conv"
    inputs: PositiveInt
    outputs: PositiveInt
    kernel: PositiveInt
    stride: PositiveInt
    padding: NonNegativeInt
    bias: bool
    transposed: bool = False

    def build(self) -> nn.Module:
        kind = nn.ConvTranspose2d if self.transposed else nn.Conv2d
        return kind(self.inputs, self.outputs, self.kernel, self.stride, self.padding, bias=self.bias)


class Pad(Stored):
    """Zeros before and after both axes of a map. A negative amount crops."""

    type: Literal["pad"] = "pad"
    before: int
    after: int

    def build(self) -> nn.Module:
        return nn.ZeroPad2d((self.before, self.after, self.before, self.after))


class Norm(Stored):
    """Over the features of a vector, or over the channels at each place of a map."""

    type: Literal["norm"] = "norm"
    kind: Literal["layer", "rms"]
    units: PositiveInt
    epsilon: PositiveFloat

    def build(self) -> nn.Module:
        return (_LayerNorm if self.kind == "layer" else _RMSNorm)(self.units, self.epsilon)


class Unflatten(Stored):
    type: Literal["unflatten"] = "unflatten"
    channels: PositiveInt
    height: PositiveInt
    width: PositiveInt

    def build(self) -> nn.Module:
        return nn.Unflatten(1, (self.channels, self.height, self.width))


class Branch(Stored):
    start: NonNegativeInt
    stop: PositiveInt
    layers: "Stack"


class Fork(Stored):
    """Each branch works on its own range of the inputs, and their results are joined."""

    type: Literal["fork"] = "fork"
    join: Literal["concatenate", "add"]
    branches: tuple[Branch, ...] = Field(min_length=1)

    def build(self) -> nn.Module:
        return _Fork(self)


Layer: TypeAlias = Operation | Linear | Conv | Pad | Norm | Unflatten | Fork
Stack: TypeAlias = tuple[Annotated[Layer, Field(discriminator="type")], ...]
Branch.model_rebuild()


def build_stack(layers: Sequence[Layer]) -> nn.Sequential:
    return nn.Sequential(*(layer.build() for layer in layers))


class _BlockLinear(nn.Module):
    def __init__(self, layer: Linear) -> None:
        super().__init__()
        self._blocks, self._inputs, self._outputs = layer.blocks, layer.inputs // layer.blocks, layer.outputs
        self.weight = nn.Parameter(torch.zeros(layer.blocks, self._inputs, layer.outputs // layer.blocks))
        self.bias = nn.Parameter(torch.zeros(layer.outputs)) if layer.bias else None

    def forward(self, values: Tensor) -> Tensor:
        blocks = values.reshape(-1, self._blocks, self._inputs).transpose(0, 1)
        outputs = (blocks @ self.weight).transpose(0, 1).reshape(-1, self._outputs)
        return outputs if self.bias is None else outputs + self.bias


class _LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        if input.ndim == 2:
            return super().forward(input)
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class _RMSNorm(nn.Module):
    """By hand, since the tracing exporter does not know `nn.RMSNorm`."""

    def __init__(self, units: int, epsilon: float) -> None:
        super().__init__()
        self._epsilon = epsilon
        self.weight = nn.Parameter(torch.ones(units))

    def forward(self, values: Tensor) -> Tensor:
        weight = self.weight if values.ndim == 2 else self.weight[:, None, None]
        return values * torch.rsqrt((values * values).mean(1, keepdim=True) + self._epsilon) * weight


class _Fork(nn.Module):
    def __init__(self, layer: Fork) -> None:
        super().__init__()
        self._adds = layer.join == "add"
        self._ranges = [slice(branch.start, branch.stop) for branch in layer.branches]
        self.branches = nn.ModuleList(build_stack(branch.layers) for branch in layer.branches)

    def forward(self, values: Tensor) -> Tensor:
        results: list[Tensor] = [net(values[:, part]) for part, net in zip(self._ranges, self.branches, strict=True)]
        return sum(results[1:], results[0]) if self._adds else torch.cat(results, -1)
