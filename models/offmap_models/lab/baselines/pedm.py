"""The probabilistic ensemble dynamics model, for vector observations."""

import torch
from torch import Tensor, nn
from torch.nn.functional import gaussian_nll_loss, softplus

from offmap_models.lab.baselines.common import MEMBERS, Linears, Rows, Sample, after_row_0


class PEDM(nn.Module):
    """Gaussian one-step models (Haider et al. 2023). A step scores its distance from the nearest of their samples."""

    def __init__(self, sample: Sample) -> None:
        super().__init__()
        features, units = sample.rows.x.shape[1], 200
        self.step_size = nn.Buffer(sample.rows.x.diff(dim=0).std(0).clamp(min=1e-6))
        self.layers = nn.Sequential(
            *(Linears(features + sample.rows.action.shape[1], units), nn.SiLU()),
            *(Linears(units, units), nn.SiLU(), Linears(units, 2 * features)),
        )

    def _predict(self, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        mean, spread = self.layers(torch.cat([rows.x[..., :-1, :], rows.action[..., 1:, :]], -1)).chunk(2, -1)
        return mean, softplus(spread) + 1e-3, rows.x.diff(dim=-2) / self.step_size

    def loss(self, sample: Sample) -> Tensor:
        rows, follows = sample.draw(256, 2)
        mean, deviation, change = self._predict(rows)
        return (gaussian_nll_loss(mean, change, deviation**2, reduction="none") * follows[..., 1:, None]).mean()

    def forward(self, rows: Rows) -> dict[str, Tensor]:
        mean, deviation, change = self._predict(Rows(*(part.expand(MEMBERS, -1, -1) for part in rows)))
        samples = mean + deviation * torch.randn(40, *mean.shape, device=mean.device)
        return {"error": after_row_0((samples - change).square().mean(-1).amin((0, 1)))}
