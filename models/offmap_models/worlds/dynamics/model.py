"""A small probabilistic model of how vector observations change in one step.

The change has a Student's t distribution in each feature, with mean f(x) + G(x) a + P a', where a' is the command
before a. A mean that is affine in the commands keeps their effect apart from the state's, even under a deterministic
policy, and it says exactly what a weak motor or a late command would do. The network sees no earlier observation,
because it would learn to expect more of whatever it had just seen, a fault included.

An adapted model has one network for each regime.
"""

from collections.abc import Mapping
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from offmap.errors import InputError
from offmap.spaces import Spaces, Steps
from offmap_models.worlds.dynamics.config import (
    DEGREES_OF_FREEDOM,
    LARGEST_ERROR,
    LARGEST_INPUT,
    LEAST_LOG_SCALE,
    LONGEST_DELAY,
    REGIME_KEEP,
    TRIAL_BIAS,
    DynamicsConfig,
)
from offmap_models.worlds.family import Family, Fitted, Preset, Training
from offmap_models.worlds.interface import Prediction, Sequences, TrainableWorldModel

_MEASURED_EPISODES = 500


class _Network(nn.Module):
    """Takes standardised inputs, and gives changes in units of each feature's usual change."""

    def __init__(self, inputs: int, features: int, actions: int, config: DynamicsConfig) -> None:
        super().__init__()
        units = config.units
        self.first = nn.Linear(inputs, units)
        self.hidden = nn.ModuleList(nn.Linear(units, units) for _ in range(config.layers - 1))
        self.drift, self.gains = nn.Linear(units, features), nn.Linear(units, features * actions)
        self.direct, self.lagged = nn.Linear(inputs, features), nn.Linear(actions, features, bias=False)
        self.spread = nn.Linear(units + actions, features)
        with torch.no_grad():
            for head in (self.drift, self.gains, self.direct, self.lagged, self.spread):
                for parameter in head.parameters():
                    parameter.mul_(0.05)

    def trunk(self, inputs: Tensor) -> Tensor:
        hidden = silu(self.first(inputs))
        for layer in self.hidden:
            hidden = hidden + silu(layer(hidden))
        return hidden

    def forward(self, inputs: Tensor, action: Tensor, earlier: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, its logarithmic scale, and G as [batch, features, actions]."""
        hidden = self.trunk(inputs)
        gains = self.gains(hidden).unflatten(1, (-1, action.shape[1]))
        mean = self.drift(hidden) + self.direct(inputs) + (gains * action[:, None]).sum(2) + self.lagged(earlier)
        spread = self.spread(torch.cat([hidden, action], 1))
        return mean, LEAST_LOG_SCALE + softplus(spread - LEAST_LOG_SCALE - 1), gains

    def shifts(self, inputs: Tensor, offsets: Tensor, action: Tensor) -> Tensor:
        """How the mean moves if each of the `offsets` is added to the inputs: [batch, offsets, features]."""
        moved = self.trunk(inputs[:, None] + offsets) - self.trunk(inputs)[:, None]
        by_action = self.gains.weight.unflatten(0, (-1, action.shape[1])).permute(1, 2, 0)
        weights: Tensor = (action @ by_action.flatten(1)).unflatten(1, by_action.shape[1:]) + self.drift.weight.T
        return moved @ weights + offsets @ self.direct.weight.T


class Dynamics(TrainableWorldModel):
    """An agent's state is [whether it has begun, its last observation, its last commands, each regime's misfit].

    A fault of size 1 would move a step's standardised errors by some vector. Its length is the fault's *signal*, and
    the errors' part along it is the fault's *match*. The extras `fault_signals` and `fault_matches` are [batch,
    regimes, faults]. The faults are a dead motor (each alone, then all together if there are several), a delay of 1 to
    4 steps, a bias of one unit in each feature, and a push of one unit in each feature's change, whose matches are the
    errors themselves. `activity`, [batch, 1], is the largest change in a feature or a command, in usual changes.

    On a CPU, `engines.dynamics` takes the place of `step`, and a test holds the two equal.
    """

    def __init__(self, spaces: Spaces, config: DynamicsConfig) -> None:
        super().__init__(spaces)
        self.config, keys = config, spaces.observations
        self._vectors = {name: key.width for name, key in keys.items() if key.kind == "vector"}
        self._keys = [*self._vectors, *(name for name, key in keys.items() if key.kind == "discrete")]
        if not self._vectors or len(self._keys) < len(keys):
            found = ", ".join(f'{key.kind} "{name}"' for name, key in keys.items())
            raise InputError(f"a dynamics model takes vectors and no images, not {found}: use another --arch")
        self._features, self._inputs = sum(self._vectors.values()), sum(key.width for key in keys.values())
        actions = spaces.actions
        self.networks = nn.ModuleList(
            _Network(self._inputs, self._features, actions.width, config) for _ in range(config.regimes)
        )
        self.centre, self.deviation = nn.Buffer(torch.zeros(self._inputs)), nn.Buffer(torch.ones(self._inputs))
        self.usual_change, self.measured = nn.Buffer(torch.ones(self._features)), nn.Buffer(torch.ones(self._features))
        periods = [period for name in self._vectors for period in keys[name].periods or [0.0] * keys[name].width]
        self.periods = nn.Buffer(torch.tensor(periods, dtype=torch.float32))
        limits = zip(actions.low, actions.high, strict=True)
        no_command = [-(high + low) / ((high - low) or 2) for low, high in limits]
        self.no_command = nn.Buffer(torch.tensor(no_command, dtype=torch.float32))

    def _joined(self, observation: Mapping[str, Tensor]) -> Tensor:
        return torch.cat([observation[name] for name in self._keys], -1)

    def _standard(self, observed: Tensor) -> Tensor:
        return ((observed - self.centre) / self.deviation).clamp(-LARGEST_INPUT, LARGEST_INPUT)

    def _change(self, before: Tensor, after: Tensor) -> Tensor:
        change = (after - before)[:, : self._features]
        return change - self.periods * (change / torch.where(self.periods > 0, self.periods, 1.0)).round()

    def fit_scales(self, observation: Mapping[str, Tensor]) -> None:
        """Single rows show no changes, so `measure` has done this."""

    def measure(self, episodes: list[Steps]) -> None:
        """Sets the units of the inputs and the changes, and finds the features that only repeat a command."""
        runs = [np.concatenate([steps["observation"][name] for name in self._vectors], 1) for steps in episodes]
        before, after = (torch.from_numpy(np.concatenate([run[part] for run in runs])) for part in np.s_[:-1, 1:])
        if len(after) < 2:
            raise InputError("a dynamics model needs episodes with more than one row")
        # float32 cannot resolve less than this.
        least = 1e-3 * after.abs().amax(0) + 1e-6
        self.centre[: self._features] = after.mean(0)
        self.deviation[: self._features] = torch.where(after.std(0) > least, after.std(0), 1e3 * least)
        self.usual_change.copy_(self._change(before, after).std(0).maximum(least))
        commands = np.concatenate([np.c_[steps["action"][1:], steps["action"][:-1]] for steps in episodes])
        known, readings = np.c_[commands, np.ones(len(commands))], after.double().numpy()
        rest = readings - known @ np.linalg.lstsq(known, readings)[0]
        self.measured.copy_(torch.from_numpy(rest.std(0) > 1e-4 * readings.std(0)))

    def loss(self, sequences: Sequences) -> tuple[Tensor, dict[str, Tensor]]:
        """Of each sequence's last row, under the newest regime's network."""
        before, after = self._joined(sequences.observation)[:, -2:].unbind(1)
        mean, log_scale, _ = self.networks[-1](self._standard(before), sequences.action[:, -1], sequences.action[:, -2])
        errors = (self._change(before, after) / self.usual_change - mean) / log_scale.exp()
        return torch.where(sequences.first[:, -1], 0, _misfit(errors, log_scale)).mean(), {}

    def initial_state(self) -> Tensor:
        commands = (LONGEST_DELAY + 1) * self.spaces.actions.width
        return self.centre.new_zeros(1 + self._inputs + commands + self.config.regimes)

    def step(
        self, state: Tensor, observation: Mapping[str, Tensor], action: Tensor, h: Tensor | None = None
    ) -> tuple[Tensor, Prediction]:
        width, regimes, observed = self.spaces.actions.width, self.config.regimes, self._joined(observation)
        begun, before, earlier, misfits = state.split([1, self._inputs, (LONGEST_DELAY + 1) * width, regimes], 1)
        before = torch.where(begun > 0, before, observed)
        commands = torch.cat([action, earlier], 1).unflatten(1, (-1, width))
        inputs, change = self._standard(before), self._change(before, observed)
        each = [self._test(network, inputs, change, commands, begun) for network in self.networks]
        signals, matches = (torch.stack(part, 1) for part in zip(*each, strict=True))
        moves = torch.cat([change / self.usual_change, action - commands[:, 1]], 1)
        extras = {"fault_signals": signals, "fault_matches": matches, "activity": moves.abs().amax(1, keepdim=True)}
        errors, scales = matches[..., -self._features :], 1 / signals[..., -self._features :]
        likeliest = (misfits.argmin(1, keepdim=True) == torch.arange(regimes, device=state.device)).float()
        expected = observed[:, : self._features] - (likeliest[:, :, None] * errors * scales).sum(1)
        misfits = REGIME_KEEP * misfits + _misfit(errors, (scales / self.usual_change).log())
        state = torch.cat([torch.ones_like(begun), observed, commands[:, :-1].flatten(1), misfits], 1)
        parts = expected.split(list(self._vectors.values()), 1)
        return state, Prediction(expected=dict(zip(self._vectors, parts, strict=True)), extras=extras)

    def _test(
        self, network: nn.Module, inputs: Tensor, change: Tensor, commands: Tensor, begun: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The faults' signals and matches. `commands` are [batch, steps back, actions]."""
        assert isinstance(network, _Network)
        mean, log_scale, gains = network(inputs, commands[:, 0], commands[:, 1])
        scales, lagged = log_scale.exp(), network.lagged.weight
        errors = (begun * (change / self.usual_change - mean) / scales).clamp(-LARGEST_ERROR, LARGEST_ERROR)
        late = (commands[:, 1:-1] - commands[:, :1]) @ gains.transpose(1, 2) + (
            commands[:, 2:] - commands[:, 1:2]
        ) @ lagged.T
        offsets = -TRIAL_BIAS * torch.eye(self._features, self._inputs, device=inputs.device)
        trial_biases = TRIAL_BIAS * self.deviation[: self._features, None]
        shifts = [late * self.measured, network.shifts(inputs, offsets, commands[:, 0]) / trial_biases]
        if self.spaces.actions.kind == "continuous":
            lost = self.no_command - commands[:, :2]
            motors = (gains * lost[:, :1] + lagged * lost[:, 1:]).transpose(1, 2) * self.measured
            together = [motors.sum(1, keepdim=True)] if self.spaces.actions.width > 1 else []
            shifts = [motors, *together, *shifts]
        standard = torch.cat(shifts, 1) / scales[:, None]
        signals = standard.square().sum(2).sqrt()
        matches = (standard * errors[:, None]).sum(2) / signals.clamp(min=1e-12)
        return torch.cat([signals * begun, 1 / (scales * self.usual_change)], 1), torch.cat([matches, errors], 1)

    def with_new_regime(self) -> "Dynamics":
        """A copy with one more network, which starts as the newest one and is the only one that `loss` trains."""
        networks = [*self.networks, self.networks[-1]]
        grown = Dynamics(self.spaces, self.config.model_copy(update={"regimes": len(networks)}))
        grown.load_state_dict(dict(self.named_buffers()), strict=False)
        for copy, network in zip(grown.networks, networks, strict=True):
            copy.load_state_dict(network.state_dict())
        return grown


def _misfit(errors: Tensor, log_scale: Tensor) -> Tensor:
    """The negative log-likelihood, less a constant."""
    return ((DEGREES_OF_FREEDOM + 1) / 2 * (1 + errors.square() / DEGREES_OF_FREEDOM).log() + log_scale).sum(-1)


def fit(training: Training) -> Fitted:
    world = Dynamics(training.spaces, DynamicsConfig(**training.preset.config))
    world.measure(list(islice(training.episodes(), _MEASURED_EPISODES)))
    return Fitted(world, training.descend(world))


_PRESET = Preset("dynamics", {"units": 128, "layers": 3}, batch=256, length=3, learning_rate=0.01, soap=True)
FAMILY = Family(DynamicsConfig, {"dynamics": _PRESET}, build=Dynamics, fit=fit)
