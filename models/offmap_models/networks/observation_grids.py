"""Observations as normalised 2-D arrays ("planes"), for the transformer and the denoisers."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from offmap.spaces import Spaces
from offmap_models.networks.autoencoder import Scale


class Planes(nn.Module):
    """One plane, [batch, height, width, channels], for each image, then one of height 1 for all the other keys.

    `feature_gain` multiplies that last one.
    """

    def __init__(self, spaces: Spaces, feature_gain: float = 1.0) -> None:
        super().__init__()
        self._gain = feature_gain
        keys = spaces.observations
        self._images = [name for name, key in keys.items() if key.kind == "image"]
        self._widths = {name: key.width for name, key in keys.items() if key.kind != "image"}
        self._scales = {name: Scale(key, smallest_pixel_scale=64) for name, key in keys.items()}
        # Registered as a list, because key names may hold dots, which module names may not.
        self.scales = nn.ModuleList(self._scales.values())
        self.image_shapes = [keys[name].shape for name in self._images]
        self.features = sum(self._widths.values())

    def fit(self, observation: Mapping[str, Tensor]) -> None:
        for name, scale in self._scales.items():
            scale.fit(observation[name])

    def forward(self, observation: Mapping[str, Tensor]) -> list[Tensor]:
        scaled = {name: scale(observation[name]) for name, scale in self._scales.items()}
        planes = [scaled[name] for name in self._images]
        if self._widths:
            planes.append(self._gain * torch.cat([scaled[name] for name in self._widths], -1)[:, None, :, None])
        return planes

    def undo(self, planes: Sequence[Tensor]) -> dict[str, Tensor]:
        scaled = dict(zip(self._images, planes, strict=False))
        if self._widths:
            features = planes[-1].flatten(1) / self._gain
            scaled |= dict(zip(self._widths, features.split(list(self._widths.values()), 1), strict=True))
        return {name: scale.undo(scaled[name]) for name, scale in self._scales.items()}


class TileLinear(nn.Module):
    """A linear layer with other weights for each tile of [batch, tiles, inputs]."""

    def __init__(self, tiles: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(tiles, inputs, outputs).uniform_(-1, 1) / math.sqrt(inputs))
        self.bias = nn.Parameter(torch.zeros(tiles, outputs))

    def forward(self, tiles: Tensor) -> Tensor:
        return (tiles.transpose(0, 1) @ self.weight).transpose(0, 1) + self.bias
