"""A ResNet's stem and first two stages, with batch normalisation folded into the convolutions."""

from typing import Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from offmap_models.networks.config import Stored

STAGES = 2
_STAGE_STRIDES = (4, 8)


class Conv(Stored):
    inputs: PositiveInt
    outputs: PositiveInt
    kernel: PositiveInt
    stride: PositiveInt

    def build(self) -> nn.Conv2d:
        return nn.Conv2d(self.inputs, self.outputs, self.kernel, self.stride, self.kernel // 2)


class Block(Stored):
    shortcut: Conv | None
    convs: list[Conv] = Field(min_length=1, max_length=3)


class ResNetConfig(Stored):
    kind: Literal["resnet"] = "resnet"
    stem: Conv
    stages: list[list[Block]] = Field(min_length=STAGES, max_length=STAGES)


class _Residual(nn.Module):
    def __init__(self, block: Block) -> None:
        super().__init__()
        self.shortcut = block.shortcut.build() if block.shortcut else nn.Identity()
        self.convs = nn.ModuleList(conv.build() for conv in block.convs)

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for index, conv in enumerate(self.convs):
            y = conv(y.relu() if index else y)
        out: Tensor = (y + self.shortcut(x)).relu()
        return out


class ResNet(nn.Module):
    cell = 16
    """The side of the square of input pixels that one feature vector stands for."""

    def __init__(self, config: ResNetConfig) -> None:
        super().__init__()
        self.stem = config.stem.build()
        self.stages = nn.ModuleList(nn.Sequential(*map(_Residual, blocks)) for blocks in config.stages)
        self.width = sum(blocks[-1].convs[-1].outputs for blocks in config.stages)

    def forward(self, images: Tensor) -> Tensor:
        """From [batch, 3, height, width] to [batch, features, height / cell, width / cell]."""
        x = functional.max_pool2d(self.stem(images).relu(), 3, 2, 1)
        pooled = []
        for stage, stride in zip(self.stages, _STAGE_STRIDES, strict=True):
            x = stage(x)
            pooled.append(functional.avg_pool2d(x, self.cell // stride))
        return torch.cat(pooled, 1)
