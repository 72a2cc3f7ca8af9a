"""The scores, against values worked out independently."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from offmap.spaces import Actions, Key, Spaces
from offmap_models import Prediction, WorldModel
from offmap_models.engines.eager import EagerEngine
from offmap_models.engines.export import export
from offmap_models.engines.onnx import OnnxEngine
from offmap_models.engines.selection import open_engine
from offmap_models.engines.tiles import takes_tiles
from offmap_models.monitoring.detector import Detector
from offmap_models.networks import formulas
from offmap_models.scores.graph import ScoringGraph
from offmap_models.scores.patch_means import PatchMeans
from offmap_models.scores.scorer import Scorer
from offmap_models.storage.model_folder import create_model
from offmap_models.worlds import families
from offmap_models.worlds.encoding import InputEncoder
from tests.toy import TINY

MIXED = Spaces(
    {"camera": Key("image", (12, 20, 3)), "arm.joints": Key("vector", (3,)), "mode": Key("discrete", (), classes=4)},
    Actions("discrete", (0, -1), (2, 1)),
)
VECTOR = Spaces({"state": Key("vector", (3,))}, Actions("continuous", (-2,), (2,)))


def random_steps(spaces, count, rng, h_size=0):
    steps = np.zeros(count, spaces.dtype(h_size))
    for name, key in spaces.observations.items():
        shape = (count, *key.shape)
        draw = rng.normal(size=shape) if key.kind == "vector" else rng.integers(key.classes or 256, size=shape)
        steps["observation"][name] = draw
    steps["action"] = rng.integers(spaces.actions.low, np.add(spaces.actions.high, 1), steps["action"].shape)
    if h_size:
        steps["h"] = rng.uniform(-1, 1, (count, h_size))
    return steps


def random_model(folder, spaces, **changes):
    torch.manual_seed(0)
    config = TINY.config | changes
    world = families.build("rssm", spaces, config)
    for parameter in world.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return create_model(folder / "random", world, "rssm", config, origin={})


def run(detector, steps):
    state, rows = detector.initial_state()[None], []
    for row in range(len(steps)):
        judged = detector.step(state, steps[row : row + 1], np.array([row]))
        state = judged.states
        rows.append(judged.scores[0])
    return dict(zip(detector.names, np.array(rows).T, strict=True))


def test_literal_values():
    post, prior, post_0, prior_0 = torch.tensor([[0.9, 0.1], [0.5, 0.5], [0.6, 0.4], [0.2, 0.8]]).log()[:, None, None]
    assert formulas.kl(post, prior).item() == pytest.approx(0.9 * math.log(1.8) + 0.1 * math.log(0.2))
    to_prior_0, to_post_0 = 0.9 * math.log(4.5) + 0.1 * math.log(0.125), 0.9 * math.log(1.5) + 0.1 * math.log(0.25)
    assert formulas.kl_bound(post, prior_0, post_0).item() == pytest.approx(to_prior_0 - to_post_0)
    assert formulas.kl(post.repeat(1, 3, 1), prior.repeat(1, 3, 1)).item() == pytest.approx(3 * 0.368064)
    expected = [torch.tensor([[300.0, 0.0]]), torch.tensor([[-5.0]])]
    assert formulas.pp_mare(expected, [torch.tensor([[0.0, 30.0]]), torch.tensor([[1.0]])]).item() == 112


def test_the_loss_is_the_squared_error_of_the_drawn_images(tmp_path):
    spaces = Spaces({"camera": Key("image", (8, 16, 3))}, VECTOR.actions)
    coders = random_model(tmp_path, spaces).load().coders
    seen, features = 255 * torch.rand(5, 8, 16, 3), torch.randn(5, coders.image_decoders[0].spread[0].in_features)
    coders.fit_scales({"camera": seen})
    drawn = ((coders.decode(features)["camera"] - seen) / coders.scales[0].spread).square().sum((1, 2, 3)) / 2
    assert torch.allclose(coders.error(features, coders.prepare({"camera": seen})), drawn, rtol=1e-4)


@pytest.mark.parametrize("shapes", [[(8, 16, 3)], [(16, 8, 1), (24, 16, 4)]])
@pytest.mark.parametrize("batch", [1, 2, 40])
def test_the_graph_in_tiles_gives_every_output_of_the_plain_one(tmp_path, shapes, batch):
    spaces = Spaces({f"camera.{i}": Key("image", shape) for i, shape in enumerate(shapes)}, VECTOR.actions)
    world, rng = random_model(tmp_path, spaces).load(), np.random.default_rng(0)
    world.fit_scales({name: 255 * torch.rand(4, *key.shape) for name, key in spaces.observations.items()})
    # Sure of all but one group, so that the two modes agree in some steps and differ in others.
    for network in (world.prior_net, world.post_net):
        network[-1].bias.data[world.config.classes :: world.config.classes] += 100
    graph = ScoringGraph(world, 0)
    assert takes_tiles(graph)
    plain, tiled = EagerEngine(graph, torch.device("cpu")), OnnxEngine(export(graph))
    inputs, agreed = {name: tensor.numpy() for name, tensor in graph.example(batch).items()}, set()
    for _ in range(20):
        for i, shape in enumerate(shapes):
            inputs[f"observation_{i}"] = rng.integers(256, size=(batch, *shape), dtype=np.uint8)
        inputs["state"], inputs["first"] = rng.normal(size=inputs["state"].shape).astype("f4"), rng.random(batch) < 0.1
        wanted = plain.run(graph.layout.outputs, inputs)
        for outputs in (graph.layout.outputs, graph.layout.outputs[:4]):
            for name, found, expected in zip(outputs, tiled.run(outputs, inputs), wanted, strict=False):
                np.testing.assert_allclose(found, expected, rtol=1e-3, atol=0.02, err_msg=name)
        agreed.update(wanted[1][:, graph.layout.score_names.index("pp_mare")] == 0)
    assert agreed == {True, False}


def test_patches_average_four_by_four_pixels():
    error = torch.zeros(1, 8, 12, 3)
    error[0, 5, 9, 1] = 48
    assert PatchMeans((8, 12, 3))(error)[0].tolist() == pytest.approx([0, 0, 0, 0, 0, 1])


def test_actions_are_encoded_and_row_0_has_none():
    first = torch.tensor([False, True])
    discrete = InputEncoder(MIXED).action(torch.tensor([[2.0, -1.0], [0.0, 0.0]]), first)
    assert discrete.tolist() == [[0, 0, 1, 1, 0, 0], [0] * 6]
    assert InputEncoder(VECTOR).action(torch.tensor([[1.0], [2.0]]), first).tolist() == [[0.5], [0]]


@torch.no_grad()
def plain_scores(world, steps, h_0_is_zero):
    """One step at a time, with `torch.distributions`."""
    encoder, state, found = InputEncoder(world.spaces), world.initial_state()[None], []
    for row, step in enumerate(steps):
        fields = {name: torch.tensor(np.array(step["observation"][name]))[None] for name in world.spaces.observations}
        observation = encoder.observation(fields)
        h = world.advance(state, encoder.action(torch.tensor(step["action"].copy())[None], torch.tensor([row == 0])))
        if row == 0:
            h_0 = torch.zeros_like(h) if h_0_is_zero else h
        embedding = world.embed(observation)
        post, prior = Categorical(logits=world.post(h, embedding)), Categorical(logits=world.prior(h))
        post_0, prior_0 = Categorical(logits=world.post(h_0, embedding)), Categorical(logits=world.prior(h_0))
        state, imagined = (torch.cat([h, torch.eye(4)[side.mode].flatten(1)], 1) for side in (post, prior))
        key = next(iter(observation))
        seen, expected = world.coders.decode(state)[key], world.coders.decode(imagined)[key]
        bound = kl_divergence(post, prior_0).sum() - kl_divergence(post, post_0).sum()
        residual = (expected - observation[key]).abs().mean()
        found.append([kl_divergence(post, prior).sum(), bound, (seen - expected).abs().mean(), residual])
    return np.array(found).T


@pytest.mark.parametrize(
    ("spaces", "changes", "residual"),
    [
        (MIXED, {}, "camera.prior_mean"),
        (MIXED, {"images": "conv", "image_depth": 1, "activation": "elu", "layer_norm": False}, "camera.prior_mean"),
        (VECTOR, {"h_0": "zeros"}, "features.prior_mean"),
    ],
)
@pytest.mark.parametrize("fused", [True, False])
def test_both_engines_agree_with_torch_distributions(tmp_path, spaces, changes, residual, fused):
    model = random_model(tmp_path, spaces, **changes)
    steps = random_steps(spaces, 8, np.random.default_rng(0))
    engine = open_engine(model, 0, fused=fused)
    assert engine.name == ("onnx" if fused else "eager")
    scores = run(Detector(model, engine=engine), steps)
    plain = plain_scores(model.load(), steps, "h_0" in changes)
    assert plain[0].min() > 0.01
    assert plain[2].max() > 0.01
    for name, values in zip(("kl", "kl_bound", "pp_mare", residual), plain, strict=True):
        np.testing.assert_allclose(scores[name], values, rtol=1e-3, atol=1e-4, err_msg=name)


def test_an_agent_that_sends_the_models_own_h_gets_the_same_scores(tmp_path):
    model = random_model(tmp_path, VECTOR)
    steps = random_steps(VECTOR, 6, np.random.default_rng(1), model.h_size)
    own, sent = Detector(model), Detector(model, "agent")
    with_other_h = run(sent, steps)
    state = own.initial_state()[None]
    for row in range(len(steps)):
        state = own.step(state, steps[["action", "observation"]][row : row + 1], np.array([row])).states
        steps["h"][row] = state[0, : model.h_size]
    expected = run(own, steps[["action", "observation"]])["kl"]
    np.testing.assert_allclose(run(sent, steps)["kl"], expected, rtol=1e-4)
    assert not np.allclose(with_other_h["kl"], expected, rtol=1e-2)


def test_a_bad_step_spoils_neither_its_own_state_nor_its_batch(tmp_path):
    detector = Detector(random_model(tmp_path, MIXED))
    rng = np.random.default_rng(2)
    states = detector.step(
        np.tile(detector.initial_state(), (4, 1)), random_steps(MIXED, 4, rng), np.zeros(4, int)
    ).states
    steps, rows = random_steps(MIXED, 4, rng), np.ones(4, int)
    clean = detector.step(states, steps, rows)
    steps["observation"]["arm.joints"][1, 2] = np.nan
    steps["action"][2, 0] = 3
    steps["observation"]["mode"][3] = 4
    judged = detector.step(states, steps, rows)
    assert judged.invalid.tolist() == [False, True, True, True]
    np.testing.assert_array_equal(judged.states[1:], states[1:])
    np.testing.assert_array_equal(judged.scores[0], clean.scores[0])
    assert [detector.explain(states[i : i + 1], steps[i : i + 1], 1).reason for i in (1, 2, 3)] == [
        '"arm.joints" holds NaN or infinity',
        f"the action 3, {steps['action'][2, 1]:g} is out of range (discrete 0..2, -1..1)",
        '"mode" is not a whole number from 0 to 3',
    ]


class RepeatsItself(WorldModel):
    """No latent and no posterior: it expects the last observation again."""

    def initial_state(self):
        return torch.zeros(3)

    def step(self, state, observation, action, h=None):
        return observation["state"], Prediction(expected={"state": state})


def test_a_model_without_latents_has_only_the_scores_that_it_can_back():
    scorer = Scorer(EagerEngine(ScoringGraph(RepeatsItself(VECTOR), 0), torch.device("cpu")), VECTOR)
    scored = scorer.score(np.ones((1, 6), np.float32), VECTOR.pack([1, 2, 6], [0.0]), np.array([1]))
    assert dict(zip(scorer.names, scored.scores[0], strict=True)) == {
        "features.prior_mean": 2,
        "features.prior_worst": 5,
    }


def test_a_trace_that_froze_a_branch_is_refused():
    class Branches(RepeatsItself):
        def step(self, state, observation, action, h=None):
            state, prediction = super().step(state, observation, action)
            return state, replace(prediction, scores={"odd": state.sum(1) + (100 if state.any() else 0)})

    with pytest.raises(ValueError, match="disagrees"):
        export(ScoringGraph(Branches(VECTOR), 0))
