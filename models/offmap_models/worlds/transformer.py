"""A world model in the manner of IRIS (Micheli et al. 2023): a tokenizer, and a transformer that predicts its tokens.

A frame is its action's token, then the observation's. The state is [which cached frames are filled, the cache].
Unlike IRIS, codes are short unit vectors, and there is no perceptual loss, tokenizer attention, dropout or reward head.
A frame's earlier tokens are the seen ones, so it is scored in one pass, and `expected` shows each tile as predicted
once the tiles before it were seen. `prior_0` is the prediction with no earlier frames and no action, and `post_0` the
tokenizer's softmax over its codes.
"""

import math
from collections.abc import Mapping
from typing import Self

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor, nn

from offmap.spaces import Spaces
from offmap_models.networks.attention import WindowedTransformer
from offmap_models.networks.config import Layers, Stored
from offmap_models.networks.observation_grids import Planes, TileLinear
from offmap_models.networks.tokenizer import Tokenizer, TokenizerConfig
from offmap_models.worlds.families import gradient_descent
from offmap_models.worlds.family import Family, Preset
from offmap_models.worlds.interface import Prediction, Sequences, TrainableWorldModel


class TransformerConfig(Stored):
    """Stored in `model.json`. `window` is the number of earlier frames in the cache."""

    tokenizer: TokenizerConfig
    width: PositiveInt
    heads: Layers
    layers: Layers
    window: PositiveInt

    @model_validator(mode="after")
    def _heads_share_the_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError("width must be a multiple of heads")
        return self


def posterior(post_0: Tensor, prior: Tensor, prior_0: Tensor) -> Tensor:
    """p(z|h,x) by Bayes' rule, for a frame that depends on the history only through z: p(x|z) ∝ p(z|x) / p(z)."""
    return (post_0 + prior - prior_0).log_softmax(-1)


class Transformer(TrainableWorldModel):
    def __init__(self, spaces: Spaces, config: TransformerConfig) -> None:
        super().__init__(spaces)
        self.config = config
        self.planes = Planes(spaces)
        self.tokenizer = Tokenizer(self.planes, config.tokenizer)
        self._tokens, self._slots = self.tokenizer.tokens, self.tokenizer.tokens + 1
        self.embed_action = nn.Linear(spaces.actions.width, config.width)
        self.embed_tokens = TileLinear(self._tokens, config.tokenizer.token_size, config.width)
        self.slot_embedding = nn.Parameter(0.2 * torch.randn(self._slots, config.width))
        self.core = WindowedTransformer(config.width, config.heads, config.layers, self._slots, config.window)
        self.head = TileLinear(self._tokens, config.width, config.tokenizer.codes * config.tokenizer.classes)

    def initial_state(self) -> Tensor:
        return self.slot_embedding.new_zeros(self.config.window + math.prod(self.core.cache_shape))

    def embed(self, vectors: Tensor, action: Tensor) -> Tensor:
        """One frame's inputs, [batch, slots, width], from its code vectors."""
        tokens = self.embed_tokens(vectors.reshape(-1, self._tokens, self.config.tokenizer.token_size))
        return torch.cat([self.embed_action(action)[:, None], tokens], 1) + self.slot_embedding

    def _log_probabilities(self, outputs: Tensor) -> Tensor:
        """[frames, tokens x codes, classes]. A frame's last output predicts the next action, and is not used."""
        logits: Tensor = self.head(outputs.reshape(-1, self._slots, self.config.width)[:, :-1])
        tokenizer = self.config.tokenizer
        return logits.reshape(-1, self._tokens * tokenizer.codes, tokenizer.classes).log_softmax(-1)

    def step(
        self, state: Tensor, observation: Mapping[str, Tensor], action: Tensor, h: Tensor | None = None
    ) -> tuple[Tensor, Prediction]:
        post_0 = self.tokenizer.logits(self.tokenizer.encode(self.planes(observation))).log_softmax(-1)
        vectors = self.tokenizer.nearest(post_0)
        state, prior, prior_0 = self._advance(state, vectors, action)
        decoded = self.planes.undo(self.tokenizer.decode(torch.cat([self.tokenizer.nearest(prior), vectors])))
        halves = {name: both.chunk(2) for name, both in decoded.items()}
        return state, Prediction(
            post=posterior(post_0, prior, prior_0),
            prior=prior,
            post_0=post_0,
            prior_0=prior_0,
            expected={name: half[0] for name, half in halves.items()},
            reconstructed={name: half[1] for name, half in halves.items()},
        )

    def _advance(self, state: Tensor, vectors: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Predicts the frame twice in one pass: with this episode's history, and with none."""
        filled, cache = state[:, : self.config.window], state[:, self.config.window :]
        present = torch.ones_like(filled[:, :1])
        tokens = torch.cat([self.embed(vectors, action), self.embed(vectors, torch.zeros_like(action))], 1)
        episodes = torch.cat([filled, present, 2 * present], 1)
        outputs, memories = self.core(tokens, episodes, cache.reshape(-1, *self.core.cache_shape))
        kept = [memory[:, self._slots : -self._slots].flatten(1) for memory in memories]
        prior, prior_0 = (self._log_probabilities(half) for half in outputs.split(self._slots, 1))
        return torch.cat([filled[:, 1:], present, *kept], 1), prior, prior_0

    def priors(self, vectors: Tensor, action: Tensor, first: Tensor) -> Tensor:
        """Whole sequences' priors, with no cache. `first` is [batch, time]; the rest have those axes flattened."""
        tokens = self.embed(vectors, action).reshape(len(first), -1, self.config.width)
        return self._log_probabilities(self.core(tokens, first.cumsum(1))[0])

    def fit_scales(self, observation: Mapping[str, Tensor]) -> None:
        self.planes.fit(observation)

    def loss(self, sequences: Sequences) -> tuple[Tensor, dict[str, Tensor]]:
        planes = self.planes({name: value.flatten(0, 1) for name, value in sequences.observation.items()})
        reconstruction, quantisation, logits = self.tokenizer.loss(planes)
        prior = self.priors(self.tokenizer.nearest(logits).detach(), sequences.action.flatten(0, 1), sequences.first)
        prediction = -(logits.softmax(-1) * prior).sum() / len(prior)
        figures = {"reconstruction": reconstruction, "quantisation": quantisation, "prediction": prediction}
        return reconstruction + quantisation + prediction, figures


_PRESETS = {
    "transformer": Preset(
        "transformer",
        {"tokenizer": {"images": "tile", "units": 64, "codes": 4, "classes": 32, "code_size": 4}}
        | {"width": 64, "heads": 4, "layers": 2, "window": 2},
        batch=12,
        length=6,
        learning_rate=3e-3,
    ),
    # The sizes of IRIS (Micheli et al. 2023). Sequences outlast the window, so that it also slides in training.
    "transformer-paper": Preset(
        "transformer",
        {"tokenizer": {"images": "conv", "units": 64, "codes": 1, "classes": 512, "code_size": 8}}
        | {"width": 256, "heads": 4, "layers": 10, "window": 19},
        batch=8,
        length=24,
        learning_rate=1e-4,
        weight_decay=0.01,
    ),
}
FAMILY = Family(TransformerConfig, _PRESETS, build=Transformer, fit=gradient_descent)
