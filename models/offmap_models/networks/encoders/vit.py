"""The first layers of a vision transformer such as DINOv2."""

from typing import Literal

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from offmap_models.networks.config import Layers, Stored


class ViTConfig(Stored):
    kind: Literal["vit"] = "vit"
    width: PositiveInt
    heads: PositiveInt
    hidden: PositiveInt
    layers: Layers
    patch: PositiveInt
    positions: PositiveInt
    """The side of the grid that it was trained on."""
    epsilon: PositiveFloat


class _Layer(nn.Module):
    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        width, self._heads = config.width, config.heads
        self.norms = nn.ModuleList(nn.LayerNorm(width, config.epsilon) for _ in range(2))
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, config.hidden), nn.Linear(config.hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        y = self.norms[0](x)
        # Every size but the batch's is stated, because ONNX Runtime reads a batch of 0 as "keep this axis".
        tokens, width = int(x.shape[1]), self.mix.in_features
        shape = (-1, tokens, self._heads, width // self._heads)
        query, key, value = (part(y).reshape(shape).transpose(1, 2) for part in (self.query, self.key, self.value))
        attention = (query @ key.transpose(2, 3) / shape[3] ** 0.5).softmax(3)
        x = x + self.mix((attention @ value).transpose(1, 2).reshape(-1, tokens, width))
        out: Tensor = x + self.down(functional.gelu(self.up(self.norms[1](x))))
        return out


class ViT(nn.Module):
    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.cell, self.width = config.patch, config.width
        self.patches = nn.Conv2d(3, config.width, config.patch, config.patch)
        self.summary = nn.Parameter(torch.zeros(1, 1, config.width))
        self.positions = nn.Parameter(torch.zeros(1, config.width, config.positions, config.positions))
        self.layers = nn.Sequential(*(_Layer(config) for _ in range(config.layers)))

    def forward(self, images: Tensor) -> Tensor:
        """From [batch, 3, height, width] to [batch, features, height / cell, width / cell]."""
        grid = self.patches(images)
        size = (int(grid.shape[2]), int(grid.shape[3]))
        grid = grid + functional.interpolate(self.positions, size, mode="bicubic")
        tokens = grid.reshape(-1, self.width, size[0] * size[1]).transpose(1, 2)
        tokens = self.layers(torch.cat([0 * tokens[:, :1] + self.summary, tokens], 1))
        return functional.layer_norm(tokens[:, 1:], (self.width,)).transpose(1, 2).reshape(-1, self.width, *size)
