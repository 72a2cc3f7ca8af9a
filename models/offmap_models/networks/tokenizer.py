"""The transformer's discrete autoencoder. A token stands for one tile of an image, or for a few features."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import mse_loss, normalize, pad

from offmap_models.networks.config import Stored
from offmap_models.networks.images import Tiling
from offmap_models.networks.observation_grids import Planes, TileLinear
from offmap_models.networks.residual import ResidualBlock, convolution, group_norm

_GRID = 4
_CONV_LEVELS = 4
_COMMITMENT = 0.25
# Turns cosines into logits. An encoding that matches a code gives the others almost no probability.
_SHARPNESS = 50.0


class TokenizerConfig(Stored):
    """A token is `codes` choices among `classes` vectors of `code_size`. IRIS's is one choice."""

    images: Literal["tile", "conv"]
    units: PositiveInt
    codes: PositiveInt
    classes: PositiveInt
    code_size: PositiveInt

    @property
    def token_size(self) -> int:
        return self.codes * self.code_size


class TileCoder(nn.Module):
    """A small autoencoder for each tile."""

    def __init__(self, config: TokenizerConfig, tiling: Tiling) -> None:
        super().__init__()
        self._tiling, self.tokens = tiling, tiling.count
        self.encoder = self._two_layers(tiling.size, config.units, config.token_size)
        self.decoder = self._two_layers(config.token_size, config.units, tiling.size)

    def _two_layers(self, inputs: int, units: int, outputs: int) -> nn.Sequential:
        first = TileLinear(self.tokens, inputs, units)
        # With no bias, all the positive values of a lone feature would point the same way, and share a code.
        nn.init.uniform_(first.bias, -(inputs**-0.5), inputs**-0.5)
        return nn.Sequential(first, nn.SiLU(), TileLinear(self.tokens, units, outputs))

    def encode(self, plane: Tensor) -> Tensor:
        encoded: Tensor = self.encoder(self._tiling.cut(plane))
        return encoded

    def decode(self, tokens: Tensor) -> Tensor:
        return self._tiling.join(self.decoder(tokens))


class ConvCoder(nn.Module):
    """Four halvings with two residual blocks each, so 16 tokens for a 64x64 image."""

    def __init__(self, config: TokenizerConfig, shape: tuple[int, ...]) -> None:
        super().__init__()
        side, depth = 1 << _CONV_LEVELS, config.units
        self._shape, self._grid = shape, (math.ceil(shape[0] / side), math.ceil(shape[1] / side))
        self._padding = (0, -shape[1] % side, 0, -shape[0] % side)
        self.tokens = math.prod(self._grid)
        self.encoder = nn.Sequential(convolution(shape[2], depth))
        self.decoder = nn.Sequential(convolution(config.token_size, depth))
        for _ in range(_CONV_LEVELS):
            self.encoder.extend(
                [ResidualBlock(depth, depth), ResidualBlock(depth, depth), convolution(depth, depth, stride=2)]
            )
            self.decoder.extend([nn.Upsample(scale_factor=2), ResidualBlock(depth, depth), ResidualBlock(depth, depth)])
        self.encoder.extend([group_norm(depth), nn.SiLU(), convolution(depth, config.token_size)])
        self.decoder.extend([group_norm(depth), nn.SiLU(), convolution(depth, shape[2])])

    def encode(self, plane: Tensor) -> Tensor:
        maps: Tensor = self.encoder(pad(plane.permute(0, 3, 1, 2), self._padding))
        return maps.flatten(2).transpose(1, 2)

    def decode(self, tokens: Tensor) -> Tensor:
        maps: Tensor = self.decoder(tokens.transpose(1, 2).reshape(-1, int(tokens.shape[2]), *self._grid))
        return maps[:, :, : self._shape[0], : self._shape[1]].permute(0, 2, 3, 1)


def _image_coder(config: TokenizerConfig, shape: tuple[int, ...]) -> TileCoder | ConvCoder:
    if config.images == "conv":
        return ConvCoder(config, shape)
    return TileCoder(config, Tiling(shape, math.ceil(shape[0] / _GRID), math.ceil(shape[1] / _GRID)))


class Tokenizer(nn.Module):
    """Vector quantisation on the unit sphere, where few codes fall out of use (Yu et al. 2022)."""

    def __init__(self, planes: Planes, config: TokenizerConfig) -> None:
        super().__init__()
        self._config = config
        self._coders = [_image_coder(config, shape) for shape in planes.image_shapes]
        if width := planes.features:
            self._coders.append(TileCoder(config, Tiling((1, width, 1), 1, math.ceil(width / _GRID**2))))
        self.coders = nn.ModuleList(self._coders)
        self.tokens = sum(coder.tokens for coder in self._coders)
        self.codebook = nn.Parameter(normalize(torch.randn(config.classes, config.code_size), dim=-1))

    def encode(self, planes: Sequence[Tensor]) -> Tensor:
        """Unit vectors, [batch, tokens x codes, code size]."""
        encoded = torch.cat([coder.encode(plane) for coder, plane in zip(self._coders, planes, strict=True)], 1)
        return normalize(encoded.reshape(-1, self.tokens * self._config.codes, self._config.code_size), dim=-1)

    def logits(self, encoded: Tensor) -> Tensor:
        return encoded @ (_SHARPNESS * normalize(self.codebook, dim=-1).T)

    def nearest(self, logits: Tensor) -> Tensor:
        """The vectors of the likeliest classes."""
        vectors = normalize(self.codebook, dim=-1).index_select(0, logits.argmax(-1).flatten())
        return vectors.reshape(-1, self.tokens * self._config.codes, self._config.code_size)

    def decode(self, vectors: Tensor) -> list[Tensor]:
        tokens = vectors.reshape(-1, self.tokens, self._config.token_size)
        parts = tokens.split([coder.tokens for coder in self._coders], 1)
        return [coder.decode(part) for coder, part in zip(self._coders, parts, strict=True)]

    def loss(self, planes: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """The reconstruction error and the quantisation error of a frame, and the logits, without gradients."""
        encoded = self.encode(planes)
        logits = self.logits(encoded).detach()
        vectors = self.nearest(logits)
        decoded = self.decode(encoded + (vectors - encoded).detach())
        errors = [mse_loss(*pair, reduction="sum") for pair in zip(decoded, planes, strict=True)]
        gaps = (vectors - encoded.detach()).square() + _COMMITMENT * (vectors.detach() - encoded).square()
        return 0.5 * torch.stack(errors).sum() / len(encoded), gaps.sum() / len(encoded), logits
