"""A world model in the manner of DIAMOND (Alonso et al. 2024): a denoiser conditioned on the last frames and actions.

The state is the last rows, oldest first, each as [1 if it is filled, its action, its planes].
The prior is the last frame, noised heavily and denoised. The posterior is the seen frame, noised lightly and denoised
once. The noise is stored with the weights, so scores repeat.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from offmap.spaces import Spaces
from offmap_models.networks.config import MOST_LAYERS, Layers, Stored
from offmap_models.networks.denoisers import SIGMA_DATA, TileDenoiser, UNetDenoiser
from offmap_models.networks.formulas import pp_mare
from offmap_models.networks.images import Tiling
from offmap_models.networks.observation_grids import Planes
from offmap_models.worlds.families import gradient_descent
from offmap_models.worlds.family import Family, Preset
from offmap_models.worlds.interface import Prediction, Sequences, TrainableWorldModel

_TILE = 8
_LOG_SIGMA_DEVIATION = 1.2
_SMALLEST_GAP = 1e-3
# Scales features to the spread that the noise levels assume. With a larger gain, the noise would not hide them.
_FEATURE_GAIN = 0.125


class DiffusionConfig(Stored):
    """Stored in `model.json`. `sigmas` are the sampler's noise levels; `post_sigma` is added to a seen frame."""

    frames: Layers
    images: Literal["tile", "unet"]
    depth: PositiveInt
    units: PositiveInt
    sigmas: tuple[PositiveFloat, ...] = Field(min_length=1, max_length=MOST_LAYERS)
    post_sigma: PositiveFloat
    mean_log_sigma: float


def _image_denoiser(config: DiffusionConfig, shape: tuple[int, ...]) -> TileDenoiser | UNetDenoiser:
    if config.images == "unet":
        return UNetDenoiser(shape, config.frames, config.depth, config.units)
    return TileDenoiser(Tiling(shape, _TILE, _TILE), config.frames, config.depth, config.units)


def simplicity(expected: list[Tensor], reconstructed: list[Tensor]) -> Tensor:
    """The reciprocal of PP-Mare, on normalised planes.

    A denoiser follows its history, so a scene that things have vanished from is soon easier to predict than any
    nominal one. Errors that are too small are as untypical as errors that are too large (Nalisnick et al. 2019).
    """
    return 1 / (pp_mare(expected, reconstructed) + _SMALLEST_GAP)


