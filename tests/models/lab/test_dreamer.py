"""The Dreamer agent."""

import numpy as np
import pytest
import torch

from offmap_models.drills.playing import play
from offmap_models.lab import doorkey
from offmap_models.lab.catalog import make_policy
from offmap_models.lab.dreamer import agent as dreamer
from offmap_models.loading.open_model import open_model


def test_lambda_returns_blend_rewards_and_values():
    reward, discount, value = torch.tensor([[1.0, 2.0], [0.9, 0.5], [10.0, 20.0]])
    last = 2 + 0.5 * 20
    expected = [1 + 0.9 * (0.05 * 10 + 0.95 * last), last]
    assert dreamer.lambda_returns(reward, discount, value).tolist() == pytest.approx(expected)


def test_an_actor_learns_what_its_world_model_rewards(toy, monkeypatch):
    world = open_model(toy.model).load().requires_grad_(False)
    monkeypatch.setattr(dreamer, "_UNITS", 16)
    monkeypatch.setattr(dreamer, "_LEARNING_RATE", 2e-2)
    monkeypatch.setattr(world, "advance", lambda state, action: torch.nn.functional.pad(action, (0, 13)))
    monkeypatch.setattr(world.reward_head, "forward", lambda state: state[..., 2:3])
    torch.manual_seed(0)
    starts = torch.randn(16, len(world.initial_state()))
    behaviour = dreamer.ActorCritic(world)
    behaviour.train(starts, 40, 16)
    assert behaviour.actor(starts).softmax(-1)[:, 2].mean() > 0.8


def test_a_dreamers_h_follows_its_episode_and_starts_afresh():
    world, env = open_model("doorkey").load(), doorkey.make()
    agent, policy = dreamer.Dreamer(world, dreamer.new_actor(world)), make_policy("shortest-path", env, 0)
    for seed in range(2):
        first, second, *_ = (agent.observe(observation, action) for action, observation, _ in play(env, policy, seed))
        assert first == pytest.approx(world.empty_history()[0].detach().numpy())
        assert not np.allclose(first, second)
        assert agent(None) in env.action_space
