"""Dreamer's actor and critic (Hafner et al. 2021), trained in a world model's imagination, and the agent they make."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offmap.spaces import Array, Steps
from offmap_models.common.progress import tracked
from offmap_models.networks.layers import sample
from offmap_models.worlds.encoding import InputEncoder
from offmap_models.worlds.latent import LatentModel

_HORIZON = 15
_DISCOUNT = 0.95
_LAMBDA = 0.95
_ENTROPY_SCALE = 6e-3
_LEARNING_RATE = 1e-3
_SLOW_CRITIC_RATE = 0.05
_UNITS = 256


def _network(inputs: int, outputs: int) -> nn.Sequential:
    """It starts at zero: a uniform policy, or no value."""
    last = nn.Linear(_UNITS, outputs)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    hidden = [(nn.Linear(size, _UNITS), nn.LayerNorm(_UNITS), nn.SiLU()) for size in (inputs, _UNITS)]
    return nn.Sequential(*hidden[0], *hidden[1], last)


def new_actor(world: LatentModel) -> nn.Sequential:
    """From the model's state to the logits of one discrete action."""
    return _network(len(world.initial_state()), world.spaces.actions.width)


def lambda_returns(reward: Tensor, discount: Tensor, value: Tensor) -> Tensor:
    """The targets of states 0..H-1 (Eq. 4), from what is predicted of states 1..H. Time comes first."""
    returns = [value[-1]]
    for t in reversed(range(len(value))):
        returns.append(reward[t] + discount[t] * ((1 - _LAMBDA) * value[t] + _LAMBDA * returns[-1]))
    return torch.stack(returns[:0:-1])


@torch.no_grad()
def _imagine(world: LatentModel, actor: nn.Module, start: Tensor) -> tuple[Tensor, Tensor]:
    states, actions = [start], []
    for _ in range(_HORIZON):
        actions.append(sample(actor(states[-1])[:, None]))
        deter = world.advance(states[-1], actions[-1])
        states.append(torch.cat([deter, sample(world.prior(deter))], -1))
    return torch.stack(states), torch.stack(actions)


def _embedded(world: LatentModel, encoder: InputEncoder, steps: Steps, first: Tensor) -> tuple[Tensor, Tensor]:
    def tensor(array: Array) -> Tensor:
        return torch.from_numpy(array.copy()).to(first.device)

    observation = encoder.observation({name: tensor(steps["observation"][name]) for name in world.spaces.observations})
    return world.embed(observation), encoder.action(tensor(steps["action"]), first)


@torch.no_grad()
def posterior_states(world: LatentModel, episodes: Sequence[Steps], sequences: int = 32) -> Tensor:
    """The state in every row but an episode's last, after which nothing is left to imagine."""
    device = world.initial_state().device
    encoder, parts = InputEncoder(world.spaces).to(device), []
    for steps in episodes:
        first = torch.arange(len(steps) - 1, device=device) == 0
        parts.append((*_embedded(world, encoder, steps[:-1], first), first))
    # The episodes are joined and cut into equal sequences. Only the few that span a cut lose their history.
    columns = [torch.cat(column) for column in zip(*parts, strict=True)]
    length = max(1, len(columns[0]) // sequences)
    batched = (column[: len(column) // length * length].unflatten(0, (-1, length)) for column in columns)
    return world.observe(*batched)[0].flatten(0, 1)


class ActorCritic:
    """REINFORCE against a learned value, as DreamerV2 does for discrete actions."""

    def __init__(self, world: LatentModel) -> None:
        state = world.initial_state()
        self.actor, self._critic = new_actor(world).to(state.device), _network(len(state), 1).to(state.device)
        self._world, self._slow_critic = world, deepcopy(self._critic)
        self._optimizer = torch.optim.Adam([*self.actor.parameters(), *self._critic.parameters()], eps=1e-7, fused=True)

    def train(self, starts: Tensor, updates: int, batch: int) -> None:
        for update in tracked(range(updates), "imagining"):
            self._optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(1, 2 * (1 - update / updates))
            self._optimizer.zero_grad()
            self._loss(starts[torch.randint(len(starts), (batch,), device=starts.device)]).backward()
            self._optimizer.step()
            for slow, fast in zip(self._slow_critic.parameters(), self._critic.parameters(), strict=True):
                slow.data.lerp_(fast.data, _SLOW_CRITIC_RATE)

    def _loss(self, start: Tensor) -> Tensor:
        states, actions = _imagine(self._world, self.actor, start)
        with torch.no_grad():
            going_on = self._world.discount_head(states[1:])[..., 0].sigmoid()
            reward, value = self._world.reward_head(states[1:])[..., 0], self._slow_critic(states[1:])[..., 0]
            returns = lambda_returns(reward, _DISCOUNT * going_on, value)
            weights = torch.cat([torch.ones_like(going_on[:1]), going_on[:-1]]).cumprod(0)
        policy, advantage = self.actor(states[:-1]).log_softmax(-1), returns - self._critic(states[:-1])[..., 0]
        gain = (policy * actions).sum(-1) * advantage.detach() - _ENTROPY_SCALE * (policy.exp() * policy).sum(-1)
        loss: Tensor = (weights * (0.5 * advantage.square() - gain)).mean()
        return loss


class Dreamer:
    """A complete agent. Give `observe` to a wrapper as its `h`, so that it sees every row, and call it to act."""

    def __init__(self, world: LatentModel, actor: nn.Module) -> None:
        self._world, self._actor, self._encoder = world, actor, InputEncoder(world.spaces)
        self._state = world.initial_state()[None]

    @torch.no_grad()
    def observe(self, observation: Any, action: Any) -> Array:
        """Takes in a row, whose action is None after a reset, and returns h_t."""
        world, first = self._world, torch.tensor([action is None])
        embedding, code = _embedded(world, self._encoder, world.spaces.pack(observation, action), first)
        deter = world.advance(world.initial_state()[None] if action is None else self._state, code)
        self._state = torch.cat([deter, sample(world.post(deter, embedding))], -1)
        return np.asarray(deter[0])

    @torch.no_grad()
    def __call__(self, observation: Any) -> int:
        return int(self._world.spaces.actions.low[0] + sample(self._actor(self._state)[:, None]).argmax())
