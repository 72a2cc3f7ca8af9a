"""The table of families: adding one, and the family with no network."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from offmap.errors import InputError
from offmap.spaces import Actions, Key, Spaces
from offmap_models import check_world_model
from offmap_models.engines.selection import open_engine
from offmap_models.loading.open_model import open_model
from offmap_models.logs.formats import find_episodes
from offmap_models.training.effort import Effort
from offmap_models.training.fitting import train
from offmap_models.worlds.encoding import InputEncoder
from offmap_models.worlds.families import FAMILIES, PRESETS, Row, find_family
from tests.toy import ToyEnv, record, train_tiny


@pytest.fixture
def mean_family(monkeypatch):
    monkeypatch.setitem(FAMILIES, "mean", Row("tests.models.worlds.mean_family:FAMILY", ("mean",)))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_row_names_its_familys_presets(name):
    presets = find_family(name).presets
    assert tuple(presets) == FAMILIES[name].presets
    assert all(PRESETS[arch].family == name for arch in presets)


def test_one_file_and_one_row_add_a_family(mean_family, cli, toy, tmp_path):
    assert "mean" in list(PRESETS)
    episodes = find_episodes([toy.episodes])[:10]
    model = train_tiny(episodes, tmp_path, preset=PRESETS["mean"])
    check_world_model(model.load(), export=False)
    assert model.trained_on() == {episode.identity for episode in episodes}
    calibrated = cli("calibrate", model.folder, toy.episodes, "--out", tmp_path / "m", "--false-halt-rate", 0.02)
    assert calibrated.status == 0, calibrated.err
    env = ToyEnv()
    env.broken = True
    record(env, tmp_path / "broken", 1)
    replayed = json.loads(cli("replay", tmp_path / "m", tmp_path / "broken", "--json").out)
    assert replayed["halt_step"] == 1
    assert "distance" in open_model(tmp_path / "m").calibrations["model"].channels


@pytest.mark.parametrize("engine_name", ["onnx", "eager"])
def test_an_engine_outputs_a_predictions_extras_by_name(mean_family, toy, tmp_path, engine_name):
    episodes = find_episodes([toy.episodes])[:2]
    model = train_tiny(episodes, tmp_path, preset=PRESETS["mean"])
    engine = open_engine(model, 0, fused=engine_name == "onnx")
    assert engine.name == engine_name
    assert engine.layout.extras == {"gap": (3,), "same_gap": (3,), "seen": (3,), "outer": (3, 3)}
    steps = np.concatenate([piece for episode in episodes for piece in episode.steps(model.spaces)])
    seen = steps["observation"]["state"].copy()
    feed = {"state": np.zeros((len(seen), 1), "f4"), "first": np.zeros(len(seen), bool)}
    feed |= {"action": steps["action"].copy(), "observation_0": seen}
    gap, same_gap, echoed, scores = engine.run(["gap", "same_gap", "seen", "scores"], feed)
    np.testing.assert_allclose(gap, seen - seen.mean(0), atol=1e-5)
    np.testing.assert_array_equal(same_gap, gap)
    np.testing.assert_array_equal(echoed, seen)
    np.testing.assert_allclose(scores[:, 0], 2 * np.linalg.norm(gap, axis=1), rtol=1e-5)


@pytest.mark.parametrize(
    "actions", [Actions("discrete", (0, -1), (2, 1)), Actions("continuous", (-2, 3, 0), (1, 3, 9))], ids=str
)
def test_without_a_network_actions_are_encoded_as_a_graph_encodes_them(tmp_path, actions):
    spaces = Spaces({"state": Key("vector", (3,))}, actions)
    model = train([], spaces, PRESETS["none"], Effort(), tmp_path)
    assert [path.name for path in model.folder.iterdir()] == ["model.json"]
    with pytest.raises(InputError, match="has no network"):
        model.load()
    taken = np.random.default_rng(0).integers(actions.low, np.add(actions.high, 1), (20, len(actions.low))).astype("f4")
    first = np.arange(20) % 7 == 0
    state, code = open_engine(model, 0).run(["next_state", "action_code"], {"action": taken, "first": first})
    assert state.shape == (20, 0)
    np.testing.assert_array_equal(code, InputEncoder(spaces).action(torch.tensor(taken), torch.tensor(first)))


def test_a_model_without_a_network_never_overwrites_another_with_the_same_spaces(tmp_path):
    spaces = Spaces({"state": Key("vector", (3,))}, Actions("discrete", (0,), (2,)))
    left, right = (train([], spaces, PRESETS["none"], Effort(), tmp_path / name) for name in ("left", "right"))
    with pytest.raises(InputError, match="already exists"):
        left.save(right.folder, {})


WITHOUT_TORCH = """
import os, sys
from pathlib import Path
os.environ.pop("ORT_DISABLE_TELEMETRY")
from offmap.cli import main
from offmap.spaces import Actions, Key, Spaces
from offmap_models.engines.selection import open_engine
from offmap_models.loading.open_model import open_model
from offmap_models.training.effort import Effort
from offmap_models.training.fitting import train
from offmap_models.worlds.families import PRESETS

try:
    main(["train", "--help"])
except SystemExit as stopped:
    assert not stopped.code
spaces = Spaces({"state": Key("vector", (3,))}, Actions("continuous", (-1,), (1,)))
made = train([], spaces, PRESETS["none"], Effort(), Path(sys.argv[1]))
assert open_engine(open_model(made.folder), 0).name == "none"
assert "onnxruntime" not in sys.modules and os.environ["ORT_DISABLE_TELEMETRY"] == "1"
assert open_engine(open_model(sys.argv[2]), 0).name == "onnx"
assert "torch" not in sys.modules
"""


def test_help_a_model_without_a_network_and_a_cached_graph_need_no_torch(toy, tmp_path):
    open_engine(open_model(toy.model), 0)
    result = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, tmp_path, toy.model], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "diffusion-paper" in result.stdout
