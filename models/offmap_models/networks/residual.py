"""The convolutional block of IRIS's tokenizer and DIAMOND's U-Net. Maps are [batch, channels, height, width]."""

import math

from torch import Tensor, nn
from torch.nn.functional import silu


def group_norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(math.gcd(channels, max(1, channels // 32)), channels)


def convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1)


class ResidualBlock(nn.Module):
    """With a `condition` size, a vector scales and shifts the second norm (adaptive group normalisation)."""

    def __init__(self, inputs: int, outputs: int, condition: int = 0) -> None:
        super().__init__()
        self.first = nn.Sequential(group_norm(inputs), nn.SiLU(), convolution(inputs, outputs), group_norm(outputs))
        self.adapt = nn.Linear(condition, 2 * outputs) if condition else None
        self.second = convolution(outputs, outputs)
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, maps: Tensor, condition: Tensor | None = None) -> Tensor:
        hidden = self.first(maps)
        if self.adapt is not None:
            scale, shift = self.adapt(condition)[:, :, None, None].chunk(2, 1)
            hidden = hidden * (1 + scale) + shift
        following: Tensor = self.skip(maps) + self.second(silu(hidden))
        return following
