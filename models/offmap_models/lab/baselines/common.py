"""What the baselines share. Each is a module that turns one episode's `Rows` into named scores, [time] each."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from offmap.spaces import Spaces, Steps
from offmap_models.worlds.encoding import InputEncoder

MEMBERS = 5
Network = TypeVar("Network", bound=nn.Module)


class Rows(NamedTuple):
    """[..., time, features] and [..., time, action width]. Pixels are in 0..1, and vectors are standardised."""

    x: Tensor
    action: Tensor


class Sample:
    """Training episodes, end to end on a device, and the flattening that every baseline shares."""

    def __init__(self, episodes: Sequence[Steps], spaces: Spaces, device: torch.device) -> None:
        self.spaces, self.device = spaces, device
        self._encoder = InputEncoder(spaces).to(device)
        raw = [self._raw(steps) for steps in episodes]
        x = torch.cat([rows.x for rows in raw])
        pixel = [key.kind == "image" for key in spaces.observations.values() for _ in range(key.width)]
        deviation = x.std(0)
        self._centre = x.mean(0)
        self._spread = torch.where(torch.tensor(pixel, device=device), 255, torch.where(deviation > 0, deviation, 1))
        self.rows = Rows(x.sub_(self._centre).div_(self._spread), torch.cat([rows.action for rows in raw]))
        self._follows = torch.cat([torch.arange(len(steps), device=device) > 0 for steps in episodes])

    def _raw(self, steps: Steps) -> Rows:
        def tensor(array: Steps) -> Tensor:
            # Pinned, so that the copy need not wait for a GPU that other jobs share.
            values = torch.from_numpy(np.array(array))
            return values.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else values

        keys = self._encoder.observation(
            {name: tensor(steps["observation"][name]) for name in self.spaces.observations}
        )
        action = self._encoder.action(tensor(steps["action"]), tensor(np.arange(len(steps)) == 0))
        return Rows(torch.cat([value.reshape(len(steps), -1) for value in keys.values()], 1), action)

    def flatten(self, steps: Steps) -> Rows:
        x, action = self._raw(steps)
        return Rows(x.sub_(self._centre).div_(self._spread), action)

    def draw(self, batch: int, length: int) -> tuple[Rows, Tensor]:
        """A batch for each member, [members, batch, length, ...], and which rows follow from the row before."""
        starts = torch.randint(len(self._follows), (MEMBERS, batch, 1), device=self.device)
        index = (starts + torch.arange(length, device=self.device)) % len(self._follows)
        return Rows(self.rows.x[index], self.rows.action[index]), self._follows[index]


def sizes(error: Tensor) -> dict[str, Tensor]:
    size = error.abs()
    return {"mean": size.mean(-1), "worst": size.amax(-1)}


def after_row_0(values: Tensor) -> Tensor:
    return torch.cat([torch.zeros_like(values[:1]), values])


class Linears(nn.Module):
    """One linear layer for each member, as a single batched product over [members, ..., inputs]."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(MEMBERS, inputs, outputs).uniform_(-1, 1) / inputs**0.5)
        self.bias = nn.Parameter(torch.zeros(MEMBERS, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return self.bias.baddbmm(x.flatten(1, -2), self.weight).reshape(*x.shape[:-1], -1)


def fitted(network: Network, sample: Sample, updates: int) -> Network:
    optimizer = torch.optim.Adam(network.to(sample.device).parameters(), fused=True)
    for update in range(updates):
        optimizer.param_groups[0]["lr"] = 3e-3 * min(1, 2 * (1 - update / updates))
        optimizer.zero_grad()
        network.loss(sample).backward()  # type: ignore[operator]
        optimizer.step()
    return network
