"""Writes what a user of today's formats would have stored: `python -m tests.stored.make FOLDER`."""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import offmap
from offmap_models.calibration import calibrate
from offmap_models.detection.budget import Budget
from offmap_models.readers import find_episodes
from offmap_models.replay import replay
from tests.servers import Service, wait_for
from tests.toy import ToyEnv, record, train_tiny


class Filmed(ToyEnv):
    """With a camera too, and long enough for every kind of sum."""

    def __init__(self):
        from gymnasium.spaces import Box, Dict

        super().__init__(length=200)
        self.observation_space = Dict(state=self.observation_space, camera=Box(0, 255, (8, 8, 3), np.uint8))

    def _seen(self, state):
        return {"state": state, "camera": np.broadcast_to((100 + 50 * state).clip(0, 255), (8, 8, 3)).astype(np.uint8)}

    def reset(self, **settings):
        state, info = super().reset(**settings)
        return self._seen(state), info

    def step(self, action):
        state, *rest = super().step(action)
        return self._seen(state), *rest


def make(folder, scratch):
    episodes = record(Filmed(), scratch / "logs", 72)
    model = train_tiny(episodes[:4], scratch / "training", half=True)
    model = model.save(folder / "model", calibrate(model, episodes[4:], Budget(steps_between_false_halts=1e9)))
    with Service(model.folder, folder=scratch, store=folder / "halts.db") as service:
        service.clear(service.halt("arm-2", "a cleared halt")["id"])
        recorded = offmap.Recorded(Filmed(), folder / "episodes")
        with offmap.Monitored(recorded, service.url, agent="arm-1", on_halt=print, timeout=60) as env:
            env.reset(seed=0)
            for step in range(12):
                env.unwrapped.broken = step == 11
                info = env.step(step % 3)[-1]
            wait_for(lambda: service.http.get(f"/v1/halts/{info['offmap']['halt_id']}/evidence").is_success)
        halts = service.halts()
        service.terminate()
    [result] = replay(model, find_episodes([folder / "episodes"]))
    scores = {name: values[:-1].tolist() for name, values in (result.scores | {"cusum": result.cusum}).items()}
    (folder / "expected.json").write_text(json.dumps({"halts": halts, "halt_step": result.halt_step, "scores": scores}))


if __name__ == "__main__":
    with TemporaryDirectory() as name:
        make(Path(sys.argv[1]).resolve(), Path(name))
