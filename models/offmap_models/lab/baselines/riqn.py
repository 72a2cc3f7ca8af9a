"""Recurrent implicit quantile networks (Danesh and Fern 2021): five of them, and their CUSUM.

Unlike the paper's, the first layer has a LayerNorm. The benchmark uses the best of three CUSUM drifts.
"""

import torch
from torch import Tensor, nn

from offmap_models.lab.baselines.common import MEMBERS, Linears, Rows, Sample, after_row_0, sizes

DRIFTS = (0.003, 0.03, 0.3)
_UNITS = 64
_COSINES = 128
# A whole episode's predictions of this many features fit a core's cache.
_CACHED_FEATURES = 256


class RIQN(nn.Module):
    """Predicts quantiles of each next feature from the observations so far. It sees no actions."""

    def __init__(self, sample: Sample) -> None:
        super().__init__()
        features = sample.rows.x.shape[1]
        # Without the norm, thousands of pixel inputs leave the first layer's ReLUs permanently off.
        self.embed = nn.Sequential(Linears(features, _UNITS), nn.LayerNorm(_UNITS), nn.ReLU())
        self.memories = nn.ModuleList(nn.GRU(_UNITS, _UNITS, batch_first=True) for _ in range(MEMBERS))
        self.mix = nn.Sequential(Linears(_UNITS, _UNITS), nn.ReLU())
        self.quantile = nn.Sequential(Linears(_COSINES, _UNITS), nn.ReLU())
        self.head = nn.Sequential(Linears(_UNITS, _UNITS), nn.ReLU())
        self.out = Linears(_UNITS, features)

    def _codes(self, x: Tensor, levels: Tensor) -> Tensor:
        """From [members, batch, time, features] and quantile `levels`, [..., 1]: the last layer's inputs."""
        embedded = self.embed(x[:, :, :-1].expand(MEMBERS, -1, -1, -1))
        remembered = torch.stack([gru(member)[0] for gru, member in zip(self.memories, embedded, strict=True)])
        state = self.mix(remembered + embedded)
        cosines = (torch.pi * torch.arange(_COSINES, device=x.device) * levels).cos()
        codes: Tensor = self.head(state * self.quantile(cosines))
        return codes

    def loss(self, sample: Sample) -> Tensor:
        rows, follows = sample.draw(8, 12)
        levels = torch.rand(*follows[..., 1:].shape, 1, device=sample.device)
        errors: Tensor = self.out(self._codes(rows.x, levels)) - rows.x[:, :, 1:]
        slopes = (errors.detach() > 0).float().sub_(levels).mul_(follows[..., 1:, None] / errors.numel())
        return errors.flatten() @ slopes.flatten()

    def _distances(self, x: Tensor) -> Tensor:
        """Of each next row from its quantiles, [time - 1, features]."""
        # Evenly spaced levels, one for each member: random ones would add their own noise to the CUSUM.
        levels = (torch.arange(MEMBERS, device=x.device) + 0.5) / MEMBERS
        codes, parts = self._codes(x[None, None], levels[:, None, None, None])[:, 0], []
        width = x.shape[1] if x.is_cuda else _CACHED_FEATURES
        for weight, bias, seen in zip(
            *(each.split(width, -1) for each in (*self.out.parameters(), x[1:])), strict=True
        ):
            parts.append((bias - seen).baddbmm_(codes, weight).abs_().mean(0))
        return torch.cat(parts, 1)

    def forward(self, rows: Rows) -> dict[str, Tensor]:
        distances = self._distances(rows.x)
        sums = after_row_0(two_sided_cusum(distances, distances.new_tensor(DRIFTS)))
        return sizes(after_row_0(distances)) | {f"cusum_{drift}": sums[:, i] for i, drift in enumerate(DRIFTS)}


def two_sided_cusum(values: Tensor, drifts: Tensor) -> Tensor:
    """[time, drifts]: the largest rising or falling CUSUM of any feature's first differences, from [time, features]."""
    signs, drifts = values.new_tensor([1, -1])[:, None], drifts[:, None, None]
    sums, largest = values.new_zeros(len(drifts), 2, values.shape[1]), values.new_zeros(len(values), len(drifts))
    for row, change in enumerate(values.diff(dim=0), 1):
        largest[row] = sums.add_(signs * change).sub_(drifts).relu_().amax((1, 2))
    return largest