class Diffusion(TrainableWorldModel):
    noise: Tensor

    def __init__(self, spaces: Spaces, config: DiffusionConfig) -> None:
        super().__init__(spaces)
        self.config = config
        self.planes = Planes(spaces, _FEATURE_GAIN)
        self._shapes = list(self.planes.image_shapes)
        self._denoisers = [_image_denoiser(config, shape) for shape in self._shapes]
        if width := self.planes.features:
            self._shapes.append((1, width, 1))
            whole = Tiling(self._shapes[-1], 1, width)
            self._denoisers.append(TileDenoiser(whole, config.frames, config.units, config.units))
        self.denoisers = nn.ModuleList(self._denoisers)
        self._sizes = [math.prod(shape) for shape in self._shapes]
        self._lead = 1 + spaces.actions.width
        self._row_size = self._lead + sum(self._sizes)
        self.embed_actions = nn.Linear(config.frames * self._lead + spaces.actions.width, config.units)
        self.share = nn.Sequential(nn.SiLU(), nn.Linear(config.units, config.units), nn.SiLU())
        # Drawn once and stored with the weights, so that scores repeat on every machine.
        self.register_buffer("noise", torch.randn(1, sum(self._sizes)))

    def initial_state(self) -> Tensor:
        return self.noise.new_zeros(self.config.frames * self._row_size)

    def _as_planes(self, flat: Tensor) -> list[Tensor]:
        return [part.reshape(-1, *shape) for part, shape in zip(flat.split(self._sizes, 1), self._shapes, strict=True)]

    @staticmethod
    def _row(planes: Sequence[Tensor], action: Tensor) -> Tensor:
        return torch.cat([torch.ones_like(action[:, :1]), action, *(plane.flatten(1) for plane in planes)], 1)

    def contexts(self, rows: Sequence[Tensor], action: Tensor) -> list[list[Tensor]]:
        """Each denoiser's conditioning, from the earlier rows and the action taken since."""
        histories = zip(*(self._as_planes(row[:, self._lead :]) for row in rows), strict=True)
        read = [denoiser.read(list(history)) for denoiser, history in zip(self._denoisers, histories, strict=True)]
        actions = self.embed_actions(torch.cat([*(row[:, : self._lead] for row in rows), action], 1))
        shared = self.share(sum((summary for summary, _ in read), actions))
        return [each.condition(digest, shared) for each, (_, digest) in zip(self._denoisers, read, strict=True)]

    def step(
        self, state: Tensor, observation: Mapping[str, Tensor], action: Tensor, h: Tensor | None = None
    ) -> tuple[Tensor, Prediction]:
        rows, planes = state.split(self._row_size, 1), self.planes(observation)
        lasts, noises = self._as_planes(rows[-1][:, self._lead :]), self._as_planes(self.noise)
        expected, reconstructed = [], []
        for index, context in enumerate(self.contexts(rows, action)):
            expected.append(self._sample(index, lasts[index], noises[index], context, self.config.sigmas))
            reconstructed.append(self._sample(index, planes[index], noises[index], context, [self.config.post_sigma]))
        state = torch.cat([*rows[1:], self._row(planes, action)], 1)
        return state, Prediction(
            expected=self.planes.undo(expected),
            reconstructed=self.planes.undo(reconstructed),
            scores={"simplicity": simplicity(expected, reconstructed)},
        )

    def _sample(
        self, index: int, start: Tensor, noise: Tensor, context: list[Tensor], sigmas: Sequence[float]
    ) -> Tensor:
        """Adds noise to `start`, then removes it in Euler steps."""
        plane = start + sigmas[0] * noise
        for sigma, following in pairwise([*sigmas, 0]):
            clean = self._denoisers[index](plane, noise.new_full((1, 1, 1, 1), sigma), context)
            plane = clean + following / sigma * (plane - clean) if following else clean
        return plane

    def histories(self, planes: Sequence[Tensor], action: Tensor, first: Tensor) -> list[Tensor]:
        """The state's rows before each step. `first` is [batch, time], and the rest have those axes flattened."""
        rows, episodes = self._row(planes, action), first.flatten().cumsum(0)
        places = torch.arange(len(rows), device=rows.device)
        return [
            rows.roll(lag, 0) * ((episodes.roll(lag) == episodes) & (places >= lag))[:, None]
            for lag in range(self.config.frames, 0, -1)
        ]

    def fit_scales(self, observation: Mapping[str, Tensor]) -> None:
        self.planes.fit(observation)

    def loss(self, sequences: Sequences) -> tuple[Tensor, dict[str, Tensor]]:
        planes = self.planes({name: value.flatten(0, 1) for name, value in sequences.observation.items()})
        action = sequences.action.flatten(0, 1)
        contexts = self.contexts(self.histories(planes, action, sequences.first), action)
        draws = torch.randn(len(action), 1, 1, 1, device=action.device)
        sigma = (self.config.mean_log_sigma + _LOG_SIGMA_DEVIATION * draws).exp()
        errors = [
            (denoiser(plane + sigma * torch.randn_like(plane), sigma, context) - plane).square().flatten(1).sum(1)
            for denoiser, plane, context in zip(self._denoisers, planes, contexts, strict=True)
        ]
        error = torch.stack(errors).sum(0)
        # EDM's weights, which give every noise level the same loss at the start of training.
        weights = sigma.flatten() ** -2 + SIGMA_DATA**-2
        return 0.5 * (weights * error).mean(), {"reconstruction": 0.5 * error.mean()}


_PRESETS = {
    "diffusion": Preset(
        "diffusion",
        {"frames": 2, "images": "tile", "depth": 48, "units": 256}
        | {"sigmas": [5.0, 1.0], "post_sigma": 0.2, "mean_log_sigma": 0.5},
        batch=6,
        length=8,
        learning_rate=2e-3,
    ),
    # The sizes of DIAMOND (Alonso et al. 2024).
    "diffusion-paper": Preset(
        "diffusion",
        {"frames": 4, "images": "unet", "depth": 64, "units": 256}
        | {"sigmas": [5.0, 0.28, 0.002], "post_sigma": 0.2, "mean_log_sigma": -0.4},
        batch=4,
        length=12,
        learning_rate=1e-4,
        weight_decay=0.01,
    ),
}
FAMILY = Family(DiffusionConfig, _PRESETS, build=Diffusion, fit=gradient_descent)
