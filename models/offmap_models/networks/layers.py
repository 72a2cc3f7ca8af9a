"""Building blocks that the Dreamers share."""

import torch
from torch import Tensor, nn

from offmap_models.networks.config import RSSMConfig

_ACTIVATIONS: dict[str, type[nn.Module]] = {"elu": nn.ELU, "silu": nn.SiLU}


def activation(config: RSSMConfig) -> nn.Module:
    return _ACTIVATIONS[config.activation]()


def norm_and_activation(config: RSSMConfig, units: int) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(units) if config.layer_norm else nn.Identity(), activation(config))


def mlp(config: RSSMConfig, inputs: int, units: int, layers: int, outputs: int | None = None) -> nn.Sequential:
    stack = nn.Sequential()
    for layer in range(layers):
        stack.append(nn.Linear(units if layer else inputs, units))
        stack.extend(norm_and_activation(config, units))
    if outputs:
        stack.append(nn.Linear(units, outputs))
    return stack


class DreamerGRU(nn.Module):
    """Unlike `nn.GRUCell`, one norm covers all three gates, and the update gate is biased towards keeping the state."""

    def __init__(self, inputs: int, units: int) -> None:
        super().__init__()
        self._units = units
        self.linear = nn.Linear(inputs + units, 3 * units)
        self.norm = nn.LayerNorm(3 * units)

    def forward(self, inputs: Tensor, deter: Tensor) -> Tensor:
        gates = self.norm(self.linear(torch.cat([inputs, deter], -1)))
        return gated(deter, *gates.split(self._units, -1))


def gated(deter: Tensor, reset: Tensor, candidate: Tensor, update: Tensor) -> Tensor:
    """The next h, from the three gates before their nonlinearities."""
    candidate = torch.tanh(torch.sigmoid(reset) * candidate)
    return deter + torch.sigmoid(update - 1) * (candidate - deter)


def mode(logits: Tensor) -> Tensor:
    """The likeliest class of each group, one-hot and flattened."""
    # Python ints, so that the traced graph holds constants and does not compute the sizes.
    groups, classes = map(int, logits.shape[-2:])
    chosen = logits.argmax(-1, keepdim=True) == torch.arange(classes, device=logits.device)
    return chosen.to(logits.dtype).reshape(-1, groups * classes)


def sample(logits: Tensor) -> Tensor:
    """As `mode`, but drawn (Gumbel-max), with straight-through gradients."""
    probabilities = logits.softmax(-1).flatten(-2)
    drawn = mode(logits.detach() - torch.empty_like(logits).exponential_().log())
    return drawn + (probabilities - probabilities.detach())
