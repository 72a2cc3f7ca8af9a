"""The transformer and the diffusion model."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from offmap.spaces import Actions, Key, Spaces
from offmap_models import check_world_model
from offmap_models.detection.budget import Budget
from offmap_models.monitoring.detector import Detector
from offmap_models.networks import formulas
from offmap_models.networks.images import Tiling
from offmap_models.storage.model_folder import create_model
from offmap_models.training.calibration import calibrate
from offmap_models.worlds import families
from offmap_models.worlds.encoding import InputEncoder
from offmap_models.worlds.interface import Sequences
from offmap_models.worlds.transformer import posterior
from tests.models.scores.test_scores import MIXED, VECTOR, random_steps, run
from tests.toy import ToyEnv, record, train_tiny

TOKENIZER = {"images": "tile", "units": 16, "codes": 2, "classes": 8, "code_size": 3}
TINY = {
    "transformer": {"tokenizer": TOKENIZER, "width": 16, "heads": 2, "layers": 2, "window": 2},
    "diffusion": {"depth": 4, "units": 16},
    "transformer-paper": {"tokenizer": TOKENIZER | {"images": "conv", "units": 2}, "width": 8, "layers": 1},
    "diffusion-paper": {"depth": 2, "units": 4, "sigmas": [5.0]},
}
FAMILIES = ["transformer", "diffusion"]
ODD = Spaces(
    {"left": Key("image", (9, 13, 1)), "right": Key("image", (8, 8, 4)), "joints": Key("vector", (37,))},
    Actions("continuous", (-1, 0), (1, 5)),
)


def tiny(arch):
    preset = families.PRESETS[arch]
    return replace(preset, config=preset.config | TINY[arch])


def random_world(arch, spaces):
    torch.manual_seed(0)
    preset = tiny(arch)
    world = families.build(preset.family, spaces, preset.config)
    for parameter in world.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    world.fit_scales({name: rows[0] for name, rows in random_sequences(spaces, torch.ones(1, 50)).observation.items()})
    return world


def random_sequences(spaces, first):
    steps = random_steps(spaces, first.numel(), np.random.default_rng(0)).reshape(first.shape)
    encoder, first = InputEncoder(spaces), first.bool()
    observation = encoder.observation(
        {name: torch.tensor(steps["observation"][name].copy()) for name in spaces.observations}
    )
    action, zeros = encoder.action(torch.tensor(steps["action"].copy()), first), torch.zeros(first.shape)
    return Sequences(observation, action, first, zeros, zeros)


def with_a_reset(spaces):
    """Two sequences that outlast every window, one of them of two episodes."""
    return random_sequences(spaces, torch.tensor([[1, 0, 0, 0, 0, 0, 0, 0], [1, 0, 0, 0, 1, 0, 0, 0]]))


def stepped(world, sequences):
    """The state before each step, and the step's prediction."""
    state = world.initial_state()
    for t in range(sequences.first.shape[1]):
        before = torch.where(sequences.first[:, t, None], world.initial_state(), state)
        observation = {name: value[:, t] for name, value in sequences.observation.items()}
        state, prediction = world.step(before, observation, sequences.action[:, t])
        yield before, prediction


def flat_planes(world, sequences):
    return world.planes({name: value.flatten(0, 1) for name, value in sequences.observation.items()})


@pytest.mark.parametrize("arch", FAMILIES)
def test_conformance(arch):
    check_world_model(random_world(arch, ODD))


@pytest.mark.parametrize("arch", TINY)
def test_the_loss_reads_no_value_back_and_reaches_every_weight(arch):
    """Tensors on the meta device have no values, so whatever would break a CUDA graph's capture raises there."""
    world, sequences = random_world(arch, MIXED), random_sequences(MIXED, torch.tensor([[1, 0, 0]]))
    world.loss(sequences)[0].backward()
    assert [name for name, weight in world.named_parameters() if not weight.grad.any()] == []
    observation, *others = vars(sequences).values()
    valueless = Sequences(
        {name: value.to("meta") for name, value in observation.items()}, *(x.to("meta") for x in others)
    )
    assert world.to("meta").loss(valueless)[0].shape == ()


@pytest.mark.parametrize("arch", TINY)
def test_a_served_batch_agrees_with_pytorch_step_by_step(arch, tmp_path):
    world, preset = random_world(arch, MIXED), tiny(arch)
    detector = Detector(create_model(tmp_path / "model", world, preset.family, preset.config, origin={}))
    assert detector.scorer.engine.name == "onnx"
    steps = random_steps(MIXED, 12, np.random.default_rng(0)).reshape(3, 4)
    states, batched = np.tile(detector.initial_state(), (3, 1)), []
    for row in range(4):
        states, scores, *_ = detector.step(states, steps[:, row], np.full(3, row))
        batched.append(scores)
    np.testing.assert_allclose(list(run(detector, steps[1]).values()), np.array(batched)[:, 1].T, rtol=1e-3, atol=1e-4)
    with torch.no_grad():
        predictions = [each for _, each in stepped(world, random_sequences(MIXED, torch.eye(4)[[0, 0, 0]]))]
    plain = [formulas.pp_mare([each.expected["camera"]], [each.reconstructed["camera"]]) for each in predictions]
    np.testing.assert_allclose(np.array(batched)[..., detector.names.index("pp_mare")], torch.stack(plain), rtol=1e-3)


