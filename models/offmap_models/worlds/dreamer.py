"""The network of every imported Dreamer. Frameworks differ only in the layers that its config lists."""

from collections.abc import Mapping

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from offmap.spaces import Spaces
from offmap_models.networks.autoencoder import Codec
from offmap_models.networks.config import LatentConfig, Layers
from offmap_models.networks.layer_specs import Stack, build_stack
from offmap_models.networks.layers import gated, mode
from offmap_models.worlds.family import Family
from offmap_models.worlds.latent import LatentModel


class DreamerConfig(LatentConfig):
    """Images are joined along their channels, and the other keys end to end, in the order of the model's spaces."""

    image_encoder: Stack = ()
    vector_encoder: Stack = ()
    embedding_size: PositiveInt
    """The image encoder's outputs, followed by the vector encoder's."""
    symlog_inputs: bool = False

    core_inputs: Stack
    """From [deter, stoch, action] to what every block of the GRU takes in."""
    core_gates: Stack
    """From each block's [deter, inputs] to its [reset, candidate, update]."""
    blocks: PositiveInt = 1
    core_repeats: Layers = 1
    """Each further pass takes the last one's result as its inputs, and starts from the same h."""
    learned_start: bool = False

    prior_net: Stack
    post_units: PositiveInt
    post_net: Stack
    """What follows the posterior's first linear layer, which has `post_units` outputs."""

    image_decoder: Stack = ()
    vector_decoder: Stack = ()
    decoded: tuple[str, ...] = ()
    """The keys that the two decoders give, in their order."""
    pixel_offset: float = 0.0
    """Added to the image decoder's outputs, it puts them in 0..1."""
    symlog_outputs: bool = False


def symlog(values: Tensor) -> Tensor:
    return values.sign() * values.abs().log1p()


def symexp(values: Tensor) -> Tensor:
    return values.sign() * (values.abs().exp() - 1)


class DreamerCoders(Codec):
    def __init__(self, spaces: Spaces, config: DreamerConfig) -> None:
        super().__init__()
        self._keys, self._config = spaces.observations, config
        self._images = [name for name, key in self._keys.items() if key.kind == "image"]
        self._others = [name for name in self._keys if name not in self._images]
        self._channels = {name: self._keys[name].shape[2] for name in config.decoded if name in self._images}
        self._widths = {name: self._keys[name].width for name in config.decoded if name in self._others}
        self.image_encoder = build_stack(config.image_encoder)
        self.vector_encoder = build_stack(config.vector_encoder)
        self.image_decoder = build_stack(config.image_decoder)
        self.vector_decoder = build_stack(config.vector_decoder)

    def fit_scales(self, observation: Mapping[str, Tensor]) -> None:
        """The scales are those that the weights were trained with."""

    def _maybe_symlog(self, name: str, value: Tensor, by_symlog: bool) -> Tensor:
        return symlog(value) if by_symlog and self._keys[name].kind == "vector" else value

    def encode(self, observation: Mapping[str, Tensor]) -> Tensor:
        parts = []
        if self._images:
            pixels = torch.cat([observation[name] for name in self._images], -1)
            parts.append(self.image_encoder((pixels / 255 - 0.5).permute(0, 3, 1, 2)))
        if self._others:
            values = [self._maybe_symlog(name, observation[name], self._config.symlog_inputs) for name in self._others]
            parts.append(self.vector_encoder(torch.cat(values, -1)))
        return torch.cat(parts, -1)

    def _decode_scaled(self, features: Tensor) -> dict[str, Tensor]:
        scaled: dict[str, Tensor] = {}
        if self._channels:
            pixels = self.image_decoder(features).permute(0, 2, 3, 1) + self._config.pixel_offset
            scaled.update(zip(self._channels, pixels.split(list(self._channels.values()), -1), strict=True))
        if self._widths:
            parts = self.vector_decoder(features).split(list(self._widths.values()), -1)
            for name, part in zip(self._widths, parts, strict=True):
                scaled[name] = part.softmax(-1) if self._keys[name].kind == "discrete" else part
        return scaled

    def _unscaled(self, name: str, value: Tensor) -> Tensor:
        if name in self._channels:
            return value * 255
        return symexp(value) if self._config.symlog_outputs and self._keys[name].kind == "vector" else value

    def _target(self, name: str, value: Tensor) -> Tensor:
        return value / 255 if name in self._channels else self._maybe_symlog(name, value, self._config.symlog_outputs)

    def decode(self, features: Tensor) -> dict[str, Tensor]:
        return {name: self._unscaled(name, value) for name, value in self._decode_scaled(features).items()}

    def error(self, features: Tensor, observation: Mapping[str, Tensor]) -> Tensor:
        total = features.new_zeros(len(features))
        for name, value in self._decode_scaled(features).items():
            total = total + 0.5 * (value - self._target(name, observation[name])).square().flatten(1).sum(1)
        return total


def _zero_head(features: int) -> nn.Sequential:
    """No score needs rewards, so these heads are not imported. Zero weights keep them from disturbing fine-tuning."""
    head = nn.Sequential(nn.Linear(features, 1))
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    return head


class Dreamer(LatentModel):
    config: DreamerConfig

    def __init__(self, spaces: Spaces, config: DreamerConfig) -> None:
        super().__init__(spaces, config)
        self.coders = DreamerCoders(spaces, config)
        self.core_inputs = build_stack(config.core_inputs)
        self.core_gates = build_stack(config.core_gates)
        self.start = nn.Parameter(torch.zeros(config.deter)) if config.learned_start else None
        self.prior_net = build_stack(config.prior_net)
        self.post_from_deter = nn.Linear(config.deter, config.post_units, bias=False)
        self.post_from_embedding = nn.Linear(config.embedding_size, config.post_units)
        self.post_net = build_stack(config.post_net)
        self.reward_head = _zero_head(config.deter + config.stoch)
        self.discount_head = _zero_head(config.deter + config.stoch)

    def initial_state(self) -> Tensor:
        if self.start is None:
            return super().initial_state()
        deter = self.start.tanh()[None]
        return torch.cat([deter, mode(self.prior(deter))], -1)[0]

    def advance(self, state: Tensor, action: Tensor) -> Tensor:
        blocks, size = self.config.blocks, self.config.deter // self.config.blocks
        deter = state[:, : self.config.deter].reshape(-1, blocks, size)
        passed: Tensor = self.core_inputs(torch.cat([state, action], -1))
        for _ in range(self.config.core_repeats):
            gates = self.core_gates(torch.cat([deter, passed[:, None].repeat(1, blocks, 1)], -1).flatten(1))
            passed = gated(deter, *gates.reshape(-1, blocks, 3 * size).split(size, -1)).flatten(1)
        return passed


FAMILY = Family(DreamerConfig, {}, build=Dreamer, fit=None)
