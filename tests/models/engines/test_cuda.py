"""The GPU path, where there is a GPU."""

import numpy as np
import pytest
import torch

from offmap_models.logs.formats import find_episodes
from offmap_models.monitoring.detector import Detector
from offmap_models.training.effort import Effort
from offmap_models.training.fitting import train
from offmap_models.training.spaces import infer_spaces
from tests.models.scores.test_scores import MIXED, random_model, random_steps
from tests.toy import TINY

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("batch", [1, 3, 70, 300])
def test_cuda_graphs_agree_with_the_cpu(tmp_path, batch):
    model, rng = random_model(tmp_path, MIXED), np.random.default_rng(0)
    cpu, gpu = Detector(model), Detector(model, device="cuda")
    assert gpu.scorer.engine.name == "cuda-graph"
    states = np.tile(cpu.initial_state(), (batch, 1))
    for row in range(3):
        steps, rows = random_steps(MIXED, batch, rng), np.full(batch, row)
        expected, found = cpu.step(states, steps, rows), gpu.step(states, steps, rows)
        assert np.isclose(found.scores, expected.scores, 1e-3, 1e-3).all(1).mean() > 0.98
        states = expected.states


def test_captured_training_learns(toy, tmp_path):
    episodes = find_episodes([toy.episodes])[:10]
    model = train(episodes, infer_spaces(episodes), TINY, Effort(updates=200), tmp_path, device="cuda")
    log = np.genfromtxt(model.folder / "training_log.csv", delimiter=",", names=True)
    assert log["reconstruction"][-1] < 0.7 * log["reconstruction"][0]
