"""Image encoders and decoders. Images are normalised, [batch, height, width, channels].

An encoder's `cut` lays them out for itself and for its decoder's `squared_error`.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from offmap.errors import InputError
from offmap.spaces import shape_text
from offmap_models.networks.config import RSSMConfig
from offmap_models.networks.layers import activation, mlp

TILE = 8
_CONV_SIDE = 64


class Tiling:
    """Cuts planes of one shape into [batch, count, size], in reading order. Tiles at the far edges are padded."""

    def __init__(self, shape: tuple[int, ...], height: int, width: int) -> None:
        self.shape, self._height, self._width = shape, height, width
        self.rows, self.columns = math.ceil(shape[0] / height), math.ceil(shape[1] / width)
        self.count, self.size = self.rows * self.columns, height * width * shape[2]
        self._padding = (0, 0, 0, self.columns * width - shape[1], 0, self.rows * height - shape[0])

    def padded(self, plane: Tensor) -> Tensor:
        return pad(plane, self._padding) if any(self._padding) else plane

    def cropped(self, plane: Tensor) -> Tensor:
        return plane[:, : self.shape[0], : self.shape[1]] if any(self._padding) else plane

    def cut(self, plane: Tensor) -> Tensor:
        strips = self.padded(plane).reshape(-1, self._height, self.columns, self._width * self.shape[2])
        return strips.transpose(1, 2).reshape(-1, self.count, self.size)

    def join(self, tiles: Tensor) -> Tensor:
        strips = tiles.reshape(-1, self.columns, self._height, self._width * self.shape[2]).transpose(1, 2)
        return self.cropped(strips.reshape(-1, self.rows * self._height, self.columns * self._width, self.shape[2]))


class PatchEncoder(nn.Module):
    """Embeds each 8x8 tile alone, then mixes the tiles: a fraction of a convolution stack's arithmetic."""

    def __init__(self, config: RSSMConfig, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._tiling = Tiling(shape, TILE, TILE)
        self._mixed = self._tiling.count * config.image_depth
        self.outputs = config.hidden
        self.tile = nn.Sequential(nn.Linear(self._tiling.size, config.image_depth), nn.ReLU())
        self.mix = mlp(config, self._mixed, self.outputs, 1)

    def cut(self, images: Tensor) -> Tensor:
        """[batch * tiles, a tile's values]."""
        return self._tiling.cut(images).reshape(-1, self._tiling.size)

    def forward(self, tiles: Tensor) -> Tensor:
        embedding: Tensor = self.mix(self.tile(tiles).reshape(-1, self._mixed))
        return embedding


class PatchDecoder(nn.Module):
    def __init__(self, config: RSSMConfig, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._tiling, self._depth = Tiling(shape, TILE, TILE), config.image_depth
        codes = self._tiling.count * self._depth
        self.spread = mlp(config, config.deter + config.stoch, config.hidden, 1, codes).append(nn.ReLU())
        self.tile = nn.Linear(self._depth, self._tiling.size)
        # Start with every ReLU active and the output at the mean image. From a random start, training reaches
        # that image by turning all the ReLUs off, and in a still scene they never recover.
        with torch.no_grad():
            self.spread[-2].get_parameter("weight").mul_(0.1)
            self.spread[-2].get_parameter("bias").fill_(0.5)
            self.tile.bias.copy_(-0.5 * self.tile.weight.sum(1))

    def forward(self, features: Tensor) -> Tensor:
        return self.join(self.tile(self.spread(features).reshape(-1, self._depth)))

    def join(self, tiles: Tensor) -> Tensor:
        return self._tiling.join(tiles)

    def squared_error(self, features: Tensor, tiles: Tensor) -> Tensor:
        """Each row's squared error. The square is expanded, since decoding images would double an update's time."""
        codes, weight, bias = self.spread(features).reshape(-1, self._depth), self.tile.weight, self.tile.bias
        along = torch.addmm(bias @ weight, tiles, weight, alpha=-1)
        errors: Tensor = (codes * torch.addmm(along, codes, weight.T @ weight, beta=2)).sum(1)
        errors = errors + tiles.norm(dim=1).square() - 2 * (tiles @ bias) + bias @ bias
        return errors.reshape(-1, self._tiling.count).sum(1)


class ConvEncoder(nn.Module):
    """DreamerV2's four stride-2 convolutions. Smaller images are padded to 64x64."""

    def __init__(self, config: RSSMConfig, shape: tuple[int, ...]) -> None:
        super().__init__()
        if max(shape[:2]) > _CONV_SIDE:
            raise InputError(f"this architecture takes images of at most 64x64, not {shape_text(shape[:2])}")
        self._tiling = Tiling(shape, _CONV_SIDE, _CONV_SIDE)
        depths = [shape[2], *(config.image_depth << level for level in range(4))]
        self.outputs = depths[-1] * 2 * 2
        self.layers = nn.Sequential()
        for level in range(4):
            self.layers.extend([nn.Conv2d(depths[level], depths[level + 1], 4, 2), activation(config)])

    def cut(self, images: Tensor) -> Tensor:
        return images

    def forward(self, images: Tensor) -> Tensor:
        maps: Tensor = self.layers(self._tiling.padded(images).permute(0, 3, 1, 2))
        return maps.flatten(1)


class ConvDecoder(nn.Module):
    def __init__(self, config: RSSMConfig, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._tiling, depth = Tiling(shape, _CONV_SIDE, _CONV_SIDE), config.image_depth
        self.spread = nn.Linear(config.deter + config.stoch, 32 * depth)
        # DreamerV2's first transposed convolution, 5x5 on a 1x1 map, is a linear layer, and faster as one.
        self.grow = nn.Linear(32 * depth, 4 * depth * 5 * 5)
        self.layers = nn.Sequential(
            activation(config),
            nn.Unflatten(1, (4 * depth, 5, 5)),
            nn.ConvTranspose2d(4 * depth, 2 * depth, 5, 2),
            activation(config),
            nn.ConvTranspose2d(2 * depth, depth, 6, 2),
            activation(config),
            nn.ConvTranspose2d(depth, shape[2], 6, 2),
        )

    def forward(self, features: Tensor) -> Tensor:
        return self._tiling.cropped(self.layers(self.grow(self.spread(features))).permute(0, 2, 3, 1))

    def squared_error(self, features: Tensor, images: Tensor) -> Tensor:
        errors: Tensor = (self(features) - images).square().flatten(1).sum(1)
        return errors