@torch.no_grad()
def test_cached_priors_equal_one_pass_over_the_whole_sequence():
    world, sequences = random_world("transformer", MIXED), with_a_reset(MIXED)
    predictions = [prediction for _, prediction in stepped(world, sequences)]
    prior, prior_0 = (torch.stack([getattr(each, name) for each in predictions], 1) for name in ("prior", "prior_0"))
    vectors = world.tokenizer.nearest(world.tokenizer.logits(world.tokenizer.encode(flat_planes(world, sequences))))
    action = sequences.action.flatten(0, 1)
    torch.testing.assert_close(prior.flatten(0, 1), world.priors(vectors, action, sequences.first))
    alone = world.priors(vectors, 0 * action, torch.ones(len(action), 1, dtype=torch.bool))
    torch.testing.assert_close(prior_0.flatten(0, 1), alone)
    differs = (prior - prior_0).abs().amax((2, 3)) > 1e-3
    assert differs.equal(~sequences.first)


@torch.no_grad()
def test_a_token_is_predicted_only_from_those_before_it():
    world = random_world("transformer", VECTOR)
    vectors, action, first = torch.randn(2, 6, 3), torch.zeros(2, 1), torch.tensor([[True, False]])
    changed = vectors.clone()
    changed[1, 2:4] += 1
    moved = (world.priors(changed, action, first) != world.priors(vectors, action, first)).any(-1)
    assert moved.tolist() == [[False] * 6, [False] * 4 + [True] * 2]


def test_the_bound_is_violated_when_the_history_makes_the_frame_less_likely():
    torch.manual_seed(0)
    prior, prior_0, likelihood = torch.randn(3, 200, 4, 5, dtype=torch.float64).log_softmax(-1)
    post_0 = (prior_0 + likelihood).log_softmax(-1)
    post = posterior(post_0, prior, prior_0)
    torch.testing.assert_close(post, (prior + likelihood).log_softmax(-1))
    with_history, without = ((each + likelihood).logsumexp(-1).sum(1) for each in (prior, prior_0))
    torch.testing.assert_close(
        formulas.kl(post, prior) - formulas.kl_bound(post, prior_0, post_0), without - with_history
    )


@torch.no_grad()
def test_the_denoiser_is_trained_on_the_histories_that_it_is_served_with():
    world, sequences = random_world("diffusion", MIXED), with_a_reset(MIXED)
    states = torch.stack([state for state, _ in stepped(world, sequences)], 1)
    histories = world.histories(flat_planes(world, sequences), sequences.action.flatten(0, 1), sequences.first)
    assert torch.cat(histories, 1).equal(states.flatten(0, 1))


def test_tiles_are_in_reading_order_and_join_up_again():
    plane, tiling = torch.arange(1.0, 16).reshape(1, 3, 5, 1), Tiling((3, 5, 1), 2, 3)
    tiles = tiling.cut(plane)
    assert tiles[0, 1].tolist() == [4, 5, 0, 9, 10, 0]
    assert tiling.join(tiles).equal(plane)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    return record(ToyEnv(), folder, 60)


@pytest.fixture(scope="module", params=FAMILIES)
def trained(request, logs, tmp_path_factory):
    folder, preset = tmp_path_factory.mktemp(request.param), replace(tiny(request.param), learning_rate=1e-2)
    model = train_tiny(logs[:30], folder, 150, preset)
    return model.save(folder / "calibrated", calibrate(model, logs[30:], Budget(0.1)))


def test_training_learns_what_actions_do(trained, logs):
    detector, steps = Detector(trained), np.concatenate(list(logs[-1].steps(trained.spaces)))
    flipped = steps.copy()
    flipped["action"] = (steps["action"] + 1) % 3
    nominal, novel = (run(detector, each)["features.prior_mean"][1:].mean() for each in (steps, flipped))
    assert novel > 2 * nominal


def test_step_10000_is_scored_like_an_early_one(trained, logs):
    scorer, cycle = Detector(trained).scorer, np.concatenate(list(logs[-1].steps(trained.spaces)))[:10]
    state, scores = np.zeros((1, scorer.state_size), np.float32), []
    for row in range(10_000):
        state, scored, *_ = scorer.score(state, cycle[row % 10][None], np.array([row == 0]))
        scores.append(scored)
    assert state.shape == (1, scorer.state_size)
    np.testing.assert_array_equal(scores[-10:], scores[10:20])


def test_replay_repeats_and_offers_only_the_rules_that_the_model_can_back(trained, logs, cli):
    replay = ("replay", trained.folder, logs[-1].name, "--json")
    first, bound = cli(*replay), cli(*replay, "--rule", "kl-bound")
    assert first.out == cli(*replay).out
    line, latent = json.loads(first.out), trained.family == "transformer"
    assert None not in line["pp_mare"] + line["cusum"]
    assert {value is not None for value in line["kl"] + line["kl_bound"]} == {latent}
    assert (bound.status, "no latent state" in bound.err) == ((0, False) if latent else (2, True))
