"""A table of transition counts, for one Discrete observation and one Discrete action.

The latent is the state itself, so `kl` is the prediction error -log T(s'|s, a). That misses a change in how often
the usual outcomes occur: a frozen lake that stops being slippery surprises at no single step. The score `drift`
therefore compares the episode's recent outcomes with those expected. It pools them over states by action and by
move, s' - s, which on a grid is the direction. It is a G statistic on counts that decay each step.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from offmap.errors import InputError
from offmap.spaces import Key, Spaces
from offmap_models.networks.config import Stored
from offmap_models.worlds.family import Family, Fitted, Preset, Training
from offmap_models.worlds.interface import Prediction, WorldModel

_MOST_CELLS = 1 << 24
_CERTAIN_LOG = -80.0
# Added to each count of moves, so that a single rare move does not look like drift.
_TALLY_PRIOR = 0.5


class TabularConfig(Stored):
    """`prior` is a pseudo-count for each row, spread over all states. `moves` is how many are counted singly."""

    prior: PositiveFloat = 1.0
    moves: PositiveInt = 8
    decay: Annotated[float, Field(gt=0, lt=1)] = 0.98


class Tabular(WorldModel):
    """An agent's state is [s, the moves seen, the moves expected]. Moves are counted by action, and decay each step."""

    counts: Tensor
    starts: Tensor
    offsets: Tensor

    def __init__(self, spaces: Spaces, config: TabularConfig) -> None:
        super().__init__(spaces)
        self.config = config
        (self._key, key), *others = spaces.observations.items()
        if others or key.kind != "discrete":
            found = ", ".join(f'{each.kind} "{name}"' for name, each in spaces.observations.items())
            raise InputError(f"a tabular model takes one Discrete observation, not {found}")
        if spaces.actions.kind != "discrete" or len(spaces.actions.low) > 1:
            raise InputError(f"a tabular model takes one Discrete action, not {spaces.actions}")
        self._states, self._actions = key.width, spaces.actions.width
        if self._states**2 * self._actions > _MOST_CELLS:
            raise InputError(
                f"a table of {self._states} states and {self._actions} actions has more than {_MOST_CELLS:,} cells: "
                "use another --arch"
            )
        self.register_buffer("counts", torch.zeros(self._states, self._actions, self._states))
        self.register_buffer("starts", torch.zeros(self._states))
        self.register_buffer("offsets", torch.zeros(config.moves))

    def fill(self, counts: Tensor, starts: Tensor) -> None:
        """Sets the table from the counts of each [s, a, s'] and of each first state."""
        self.counts.copy_(counts)
        self.starts.copy_(starts)
        index = torch.arange(self._states)
        moves = (index - index[:, None]).flatten() + self._states
        totals = moves.bincount(self.counts.sum(1).flatten(), 2 * self._states + self.config.moves)
        self.offsets.copy_(totals.argsort(descending=True, stable=True)[: self.config.moves] - self._states)

    def initial_state(self) -> Tensor:
        return self.counts.new_zeros(1 + 2 * self._actions * (self.config.moves + 1))

    def step(
        self, state: Tensor, observation: Mapping[str, Tensor], action: Tensor, h: Tensor | None = None
    ) -> tuple[Tensor, Prediction]:
        arrived = observation[self._key]
        source = state[:, 0].clamp(0, self._states - 1).long()
        acted = action.sum(1, keepdim=True)
        row = self.counts.flatten(0, 1).index_select(0, source * self._actions + action.argmax(1)) * acted
        smoothed = row + (1 - acted) * self.starts + self.config.prior / self._states
        expected = smoothed / smoothed.sum(1, keepdim=True)
        # A state and action that were never seen have no expectation, so they add to neither count.
        visits = row.sum(1, keepdim=True)
        shares = [arrived * (visits > 0), row / visits.clamp(min=1e-6)]
        added = [(action[:, :, None] * self._by_move(source, share)[:, None]).flatten(1) for share in shares]
        tallies = self.config.decay * state[:, 1:] + torch.cat(added, 1)
        seen, due = (tallies + _TALLY_PRIOR).chunk(2, 1)
        return torch.cat([arrived.argmax(1, keepdim=True).float(), tallies], 1), Prediction(
            post=(_CERTAIN_LOG * (1 - arrived))[:, None],
            prior=expected.log()[:, None],
            expected={self._key: expected},
            scores={"drift": (seen * (seen / due).log()).sum(1)},
        )

    def _by_move(self, source: Tensor, shares: Tensor) -> Tensor:
        """Converts probabilities of next states to probabilities of the commonest moves, and of all others together."""
        targets = source[:, None] + self.offsets.long()
        inside = (targets >= 0) & (targets < self._states)
        common = shares.gather(1, targets.clamp(0, self._states - 1)) * inside
        return torch.cat([common, (shares.sum(1, keepdim=True) - common.sum(1, keepdim=True)).clamp(min=0)], 1)


def count_transitions(training: Training) -> Fitted:
    world = Tabular(_with_discrete_states(training), TabularConfig.model_validate(training.preset.config))
    counts, starts = np.zeros(world.counts.shape), np.zeros(world.starts.shape)
    [name] = world.spaces.observations
    for steps in training.episodes(world.spaces):
        states = steps["observation"][name].astype(int)
        actions = (steps["action"][:, 0] - world.spaces.actions.low[0]).astype(int)
        starts[states[0]] += 1
        np.add.at(counts, (states[:-1], actions[1:], states[1:]), 1)
    world.fill(torch.from_numpy(counts), torch.from_numpy(starts))
    return Fitted(world, int(counts.sum()), world.config.model_dump())


def _with_discrete_states(training: Training) -> Spaces:
    """A log that declares no spaces holds its states as plain numbers. The largest one then sets the table's size."""
    (name, key), *others = training.spaces.observations.items()
    if others or key.shape != (1,):
        return training.spaces
    values = np.concatenate([steps["observation"][name] for steps in training.episodes()])
    if values.min() < 0 or (values != np.rint(values)).any():
        return training.spaces
    return replace(training.spaces, observations={name: Key("discrete", (), classes=int(values.max()) + 1)})


FAMILY = Family(TabularConfig, {"tabular": Preset("tabular", {})}, build=Tabular, fit=count_transitions)
