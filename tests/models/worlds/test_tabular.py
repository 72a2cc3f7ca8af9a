import json

import gymnasium as gym
import numpy as np
import pytest
from river import drift

import offmap
from offmap.cli import offmap as command
from offmap_models.drills.playing import play
from offmap_models.drills.trials import first_halts, trial
from offmap_models.lab.catalog import make_policy
from offmap_models.loading.open_model import open_model
from offmap_models.logs.formats import find_episodes
from offmap_models.monitoring.detector import Detector
from offmap_models.monitoring.replay import replay
from tests.agents import PATIENT
from tests.servers import Service
from tests.toy import record


@pytest.fixture(scope="module")
def lake(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lake")
    record(gym.make("FrozenLake8x8-v1"), folder / "episodes", 300)
    arguments = ["train", f"{folder}/episodes", "--arch", "tabular", "--out", f"{folder}/lake"]
    command.main(arguments, standalone_mode=False)
    return open_model(folder / "lake")


def halted_share(model, **settings):
    env = gym.make("FrozenLake8x8-v1", **settings)
    policy = make_policy("random", env, 7)
    trials = [trial(env, policy, model.spaces, 1000 + seed) for seed in range(100)]
    return np.mean([halt is not None for halt in first_halts(Detector(model), trials)])


def test_it_notices_that_the_lake_has_stopped_being_slippery(lake):
    assert Detector(lake).scorer.engine.name == "onnx"
    assert halted_share(lake) <= 0.07
    assert halted_share(lake, is_slippery=False) >= 0.3


def test_kl_is_the_log_loss_of_the_counts_in_logs_that_declare_no_spaces(cli, tmp_path):
    for index, states in enumerate([[0, 1, 2], [0, 1, 0], [0, 2, 2]]):
        np.savez(tmp_path / f"{index}.npz", state=states, action=[0, 1, 0])
    assert cli("train", tmp_path, "--arch", "tabular", "--out", tmp_path / "model").status == 0
    first = json.loads(cli("replay", tmp_path / "model", tmp_path / "0.npz", "--json").out)
    assert first["kl"] == pytest.approx(-np.log([(3 + 1 / 3) / 4, (2 + 1 / 3) / 4, (1 + 1 / 3) / 3]), abs=1e-4)


@pytest.mark.parametrize(
    ("state", "action", "cause"),
    [
        ([0.5, 1.5], [0, 1], 'one Discrete observation, not vector "state"'),
        ([0, 1], [0.5, -0.5], "one Discrete action"),
        ([0, 10**9], [0, 1], "more than 16,777,216 cells"),
    ],
)
def test_other_spaces_are_refused(cli, tmp_path, state, action, cause):
    np.savez(tmp_path / "log.npz", state=state, action=action)
    result = cli("train", tmp_path / "log.npz", "--arch", "tabular", "--out", tmp_path / "model")
    assert (result.status, cause in result.err) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["log.npz"]


def test_the_service_halts_where_rivers_page_hinkley_signals(lake, tmp_path):
    env = gym.make("FrozenLake8x8-v1")
    policy, detector, kls = make_policy("random", env, 0), drift.PageHinkley(1, 0.005, 8, mode="up"), []
    rows = [(action, observation) for action, observation, _ in play(env, policy, 0, max_steps=6)]
    rows += [(0, state) for state in (7, 0, 6, 1, 5, 0)]
    with (
        Service(lake.folder, "--rule", "page-hinkley", folder=tmp_path) as service,
        offmap.connect(service.url, agent="skater", **PATIENT) as monitor,
    ):
        for action, state in rows:
            verdict = monitor.reset(state) if action is None else monitor.step(action, state)
            detector.update(verdict.kl)
            kls.append(verdict.kl)
            assert verdict.halted == detector.drift_detected
            if verdict.halted:
                break
        assert "Page-Hinkley" in service.halts("skater")[0]["reason"]
    np.savez(tmp_path / "log.npz", state=[state for _, state in rows], action=[action or 0 for action, _ in rows])
    [replayed] = replay(lake, find_episodes([tmp_path / "log.npz"]), "page-hinkley")
    assert replayed.halt_step == len(kls) - 1
