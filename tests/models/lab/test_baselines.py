"""The detectors that the benchmark compares with."""

import numpy as np
import torch

from offmap.spaces import Actions, Key, Spaces
from offmap_models.lab.baselines.common import Sample, fitted
from offmap_models.lab.baselines.distances import FrameDifference
from offmap_models.lab.baselines.riqn import RIQN, two_sided_cusum


def test_riqns_cusum_matches_its_recursion():
    values = torch.randn(30, 4, generator=torch.Generator().manual_seed(0))
    rising = falling = torch.zeros(4)
    for change, got in zip(values.diff(dim=0), two_sided_cusum(values, torch.tensor([0.1, 0.3]))[1:, 1], strict=True):
        rising, falling = (rising + change - 0.3).clamp(min=0), (falling - change - 0.3).clamp(min=0)
        assert torch.allclose(got, torch.maximum(rising, falling).max(), atol=1e-5)


def test_riqn_learns_to_beat_the_last_frame():
    spaces = Spaces({"image": Key("image", (8, 8, 1))}, Actions("discrete", (0.0,), (1.0,)))
    steps = np.zeros(64, spaces.dtype())
    steps["observation"]["image"][np.arange(64), np.arange(64) % 2 * 4, :] = 255
    torch.manual_seed(0)
    sample = Sample([steps], spaces, torch.device("cpu"))
    rows, riqn = sample.flatten(steps), fitted(RIQN(sample), sample, 120)
    with torch.no_grad():
        assert riqn(rows)["mean"].mean() < FrameDifference()(rows)["mean"].mean() / 4
