"""The shipped model, on fresh episodes and through the real service."""

from statistics import fmean

import gymnasium as gym
import numpy as np
import pytest
from minigrid.wrappers import RGBImgPartialObsWrapper

import offmap
from benchmarks.doorkey import WINDOW, trials
from offmap_models.drills.playing import play
from offmap_models.drills.trials import delays, first_halts
from offmap_models.lab import doorkey
from offmap_models.lab.catalog import make_policy
from offmap_models.loading.open_model import open_model
from offmap_models.logs.formats import find_episodes
from offmap_models.monitoring.detector import Detector
from offmap_models.monitoring.replay import replay
from tests.servers import Service


@pytest.fixture(scope="module")
def detector():
    return Detector(open_model("doorkey"))


def test_it_is_small(detector):
    assert sum(path.stat().st_size for path in detector.model.folder.iterdir()) < 6e6


def test_competent_policies_are_seldom_halted(detector):
    halts = list(first_halts(detector, trials(detector.model, None, "competent", 200, 2_000_000)))
    assert sum(halt is not None for halt in halts) <= 8


@pytest.mark.parametrize("novelty", doorkey.NOVELTIES)
def test_each_novelty_is_caught_promptly(detector, novelty):
    novel = trials(detector.model, novelty, "shortest-path", 30, 2_000_000)
    caught = delays(novel, first_halts(detector, novel), WINDOW)
    faint = novelty in ("HeavyKey", "DoorGone")
    assert len(caught) >= (26 if faint else 30)
    assert fmean(caught) <= (3 if faint else 0.5)


def test_live_verdicts_are_those_of_a_replay(detector, tmp_path):
    live = []
    with Service("doorkey", folder=tmp_path / "service") as service:
        for seed, novelty in enumerate([None, None, *doorkey.NOVELTIES]):
            plain = gym.make("MiniGrid-DoorKey-6x6-v0")
            env = RGBImgPartialObsWrapper(doorkey.NOVELTIES[novelty](plain) if novelty else plain)
            recorded = offmap.Recorded(env, tmp_path / "logs")
            with offmap.Monitored(recorded, service.url, agent=f"agent-{seed}", timeout=60, shadow=True) as monitored:
                rows = play(monitored, make_policy("shortest-path", env, seed), seed, max_steps=25)
                live.append([info["offmap"] for _, _, info in rows])
    for verdicts, replayed in zip(live, replay(detector.model, find_episodes([tmp_path / "logs"])), strict=True):
        assert [verdict["would_halt"] for verdict in verdicts] == replayed.fired.tolist()
        for name, values in {**replayed.scores, "cusum": replayed.cusum}.items():
            found = [verdict["scores"].get(name, verdict["cusum"]) for verdict in verdicts]
            np.testing.assert_allclose(found, values, rtol=1e-3, atol=0.05 if name == "cusum" else 1e-3, err_msg=name)
    assert [any(verdict["would_halt"] for verdict in verdicts) for verdicts in live[:4]] == [False, False, True, True]
