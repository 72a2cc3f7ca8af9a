"""The error of each patch of an image, inside the scoring graph."""

import torch
from torch import Tensor

from offmap_models.scores.patches import patch_weights


class PatchMeans(torch.nn.Module):
    """The mean absolute error of each patch of an image, [batch, patches], as two matrix products."""

    down: Tensor
    across: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        height, width, channels = shape
        self._lines = (-1, height, width * channels)
        across = torch.from_numpy(patch_weights(width)).repeat_interleave(channels, 1) / channels
        self.register_buffer("down", torch.from_numpy(patch_weights(height)))
        self.register_buffer("across", across.T.contiguous())

    def forward(self, error: Tensor) -> Tensor:
        return (self.down @ (error.reshape(self._lines) @ self.across)).flatten(1)
