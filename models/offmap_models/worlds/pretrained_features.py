"""A frozen pretrained encoder that gives each camera's patch features. Score sources predict them."""

import hashlib
from collections.abc import Mapping

import safetensors.torch
import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from offmap.errors import InputError
from offmap.spaces import Key, Spaces
from offmap_models.networks.config import Stored
from offmap_models.networks.encoders.hub import fetch_encoder
from offmap_models.networks.encoders.resnet import ResNet, ResNetConfig
from offmap_models.networks.encoders.vit import ViT, ViTConfig
from offmap_models.worlds.family import Family, Fitted, Preset, Training
from offmap_models.worlds.interface import Prediction, WorldModel

_FEATURES = 64
_ENCODED_A_SECOND = 10
_ASSUMED_RATE = 30
_CELL_PIXELS = 16
_FEWEST_CELLS_A_SIDE = 6
_IMAGENET_MEAN, _IMAGENET_SPREAD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class PretrainedConfig(Stored):
    encoder: str
    """Where the encoder came from. Its weights are among the model's own."""
    layers: ResNetConfig | ViTConfig | None = Field(None, discriminator="kind")
    """None if every image key already holds features."""
    encoder_sha256: str | None = None
    stride: PositiveInt = 1
    """Each camera is encoded once in this many steps."""


class PretrainedFeatures(WorldModel):
    """Its extras are `patch_features_N` for key number N: [batch, rows, columns, features], or zeros when not encoded.

    A picture's features are the encoder's, randomly projected to fewer, and then the colours of the cell's quarters.
    """

    mean: Tensor
    spread: Tensor

    def __init__(self, spaces: Spaces, config: PretrainedConfig) -> None:
        super().__init__(spaces)
        self._stride = config.stride
        self._images = [
            (i, name, key) for i, (name, key) in enumerate(spaces.observations.items()) if key.kind == "image"
        ]
        if config.layers:
            self.encoder = ResNet(config.layers) if isinstance(config.layers, ResNetConfig) else ViT(config.layers)
        widths = [key.shape[2] if key.content == "features" else self.encoder.width for *_, key in self._images]
        self.projections = nn.ModuleList(nn.Linear(width, _FEATURES, bias=False) for width in widths)
        self.register_buffer("mean", torch.tensor(_IMAGENET_MEAN)[:, None, None])
        self.register_buffer("spread", torch.tensor(_IMAGENET_SPREAD)[:, None, None])

    def initial_state(self) -> Tensor:
        return torch.zeros(1)

    def step(
        self, state: Tensor, observation: Mapping[str, Tensor], action: Tensor, h: Tensor | None = None
    ) -> tuple[Tensor, Prediction]:
        extras = {}
        for turn, ((index, name, key), projection) in enumerate(zip(self._images, self.projections, strict=True)):
            images = observation[name]
            # Cameras take turns, so that no step pays for all of them.
            due = state[:, 0] == turn % self._stride
            if images.is_cuda:  # A CUDA graph cannot change its batch.
                features = self._features(images, key, projection) * due[:, None, None, None]
            else:
                chosen = self._features(images[due], key, projection)
                padded = torch.cat([chosen.new_zeros(1, *map(int, chosen.shape[1:])), chosen])
                features = padded[due.long().cumsum(0) * due.long()]
            extras[f"patch_features_{index}"] = features
        return torch.where(state + 1 < self._stride, state + 1, 0.0), Prediction(extras=extras)

    def _features(self, images: Tensor, key: Key, projection: nn.Module) -> Tensor:
        if key.content == "features":
            projected: Tensor = projection(images / 255 + 1)
            return projected
        images = images.permute(0, 3, 1, 2)
        if key.shape[2] != 3:
            images = torch.cat([images.mean(1, keepdim=True)] * 3, 1)
        # Dividing by each colour's mean removes the brightness and warmth of the day's light.
        images = images / (128 if key.content == "depth" else images.mean((2, 3), keepdim=True) + 1)
        cell = min(_CELL_PIXELS, min(key.shape[:2]) / _FEWEST_CELLS_A_SIDE)
        size = tuple(round(side / cell) * self.encoder.cell for side in key.shape[:2])
        if size != key.shape[:2]:
            images = functional.interpolate(images, size, mode="bilinear")
        encoded = self.encoder((0.45 * images - self.mean) / self.spread)
        return torch.cat([projection(encoded.permute(0, 2, 3, 1)), _colours(images, self.encoder.cell)], 3)


def _colours(images: Tensor, cell: int) -> Tensor:
    """Brightness and two colour contrasts in each quarter of each cell. Encoders learn to care little for colour."""
    logs = (functional.avg_pool2d(images, cell // 2) + 0.1).log()
    red, green, blue = logs[:, :1], logs[:, 1:2], logs[:, 2:]
    grey = (red + green + blue) / 3
    opponents = torch.cat([grey, red - blue, green - grey], 1)
    return torch.cat([opponents[:, :, y::2, x::2] for y in (0, 1) for x in (0, 1)], 1).permute(0, 2, 3, 1)


def fit(training: Training) -> Fitted:
    """Reads no episode, so that calibration can use them all."""
    spaces = training.spaces
    images = [key for key in spaces.observations.values() if key.kind == "image"]
    if not images:
        raise InputError("a pretrained encoder needs an image key, and the episodes have none")
    name = training.preset.config["encoder"]
    layers, encoder = fetch_encoder(name) if any(key.content != "features" for key in images) else (None, None)
    config = PretrainedConfig(
        encoder=name,
        layers=layers,
        encoder_sha256=hashlib.sha256(safetensors.torch.save(encoder.state_dict())).hexdigest() if encoder else None,
        stride=max(1, round((spaces.rate or _ASSUMED_RATE) / _ENCODED_A_SECOND)),
    )
    world = PretrainedFeatures(spaces, config)
    if encoder:
        world.encoder.load_state_dict(encoder.state_dict())
    for weight in world.projections.parameters():
        nn.init.orthogonal_(weight)
    return Fitted(world, config=config.model_dump())


FAMILY = Family(
    PretrainedConfig,
    {"pretrained": Preset("pretrained_features", {"encoder": "microsoft/resnet-18"}, learns=False)},
    build=PretrainedFeatures,
    fit=fit,
)
