"""A Dreamer agent on DoorKey: how often it solves it, and how the monitor does on the h_t that the agent sends."""

import logging
import math
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from safetensors.torch import load_file, save

from offmap.envs.recorder import Recorded
from offmap.errors import InputError
from offmap.files import write_atomically
from offmap_models.detection.budget import Budget
from offmap_models.drills.environment import Drill, Outcome
from offmap_models.drills.playing import play
from offmap_models.engines.eager import torch_device
from offmap_models.lab import doorkey
from offmap_models.lab.benchmark.suites import SUITES
from offmap_models.lab.catalog import make_policy
from offmap_models.lab.dreamer.agent import ActorCritic, Dreamer, new_actor, posterior_states
from offmap_models.loading.open_model import open_model
from offmap_models.logs.formats import find_episodes
from offmap_models.monitoring.detector import Detector
from offmap_models.storage.model_folder import Model, create_model, new_folder
from offmap_models.training.calibration import calibrate_source
from offmap_models.training.descent.buffer import Buffer
from offmap_models.training.descent.learner import Learner
from offmap_models.worlds.latent import LatentModel

logger = logging.getLogger(__name__)
_BATCH = {"cpu": 64, "cuda": 1024}
_ROUNDS = 4
_TRY_STEPS = 50
_WORLD_LEARNING_RATE = 3e-4
_ACTOR = "actor.safetensors"


@dataclass(frozen=True)
class Result:
    episodes: int
    solved: float
    mean_steps: float
    monitored: Outcome


def _seeds(seed: int, purpose: int, count: int) -> list[int]:
    seeds: list[int] = np.random.SeedSequence([seed, purpose]).generate_state(count).tolist()
    return seeds


def _record(folder: Path, agent: Dreamer | None, seeds: list[int], steps: int | None = None) -> list[list[float]]:
    """Each episode's rewards. With no agent, a scripted policy explores."""
    with Recorded(doorkey.make(), folder, h=agent.observe if agent else None) as env:
        policy = agent or make_policy("exploring", env, seeds[0])
        runs = [[info for *_, info in play(env, policy, seed, steps)] for seed in seeds]
    return [[info["reward"] for info in run[1:]] for run in runs]


def train_agent(model: Model, folder: Path, updates: int, episodes: int, device: str, seed: int) -> None:
    """Writes a model folder with an actor in it.

    An actor exploits its model's errors, such as a locked door that opens in imagination. So, as in Dreamer, rounds
    of training the actor alternate with playing, and with training the model on those episodes.
    """
    world, place = model.load(), torch_device(device)
    if not isinstance(world, LatentModel) or world.spaces.actions.kind != "discrete":
        raise InputError(f"model {model.name} cannot imagine DoorKey: that takes an RSSM trained on it")
    torch.manual_seed(seed)
    learner, rng = Learner(world, place, weight_decay=0), np.random.default_rng(seed)
    behaviour, each_round = ActorCritic(world), math.ceil(updates / _ROUNDS)
    with TemporaryDirectory() as scratch:
        logs = Path(scratch)
        _record(logs, None, _seeds(seed, 0, episodes))
        for round_ in range(_ROUNDS):
            if round_:
                agent = Dreamer(deepcopy(world).cpu(), deepcopy(behaviour.actor).cpu())
                own = _record(logs, agent, _seeds(seed, 1 + round_, math.ceil(episodes / 5)), _TRY_STEPS)
                logger.warning("round %d: solved %.0f%%", round_, 100 * np.mean([each[-1] > 0 for each in own]))
                with Buffer(find_episodes([logs]), world.spaces) as buffer:
                    for update in range(each_round):
                        rate = _WORLD_LEARNING_RATE * min((update + 1) / 10, 1, 2 * (1 - update / each_round))
                        learner.update(buffer.sample(rng, 16, 24), rate)
            seen = [np.concatenate(list(each.valid_steps(world.spaces))) for each in find_episodes([logs])]
            behaviour.train(posterior_states(world, seen), each_round, _BATCH.get(place.type, _BATCH["cpu"]))
    with new_folder(folder) as partial:
        origin = {"from": model.name, "updates": updates, "seed": seed}
        create_model(partial / "model", world, model.family, model.description.config, origin=origin)
        write_atomically(partial / _ACTOR, save(behaviour.actor.cpu().state_dict()))


def measure(folder: Path, episodes: int, rate: float, seed: int) -> Result:
    """Calibrates on `episodes` of the agent's own, which also give its success rate, and drills on others."""
    model = open_model(folder / "model")
    world = model.load()
    assert isinstance(world, LatentModel)
    actor = new_actor(world)
    actor.load_state_dict(load_file(folder / _ACTOR))
    agent = Dreamer(world, actor)
    torch.manual_seed(seed)
    with TemporaryDirectory() as logs:
        runs = _record(Path(logs), agent, _seeds(seed, 1, episodes))
        calibration = calibrate_source(model, find_episodes([Path(logs)]), Budget(rate), model.h_size).calibration
    detector = Detector(model.save(model.folder, {"agent": calibration}), "agent")
    drill = Drill(detector, lambda env, seed: agent, SUITES["doorkey"].window, None, seed, agent.observe)
    novel = {name: doorkey.make(name) for name in doorkey.NOVELTIES}
    outcome = drill.run(doorkey.make(), novel, max(1, episodes // 10), episodes)
    solved, steps = np.mean([(rewards[-1] > 0, len(rewards)) for rewards in runs], axis=0).tolist()
    return Result(episodes, solved, steps, outcome)
