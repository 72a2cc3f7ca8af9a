"""Baselines that need no training: the distance from the last row, and from the nearest training row."""

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool1d

from offmap_models.lab.baselines.common import Rows, Sample, after_row_0, sizes

_BANK_ROWS = 4096
_SEARCH_FEATURES = 1024


class FrameDifference(nn.Module):
    def forward(self, rows: Rows) -> dict[str, Tensor]:
        return sizes(after_row_0(rows.x.diff(dim=0)))


class NearestNeighbour(nn.Module):
    """The difference from the nearest training row. The search runs on at most 1,024 pooled features."""

    bank: Tensor
    keys: Tensor
    lengths: Tensor

    def __init__(self, sample: Sample) -> None:
        super().__init__()
        x = sample.rows.x
        self._pool = -(-x.shape[1] // _SEARCH_FEATURES)
        self.register_buffer("bank", x[torch.randperm(len(x), device=x.device)[:_BANK_ROWS]])
        self.register_buffer("keys", avg_pool1d(self.bank, self._pool))
        self.register_buffer("lengths", self.keys.square().sum(1))

    def forward(self, rows: Rows) -> dict[str, Tensor]:
        distances = self.lengths.addmm(avg_pool1d(rows.x, self._pool), self.keys.T, alpha=-2)
        return sizes(rows.x - self.bank[distances.argmin(1)])
