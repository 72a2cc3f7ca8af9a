"""Converts a step's fields to the tensors that a world model takes."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from offmap.spaces import Spaces


class InputEncoder(nn.Module):
    """Works on any number of leading axes."""

    dimension: Tensor
    value: Tensor
    centre: Tensor
    radius: Tensor

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self._spaces = spaces
        actions = spaces.actions
        low, high = torch.tensor(actions.low), torch.tensor(actions.high)
        if actions.kind == "discrete":
            # Column j of the concatenated one-hot vectors asks whether `dimension[j]` equals `value[j]`.
            columns = [(i, low[i] + k) for i, classes in enumerate(actions.classes) for k in range(classes)]
            self.register_buffer("dimension", torch.tensor([i for i, _ in columns]))
            self.register_buffer("value", torch.stack([value for _, value in columns]).float())
        else:
            self.register_buffer("centre", ((high + low) / 2).float())
            self.register_buffer("radius", torch.where(high > low, (high - low) / 2, 1.0).float())

    def action(self, action: Tensor, first: Tensor) -> Tensor:
        if self._spaces.actions.kind == "discrete":
            code = (action.index_select(-1, self.dimension) == self.value).float()
        else:
            code = (action - self.centre) / self.radius
        return torch.where(first.unsqueeze(-1), 0.0, code)

    def observation(self, observation: Mapping[str, Tensor]) -> dict[str, Tensor]:
        encoded = {}
        for name, key in self._spaces.observations.items():
            value = observation[name].float()
            if key.classes:
                value = (value.unsqueeze(-1) == torch.arange(key.classes, device=value.device).float()).float()
            encoded[name] = value
        return encoded
