"""The compiled step of a dynamics model, against the PyTorch module that it stands for."""

import numpy as np
import pytest
import torch

from offmap.spaces import Actions, Key, Spaces
from offmap_models.engines.dynamics import DynamicsEngine
from offmap_models.engines.eager import EagerEngine
from offmap_models.scores.graph import ScoringGraph
from offmap_models.worlds.dynamics.config import DynamicsConfig
from offmap_models.worlds.dynamics.model import Dynamics

KEYS = {
    "mode": Key("discrete", (), classes=3),
    "angles": Key("vector", (3,), periods=(0.0, 2.0, 0.0)),
    "load": Key("vector", (1,)),
}


def built(actions, config):
    torch.manual_seed(0)
    world = Dynamics(Spaces(KEYS, actions), config)
    with torch.no_grad():
        for tensor in world.parameters():
            tensor.normal_(0, 0.3)
        for tensor in (world.centre, world.deviation, world.usual_change):
            tensor.uniform_(0.5, 2)
        world.measured[1] = 0
    return world, {name: tensor.numpy() for name, tensor in world.state_dict().items()}


@pytest.mark.parametrize(
    ("actions", "config"),
    [
        (Actions("continuous", (0.0, -1.0), (4.0, 3.0)), DynamicsConfig(units=14, layers=3, regimes=2)),
        (Actions("continuous", (-1.0,), (3.0,)), DynamicsConfig(units=8, layers=1)),
        (Actions("discrete", (0,), (2,)), DynamicsConfig(units=3, layers=2)),
    ],
)
def test_every_output_is_that_of_pytorch(actions, config):
    world, weights = built(actions, config)
    compiled = DynamicsEngine(world.spaces, config, weights)
    eager = EagerEngine(ScoringGraph(world, 0), torch.device("cpu"))
    assert compiled.layout == eager.layout
    rng, names = np.random.default_rng(0), compiled.layout.outputs
    state = rng.normal(size=(5, compiled.layout.state_size)).astype(np.float32)
    for row in range(9):
        given = {"action": rng.integers(0, 3, (5, len(actions.low))), "observation_0": rng.integers(0, 3, 5)}
        given |= {"observation_1": rng.normal(0, 2, (5, 3)), "observation_2": rng.normal(0, 30, (5, 1))}
        inputs = {name: values.astype(np.float32) for name, values in given.items()}
        inputs |= {"state": state, "first": (np.arange(5) == row) | (row == 0)}
        expected = eager.run(names, inputs)
        for name, found, wanted in zip(names, compiled.run(names, inputs), expected, strict=True):
            np.testing.assert_allclose(found, wanted, 2e-3, 2e-3 * np.abs(wanted).max(initial=0), err_msg=name)
        state = expected[0]


def test_weights_of_other_sizes_never_reach_the_compiled_code():
    config = DynamicsConfig(units=8, layers=2)
    world, weights = built(Actions("continuous", (-1.0,), (1.0,)), config)
    for name, values in weights.items():
        with pytest.raises(ValueError, match="does not fit"):
            DynamicsEngine(world.spaces, config, weights | {name: np.concatenate([values, values])})
