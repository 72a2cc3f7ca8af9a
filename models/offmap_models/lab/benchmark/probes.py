"""Two scores that the benchmark adds to an RSSM's own, in the same pass."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from offmap_models.lab.benchmark.scores import OPEN_LOOP, ZEROS_BOUND
from offmap_models.networks.formulas import kl_bound
from offmap_models.networks.layers import mode
from offmap_models.worlds.interface import Prediction, WorldModel
from offmap_models.worlds.latent import LatentModel

_HORIZON = 8


class Probed(WorldModel):
    """`kl_bound_zeros` reads h_0 as a vector of zeros. `open_loop` is the error of a prediction from eight steps ago.

    The state is the model's, then the states imagined from 1, 2, ... steps ago.
    """

    def __init__(self, world: LatentModel) -> None:
        super().__init__(world.spaces)
        self.world = world

    def initial_state(self) -> Tensor:
        return self.world.initial_state().repeat(_HORIZON)

    def step(
        self, state: Tensor, observation: Mapping[str, Tensor], action: Tensor, h: Tensor | None = None
    ) -> tuple[Tensor, Prediction]:
        world, states = self.world, state.unflatten(1, (_HORIZON, -1))
        following, prediction = world.step(states[:, 0], observation, action)
        assert prediction.post is not None
        zeros = state.new_zeros(1, world.h_size)
        bound = kl_bound(prediction.post, world.prior(zeros), world.post(zeros, world.embed(observation)))
        deter = world.advance(states.flatten(0, 1), action.repeat_interleave(_HORIZON, 0))
        imagined = torch.cat([deter, mode(world.prior(deter))], -1).unflatten(0, (-1, _HORIZON))
        # In row 0 nothing can be imagined yet, so every prediction starts from what is seen.
        imagined = torch.where((state == 0).all(1)[:, None, None], following[:, None], imagined)
        error = world.coders.error(imagined[:, -1], world.coders.prepare(observation))
        scores = {ZEROS_BOUND: bound, OPEN_LOOP: error.clamp(min=0).sqrt()}
        return torch.cat([following, imagined[:, :-1].flatten(1)], 1), replace(prediction, scores=scores)
