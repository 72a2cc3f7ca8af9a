"""Writes what a user of today's offmap may have stored or named: `python -m tests.stored.make FOLDER`."""

import json
import shutil
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import gymnasium as gym
import numpy as np
import redis

import offmap
from offmap.cli import offmap as command
from offmap_models import LocalMonitor
from offmap_models.detection.budget import Budget
from offmap_models.engines.selection import open_engine
from offmap_models.loading.open_model import open_model
from offmap_models.logs.formats import find_episodes
from offmap_models.monitoring.detector import Detector
from offmap_models.monitoring.replay import replay, replay_with
from offmap_models.training.calibration import calibrate
from offmap_models.worlds.families import PRESETS
from tests import cameras, servos
from tests.frameworks.runs import write_run
from tests.models.scores.test_predictors import cycle, hover, tank
from tests.models.worlds.test_families import tiny
from tests.servers import Redis, Service, wait_for
from tests.stored.surface import surface
from tests.toy import ToyEnv, loosened, record, train_tiny

# More steps than evidence holds, so that it has to resume from a stored state.
HALT_STEP = 70


class Filmed(ToyEnv):
    """With a camera too, and long enough for every kind of sum."""

    def __init__(self, length=200, side=8):
        super().__init__(length)
        self._shape = (side, side, 3)
        camera = gym.spaces.Box(0, 255, self._shape, np.uint8)
        self.observation_space = gym.spaces.Dict(state=self.observation_space, camera=camera)

    def _seen(self, state):
        colour = (100 + 50 * state).clip(0, 255)
        return {"state": state, "camera": np.broadcast_to(colour, self._shape).astype(np.uint8)}

    def reset(self, **settings):
        state, info = super().reset(**settings)
        return self._seen(state), info

    def step(self, action):
        state, *rest = super().step(action)
        return self._seen(state), *rest


def family_scores(folder):
    """In plain PyTorch, since an export takes a second or two."""
    model = open_model(folder / "model")
    detector = Detector(model, engine=open_engine(model, 0, "cpu", fused=False))
    [result] = replay_with(detector, find_episodes([folder / "episode.npz"]))
    return {name: values.tolist() for name, values in result.scores.items()}


def family_halt(folder):
    """How a calibrated model judges its faulty episode. Evidence resumes only with the same judge and state."""
    model = open_model(folder / "model")
    detector = Detector(model, engine=open_engine(model, 0, "cpu", fused=False))
    [result] = replay_with(detector, find_episodes([folder / "faulty.npz"]))
    return {
        "step": result.halt_step,
        "judge": detector.digest,
        "state_size": len(detector.initial_state()),
        "scores": {"cusum": result.cusum.tolist()} | {name: each.tolist() for name, each in result.scores.items()},
    }


def make(folder, scratch):
    episodes = record(Filmed(), scratch / "logs", 72)
    model = train_tiny(episodes[:4], scratch / "training", half=True)
    model = model.save(folder / "model", loosened(calibrate(model, episodes[4:], Budget(None, 2e5)), 2))
    expected = {"families": _families(folder / "families", scratch), "local": _local_halt(model, folder)}
    expected["family_halts"] = {path.parent.name: family_halt(path.parent) for path in folder.glob("*/*/faulty.npz")}
    with Service(model.folder, folder=scratch / "sqlite", store=folder / "halts.db") as service:
        expected["sqlite"] = _halts(service, offmap.Recorded(Filmed(), folder / "episodes"))
        (folder / "surface.txt").write_text("".join(f"{line}\n" for line in sorted(surface(service))))
        service.terminate()
    with Redis(scratch / "redis") as server, Service(model.folder, folder=server.folder, store=server.url) as service:
        expected["redis"] = _halts(service, Filmed())
        with redis.Redis.from_url(server.url) as client:
            client.save()
        shutil.copy(server.folder / "dump.rdb", folder)
    [result] = replay(model, find_episodes([folder / "episodes"]))
    scores = result.scores | {"cusum": result.cusum}
    expected["scores"] = {name: values[:-1].tolist() for name, values in scores.items()}
    (folder / "expected.json").write_text(json.dumps(expected))


def _halts(service, machine):
    service.clear(service.halt("arm-2", "a cleared halt")["id"])
    with offmap.Monitored(machine, service.url, agent="arm-1", on_halt=print, timeout=60, store=False) as env:
        env.reset(seed=0)
        for step in range(1, HALT_STEP + 1):
            env.unwrapped.broken = step == HALT_STEP
            env.step(step % 3)
        wait_for(lambda: service.halts("arm-1")[0]["evidence"])
    return {"halts": service.halts(), "audit": service.get("/v1/audit")}


