"""Encodes observations to embeddings, and decodes states to observations in the environment's units."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from offmap.spaces import Key, Spaces
from offmap_models.networks.config import RSSMConfig
from offmap_models.networks.images import ConvDecoder, ConvEncoder, PatchDecoder, PatchEncoder
from offmap_models.networks.layers import mlp

# Pixels are divided by their deviation, so that small moving things matter to the loss.
# This floor keeps a camera's noise from being magnified too.
_SMALLEST_PIXEL_SCALE = 8.0
# Magnifies features. Otherwise the model would ignore them, because their error would be smaller than the KL cost.
_FEATURE_SCALE = 0.25


class Codec(nn.Module, ABC):
    """Whole observations to embeddings, and states back to observations in the environment's units."""

    @abstractmethod
    def fit_scales(self, observation: Mapping[str, Tensor]) -> None: ...

    def prepare(self, observation: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """The observation as `encode` and `error` take it, so that training need convert it only once."""
        return observation

    @abstractmethod
    def encode(self, observation: Mapping[str, Tensor]) -> Tensor: ...

    @abstractmethod
    def decode(self, features: Tensor) -> dict[str, Tensor]: ...

    @abstractmethod
    def error(self, features: Tensor, observation: Mapping[str, Tensor]) -> Tensor:
        """The negative log-likelihood of each row under unit Gaussians, less its constant."""


class Scale(nn.Module):
    """One key's normalisation. The mean image is subtracted from images, so that small moving things stand out."""

    centre: Tensor
    spread: Tensor

    def __init__(self, key: Key, smallest_pixel_scale: float = _SMALLEST_PIXEL_SCALE) -> None:
        super().__init__()
        self._kind, self._smallest_pixel_scale = key.kind, smallest_pixel_scale
        self.register_buffer("centre", torch.zeros(key.shape or (key.width,)))
        self.register_buffer("spread", torch.ones(() if key.kind == "image" else (key.width,)))

    def fit(self, rows: Tensor) -> None:
        self.centre.copy_(rows.mean(0))
        if self._kind == "image":
            self.spread.copy_((2 * (rows - self.centre).std()).clamp(min=self._smallest_pixel_scale))
        elif self._kind == "vector":
            deviation = rows.std(0, correction=0)
            varies = deviation > 1e-6 * self.centre.abs() + 1e-12
            self.spread.copy_(torch.where(varies, _FEATURE_SCALE * deviation, 1.0))
        else:
            self.spread.fill_(_FEATURE_SCALE)

    def forward(self, value: Tensor) -> Tensor:
        return (value - self.centre).mul_(1 / self.spread)

    def undo(self, value: Tensor) -> Tensor:
        return value * self.spread + self.centre


class Coders(Codec):
    """One encoder and decoder for each image, and one pair for all other keys together."""

    def __init__(self, spaces: Spaces, config: RSSMConfig) -> None:
        super().__init__()
        keys = spaces.observations
        self._images = [name for name, key in keys.items() if key.kind == "image"]
        self._widths = {name: key.width for name, key in keys.items() if key.kind != "image"}
        self._scales = {name: Scale(key) for name, key in keys.items()}
        # Lists, because key names may hold dots, which module names may not.
        self.scales = nn.ModuleList(self._scales.values())
        patches = config.images == "patch"
        encoders = [(PatchEncoder if patches else ConvEncoder)(config, keys[name].shape) for name in self._images]
        self.image_encoders = nn.ModuleList(encoders)
        self.image_decoders = nn.ModuleList(
            (PatchDecoder if patches else ConvDecoder)(config, keys[name].shape) for name in self._images
        )
        self.embedding_size = sum(encoder.outputs for encoder in encoders)
        if self._widths:
            width, features = sum(self._widths.values()), config.deter + config.stoch
            self.vector_encoder = mlp(config, width, config.mlp_units, config.mlp_layers)
            self.vector_decoder = mlp(config, features, config.mlp_units, config.mlp_layers, width)
            self.embedding_size += config.mlp_units

    def fit_scales(self, observation: Mapping[str, Tensor]) -> None:
        for name, scale in self._scales.items():
            scale.fit(observation[name])

    def prepare(self, observation: Mapping[str, Tensor]) -> dict[str, Tensor]:
        scaled = {name: scale(observation[name]) for name, scale in self._scales.items()}
        for name, encoder in zip(self._images, self.image_encoders, strict=True):
            assert isinstance(encoder, PatchEncoder | ConvEncoder)
            scaled[name] = encoder.cut(scaled[name])
        return scaled

    def _vectors(self, prepared: Mapping[str, Tensor]) -> Tensor:
        return torch.cat([prepared[name] for name in self._widths], -1)

    def encode(self, observation: Mapping[str, Tensor]) -> Tensor:
        parts = [encoder(observation[name]) for name, encoder in zip(self._images, self.image_encoders, strict=True)]
        if self._widths:
            parts.append(self.vector_encoder(self._vectors(observation)))
        return torch.cat(parts, -1)

    def decode(self, features: Tensor) -> dict[str, Tensor]:
        scaled = {name: decoder(features) for name, decoder in zip(self._images, self.image_decoders, strict=True)}
        if self._widths:
            parts = self.vector_decoder(features).split(list(self._widths.values()), -1)
            scaled |= dict(zip(self._widths, parts, strict=True))
        return {name: self._scales[name].undo(value) for name, value in scaled.items()}

    def error(self, features: Tensor, observation: Mapping[str, Tensor]) -> Tensor:
        errors = []
        for name, decoder in zip(self._images, self.image_decoders, strict=True):
            assert isinstance(decoder, PatchDecoder | ConvDecoder)
            errors.append(decoder.squared_error(features, observation[name]))
        if self._widths:
            errors.append((self.vector_decoder(features) - self._vectors(observation)).square().sum(1))
        return 0.5 * torch.stack(errors).sum(0)
