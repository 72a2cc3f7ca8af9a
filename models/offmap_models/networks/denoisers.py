"""Networks that estimate a clean plane from a noisy one and the planes before it.

Each has two stages. `read` encodes the history once a step, and gives a summary for all the planes to share.
`forward` runs once for each noise level, `sigma`, which is [batch, 1, 1, 1].
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad, silu

from offmap_models.networks.images import Tiling
from offmap_models.networks.residual import ResidualBlock, convolution, group_norm

SIGMA_DATA = 0.5
_LEVELS = 4
_BLOCKS = 2
_FREQUENCIES = 8


def _unit_variance(noisy: Tensor, sigma: Tensor) -> Tensor:
    return noisy * (sigma.square() + SIGMA_DATA**2).rsqrt()


class NoiseEmbedding(nn.Module):
    frequencies: Tensor

    def __init__(self, units: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.logspace(-1, 0.5, _FREQUENCIES))
        self.linear = nn.Linear(2 * _FREQUENCIES, units)

    def forward(self, sigma: Tensor) -> Tensor:
        angles = sigma.flatten(1).log() * self.frequencies
        embedding: Tensor = self.linear(torch.cat([angles.cos(), angles.sin()], 1))
        return embedding


class TileDenoiser(nn.Module):
    """Predicts each tile's mean and spread, and gives the best estimate for a Gaussian with those.

    That is EDM's skip connection with a learned centre and width. EDM's own would make the network cancel the
    noise in every pixel, which one narrower than its tiles cannot do.
    """

    def __init__(self, tiling: Tiling, frames: int, depth: int, units: int) -> None:
        super().__init__()
        self._tiling, self._depth = tiling, depth
        self.past = nn.Linear(frames * tiling.size, depth)
        self.neighbours = convolution(depth, depth) if tiling.count > 1 else nn.Conv2d(depth, depth, 1)
        self.gather = nn.Linear(tiling.count * depth, units)
        self.scatter = nn.Linear(units, tiling.count * depth)
        self.present = nn.Linear(tiling.size, depth, bias=False)
        self.noise = NoiseEmbedding(depth)
        self.mix = nn.Sequential(nn.SiLU(), nn.Linear(depth, depth), nn.SiLU())
        self.change = nn.Linear(depth, tiling.size)
        self.gates = nn.Linear(depth, 2)
        for layer in (self.present, self.change):
            nn.init.zeros_(layer.weight)

    def read(self, history: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        tiles = [self._tiling.cut(plane) for plane in history]
        local = silu(self.past(torch.cat(tiles, -1)))
        maps = local.reshape(-1, self._tiling.rows, self._tiling.columns, self._depth).permute(0, 3, 1, 2)
        nearby = self.neighbours(maps).permute(0, 2, 3, 1).flatten(1, 2)
        return self.gather(local.flatten(1)), [local + nearby, tiles[-1]]

    def condition(self, digest: list[Tensor], shared: Tensor) -> list[Tensor]:
        local, last = digest
        return [local + self.scatter(shared).reshape(-1, self._tiling.count, self._depth), last]

    def forward(self, noisy: Tensor, sigma: Tensor, context: list[Tensor]) -> Tensor:
        features, last = context
        tiles, level = self._tiling.cut(noisy), sigma.flatten(2)
        hidden = features + _unit_variance(self.present(tiles), level) + self.noise(sigma)[:, None]
        hidden = hidden + self.mix(hidden)
        keep, log_spread = self.gates(hidden).split(1, -1)
        mean = keep * last + self.change(hidden)
        return self._tiling.join(mean + torch.sigmoid(2 * (log_spread - 2 - level.log())) * (tiles - mean))


class UNetDenoiser(nn.Module):
    """DIAMOND's: the history is stacked onto the noisy image, with EDM's preconditioning (Karras et al. 2022)."""

    def __init__(self, shape: tuple[int, ...], frames: int, depth: int, units: int) -> None:
        super().__init__()
        side = 1 << (_LEVELS - 1)
        self._shape, self._units = shape, units
        self._padding = (0, -shape[1] % side, 0, -shape[0] % side)
        self.noise = NoiseEmbedding(units)
        self.enter = convolution((frames + 1) * shape[2], depth)
        self.down = nn.ModuleList(ResidualBlock(depth, depth, units) for _ in range(_LEVELS * _BLOCKS))
        self.halve = nn.ModuleList(convolution(depth, depth, stride=2) for _ in range(_LEVELS - 1))
        self.up = nn.ModuleList(ResidualBlock(2 * depth, depth, units) for _ in range(_LEVELS * _BLOCKS))
        self.leave = nn.Sequential(group_norm(depth), nn.SiLU(), convolution(depth, shape[2]))

    def read(self, history: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        return history[0].new_zeros(1, self._units), history

    def condition(self, digest: list[Tensor], shared: Tensor) -> list[Tensor]:
        return [*digest, shared]

    def forward(self, noisy: Tensor, sigma: Tensor, context: list[Tensor]) -> Tensor:
        *history, shared = context
        stacked = torch.cat([*history, _unit_variance(noisy, sigma)], -1).permute(0, 3, 1, 2)
        maps = self._network(pad(stacked, self._padding), silu(shared + self.noise(sigma)))
        output = maps[:, :, : self._shape[0], : self._shape[1]].permute(0, 2, 3, 1)
        variance = sigma.square() + SIGMA_DATA**2
        return SIGMA_DATA**2 / variance * noisy + sigma * SIGMA_DATA * variance.rsqrt() * output

    def _network(self, stacked: Tensor, condition: Tensor) -> Tensor:
        maps, skips = self.enter(stacked), []
        for index, block in enumerate(self.down):
            if index and index % _BLOCKS == 0:
                maps = self.halve[index // _BLOCKS - 1](maps)
            maps = block(maps, condition)
            skips.append(maps)
        for index, block in enumerate(self.up):
            if index and index % _BLOCKS == 0:
                maps = interpolate(maps, scale_factor=2)
            maps = block(torch.cat([maps, skips.pop()], 1), condition)
        output: Tensor = self.leave(maps)
        return output