def _local_halt(model, folder):
    with LocalMonitor(model.folder, store=folder / "halts.json") as monitor:
        return monitor.reset(Filmed().reset()[0] | {"state": np.full(3, np.nan)}).halt_id


def _families(folder, scratch):
    filmed, lake = record(Filmed(5), scratch / "filmed", 4), record(gym.make("FrozenLake-v1"), scratch / "lake", 20)
    presets = {"transformer": tiny("transformer"), "diffusion": tiny("diffusion"), "tabular": PRESETS["tabular"]}
    for name, preset in presets.items():
        episodes = lake if name == "tabular" else filmed
        train_tiny(episodes, scratch / name, preset=preset, half=True).save(folder / name / "model", {})
        shutil.copy(episodes[0].name, folder / name / "episode.npz")
    run = write_run("jax_discrete_key", scratch / "run")
    command.main(["import", str(run.folder), "--out", f"{folder}/dreamer/model", *run.flags], standalone_mode=False)
    shutil.copy(run.folder / "episode.npz", folder / "dreamer")
    _robot_families(folder, scratch)
    _rendered_family(folder / "rendered", scratch)
    _predictor_families(folder, scratch)
    return {each.name: family_scores(each) for each in folder.iterdir()}


def _robot_families(folder, scratch):
    """With their calibrations, since those hold most of what these models know."""
    cameras.save_encoder(scratch / "encoder")
    for seed in range(9):
        _record_robot(scratch / ("robot" if seed else "tried"), *cameras.play(seed, 90 if seed else 16))
    # It outlasts the calibration's episodes before a joint begins to drift, and then jumps.
    _, joints, commands = cameras.play(9, 140)
    joints = joints + np.maximum(np.arange(140) - 110, 0)[:, None] * np.float32([0.01, 0])
    joints[130:, 1] += 30
    _record_robot(scratch / "faulty", None, joints, commands)
    frames, joints, commands = cameras.play(9, 30)
    frames[22:, 20:50, 10:40] = 30
    _record_robot(scratch / "covered", frames, joints, commands)
    vectors = ["--keys", "joints", "--arch"]
    for name, flags in {
        "none": [*vectors, "none"],
        "dynamics": [*vectors, "dynamics", "--updates", 50, "--half"],
        "pretrained_features": ["--encoder", "encoder"],
    }.items():
        arguments = ["train", scratch / "robot", "--out", folder / name / "model", *flags]
        with chdir(scratch):
            command.main(list(map(str, arguments)), standalone_mode=False)
        shutil.copy(next((scratch / "tried").glob("*.npz")), folder / name / "episode.npz")
        faulty = scratch / ("covered" if name == "pretrained_features" else "faulty")
        shutil.copy(next(faulty.glob("*.npz")), folder / name / "faulty.npz")


def _predictor_families(folder, scratch):
    """Models without a network, for the logs that call for each further predictor."""
    for name, (make_episode, faulty) in {
        "neighbours": (cycle, cycle(99, stops=True)),
        "effort": (hover, hover(99, thrust=0.6).head(120)),
        "steady": (tank, tank(99, leaks_from=400).head(900)),
    }.items():
        model = servos.fit([make_episode(seed) for seed in range(25)], scratch / name)
        assert name in model.calibrations["model"].fits
        model.save(folder / name / "model", model.calibrations)
        for file, episode in {"episode": make_episode(98).head(16), "faulty": faulty}.items():
            np.savez_compressed(folder / name / file, **next(episode.read(["state", "action"])))


def _record_robot(folder, frames, joints, commands):
    observations = [{"joints": each} | ({} if frames is None else {"top": frames[i]}) for i, each in enumerate(joints)]
    with offmap.Recorder(folder, rate=cameras.RATE) as recorder:
        recorder.reset(observations[0], time=0)
        for row in range(1, len(joints)):
            recorder.step(0.9 * commands[row], observations[row], time=row / cameras.RATE)


def _rendered_family(folder, scratch):
    """A simulator's pictures in long episodes, which get the motion scores too."""
    episodes = record(Filmed(110, 16), scratch / "rendered", 34)
    model = train_tiny(episodes[:4], scratch / "rendered-training", half=True)
    model.save(folder / "model", calibrate(model, episodes[4:], Budget(0.05)))
    shutil.copy(record(Filmed(5, 16), scratch / "rendered-tried", 1)[0].name, folder / "episode.npz")
    with offmap.Recorded(Filmed(40, 16), scratch / "rendered-faulty") as env:
        env.reset(seed=99)
        for step in range(40):
            env.unwrapped.broken = step == 35
            env.step(step % 3)
    shutil.copy(next((scratch / "rendered-faulty").glob("*.npz")), folder / "faulty.npz")


if __name__ == "__main__":
    with TemporaryDirectory() as name:
        make(Path(sys.argv[1]).resolve(), Path(name))
