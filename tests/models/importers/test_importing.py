"""`offmap import`: the frameworks' own scores come out, and whatever cannot be converted is refused."""

import json
import os
import pickle
import shutil
import sys
from types import ModuleType

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml

import offmap
from offmap_models import check_world_model
from offmap_models.loading.open_model import open_model
from offmap_models.logs.formats import find_episodes
from offmap_models.training.descent.buffer import Buffer
from offmap_models.training.descent.learner import Learner
from tests.agents import PATIENT
from tests.frameworks.runs import NAMES, acting_in, save, write_run
from tests.servers import Service

SHARED = ["v3_pendulum", "v3_freeway", "v2_freeway", "v35_cartpole_tiny", "nm512_cartpole_tiny", "jax_v3_tiny"]
SHEEPRL, NM512, JAX = "sheeprl_v3_two_cameras", "nm512_both", "jax_discrete_key"


def close_to(expected):
    return pytest.approx(list(expected), rel=1e-3, abs=1e-3)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def run_of(tmp_path):
    return lambda name: write_run(name, tmp_path / "run")


@pytest.fixture
def imported(cli, out):
    def convert(run, *flags):
        result = cli("import", run, "--out", out, *flags)
        assert result.status == 0, result.err
        return open_model(out)

    return convert


@pytest.fixture
def refusal(cli, out):
    def refuse(run, *flags):
        before = set(out.parent.iterdir())
        result = cli("import", run, "--out", out, *flags)
        assert (result.status, result.out, len(result.err.splitlines())) == (2, "", 1), result.err
        assert set(out.parent.iterdir()) == before
        return result.err

    return refuse


def edit_config(run, edit):
    edit(run.case["config"])
    run.config.write_text(yaml.safe_dump(run.case["config"]))


@pytest.mark.parametrize("name", NAMES)
def test_scores_equal_the_frameworks_own_with_random_weights(name, run_of, imported, cli, out):
    run = run_of(name)
    imported(run.folder, *run.flags)
    result = cli("replay", out, run.folder / "episode.npz", "--json")
    assert "plain PyTorch" not in result.err
    scores = json.loads(result.out)["scores"]
    for score, expected in run.case["scores"].items():
        assert scores[score] == close_to(expected), score


def test_real_checkpoints_need_no_flag_and_score_alike_in_replay_and_live(shared_data, cli, tmp_path):
    runs = {name: shared_data / "checkpoints" / name for name in SHARED}
    expected = {name: dict(np.load(run / "expected.npz")) for name, run in runs.items()}
    for name, run in runs.items():
        assert cli("import", run, "--out", tmp_path / name).status == 0
        replayed = json.loads(cli("replay", tmp_path / name, run / "episode.npz", "--json").out)
        for score in ("kl", "kl_bound", "pp_mare"):
            assert replayed[score] == close_to(expected[name][score]), (name, score)
    with Service(*(tmp_path / name for name in runs), folder=tmp_path / "service") as service:
        for name, run in runs.items():
            rows = dict(np.load(run / "episode.npz"))
            for source, hs in (("model", [None] * len(rows["action"])), ("agent", expected[name]["h"])):
                with offmap.connect(
                    service.url, agent=f"{name}-{source}", model=name, shadow=True, **PATIENT
                ) as monitor:
                    seen = [{key: values[row] for key, values in rows.items()} for row in range(len(hs))]
                    verdicts = [monitor.reset(seen[0], h=hs[0])]
                    verdicts += [monitor.step(row["action"], row, h=h) for row, h in zip(seen[1:], hs[1:], strict=True)]
                for score in ("kl", "kl_bound", "pp_mare"):
                    live = [getattr(verdict, score) for verdict in verdicts]
                    assert live == close_to(expected[name][score]), (name, source, score)


def test_the_pendulum_model_keeps_its_budget_and_catches_every_change(shared_data, imported, cli, out):
    run = shared_data / "checkpoints/v3_pendulum"
    imported(run)
    nominal = sorted((run / "nominal").iterdir())
    assert cli("calibrate", out, *nominal[:300], "--out", out).status == 0

    def halts(*paths):
        return [json.loads(line)["halt_step"] for line in cli("replay", out, *paths, "--json").out.splitlines()]

    # A correct rule at 1%, with 225 episodes for its threshold, exceeds 7 of 100 less than once in a thousand times.
    assert sum(step is not None for step in halts(*nominal[300:])) <= 7
    for change in ("gravity_x1.5", "sensor_frozen", "torque_x0.5"):
        assert sum(step is not None and step >= 20 for step in halts(run / "novel" / change)) >= 19, change


@pytest.mark.parametrize("name", [SHEEPRL, "nm512_unusual", JAX, "jax_strided_even_kernel"])
def test_an_imported_model_conforms_and_can_be_trained_further(name, run_of, imported, tmp_path):
    run = run_of(name)
    model = imported(run.folder, *run.flags)
    check_world_model(model.load(), export=False)
    torch.manual_seed(0)
    learner = Learner(model.load(), torch.device("cpu"), 0)
    with Buffer(find_episodes([run.folder / "episode.npz"]), model.spaces, tmp_path) as buffer:
        rows = buffer.sample(np.random.default_rng(0), 4, 4)
    losses = [float(learner.update(rows, 1e-2)["loss"]) for _ in range(12)]
    assert losses[-1] < 0.9 * losses[0]
    assert all(parameter.grad is not None for parameter in learner.world.parameters())


def test_a_posterior_that_ignores_h_is_warned_of(run_of, cli, out):
    assert "posterior ignores h" in cli("import", run_of("sheeprl_v3_decoupled_without_norms").folder, "--out", out).err


def test_sheeprls_old_epsilon_is_told_by_its_config(run_of, imported):
    run = run_of("sheeprl_v2_vectors_raw_actions")
    edit_config(run, lambda config: config["algo"].pop("compile"))
    assert imported(run.folder).description.config["core_gates"][1]["epsilon"] == 1e-5


def test_the_newest_checkpoint_is_taken_and_two_runs_are_not_chosen_between(run_of, imported, refusal, tmp_path):
    run = run_of(SHEEPRL)
    shutil.copytree(run.folder, tmp_path / "other")
    assert "several checkpoints" in refusal(tmp_path, *run.flags)
    shutil.copy(run.checkpoint, run.checkpoint.with_name("ckpt_1000_0.ckpt"))
    assert imported(run.folder, *run.flags).description.origin["checkpoint"] == "ckpt_1000_0.ckpt"


def test_a_jax_run_follows_its_latest_pointer(run_of, imported):
    run = run_of(JAX)
    (run.folder / "ckpt/latest").write_text(run.checkpoint.parent.name)
    (run.folder / "ckpt/20270101T000000").mkdir()
    (run.folder / "ckpt/20270101T000000/agent.pkl").write_bytes(b"half written")
    assert imported(run.folder).family == "dreamer"


def test_action_limits_come_from_the_recorded_environment(run_of, imported):
    run = run_of(SHEEPRL)
    edit_config(run, lambda config: config["env"]["wrapper"].update(id="Reach-v0"))
    space = gym.spaces.Box(np.float32([-np.inf, 0]), np.float32([np.inf, 8]))
    gym.register("Reach-v0", lambda **_: acting_in(space), disable_env_checker=True)
    try:
        actions = imported(run.folder).spaces.actions
    finally:
        del gym.registry["Reach-v0"]
    assert (actions.low, actions.high, actions.bounded) == ((-1, 0), (1, 8), False)


def test_what_the_files_do_not_record_is_asked_for_by_its_flag(refusal, imported, tmp_path):
    assert "--action-limits" in refusal(write_run(SHEEPRL, tmp_path / "a").folder)
    assert "--set image_keys=" in refusal(write_run("jax_wide_image", tmp_path / "b").folder, "--action-limits", -1, 1)
    bare = write_run(NM512, tmp_path / "c").folder
    assert "dyn_discrete, dyn_rec_depth, unimix_ratio, act" in refusal(bare)
    assert "groups of 32 classes" in refusal(bare, "--defaults")
    assert "--env" in refusal(bare, "--defaults", "--set", "dyn_discrete=5")
    model = imported(bare, "--defaults", "--set", "dyn_discrete=5", "--action-limits", -2, 2)
    assert model.spaces.actions.high == (2, 2)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--env", "CartPole-v1"], "the checkpoint takes 2 continuous values"),
        (["--env", "Nowhere-v0"], "Nowhere"),
        (["--action-limits", "0,0,0", "1,1,1"], "the checkpoint takes 2 continuous values"),
        (["--action-limits", "1", "-1"], "low at most high"),
        (["--action-limits", "low", "1"], "--action-limits"),
        (["--action-limits", "0", "1", "--set", "algo.unimx=0"], "algo.unimx"),
        (["--set", "algo.unimix=much"], "algo.unimix"),
        (["--set", "algo.unimix"], "NAME=VALUE"),
        (["--set", "algo.name=dreamer_v1"], "unsupported architecture"),
        (["--set", "algo.world_model.encoder.cnn_act=my.Act"], "unsupported architecture"),
        (["--set", "algo.world_model.discrete_size=4"], "3 groups of 4 classes"),
        (["--action-limits", "0", "1", "--set", "env.screen_size=64"], "do not fit"),
    ],
)
def test_flags_that_contradict_the_checkpoint_are_refused(flags, cause, run_of, refusal):
    assert cause in refusal(run_of(SHEEPRL).folder, *flags)


@pytest.mark.parametrize("name", [SHEEPRL, JAX])
def test_a_missing_or_broken_config_is_refused(name, run_of, refusal, imported, tmp_path):
    run = run_of(name)
    moved = run.config.rename(tmp_path / "settings.yaml")
    assert "--config" in refusal(run.folder, *run.flags)
    for text in ("", "a: [", "a: !!python/object/apply:os.getcwd []", "{}"):
        run.config.write_text(text)
        assert "config.yaml" in refusal(run.folder, *run.flags)
    imported(run.checkpoint, *run.flags, "--config", moved)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("name", [SHEEPRL, NM512, JAX])
def test_a_checkpoint_that_would_run_code_is_refused(name, run_of, refusal, tmp_path):
    run = run_of(name)
    run.content["extra"] = Trap(tmp_path / "sprung")
    save(run)
    assert "mkdir" in refusal(run.folder, *run.flags)
    run.checkpoint.write_bytes(pickle.dumps(run.content))
    assert "runs no code" in refusal(run.folder, *run.flags)
    torch.save(run.content, run.checkpoint, _use_new_zipfile_serialization=False)
    refusal(run.folder, *run.flags)


def test_a_config_cannot_name_code(run_of, refusal, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit(7)")
    monkeypatch.syspath_prepend(tmp_path)
    run = run_of(SHEEPRL)
    for name in ("planted:Env-v0", "planted:make", "dmc_planted:make"):
        edit_config(run, lambda config, name=name: config["env"]["wrapper"].update(id=name))
        assert "--env" in refusal(run.folder)


def test_a_replay_buffer_in_the_checkpoint_is_passed_over(run_of, imported, monkeypatch, tmp_path):
    run = run_of(SHEEPRL)
    with monkeypatch.context() as patch:
        for name in ("sheeprl", "sheeprl.data", "sheeprl.data.buffers"):
            patch.setitem(sys.modules, name, module := ModuleType(name))
        module.ReplayBuffer = type("ReplayBuffer", (), {"__module__": module.__name__})
        run.content["rb"] = buffer = module.ReplayBuffer()
        vars(buffer).update(rng=np.random.default_rng(0), rows={"x": np.ones(3)}, folder=tmp_path, at=np.int64(3))
        save(run)
    assert imported(run.folder, *run.flags).h_size == 12


@pytest.mark.parametrize("name", [SHEEPRL, JAX])
def test_damaged_files_are_refused(name, run_of, refusal):
    run = run_of(name)
    whole = run.checkpoint.read_bytes()
    for content in (b"", whole[: len(whole) // 2], whole[:-9], b"version https://git-lfs.github.com/spec/v1\n"):
        run.checkpoint.write_bytes(content)
        assert run.checkpoint.name in refusal(run.folder, *run.flags)


def test_a_changed_or_diverged_network_is_refused(run_of, refusal):
    run = run_of(SHEEPRL)
    tensors, gates = run.content["world_model"], "rssm.recurrent_model.rnn.linear.weight"
    for content, cause in [
        ({"world_model": tensors | {"rssm.attention.weight": torch.ones(2, 2)}}, "rssm.attention.weight"),
        ({"world_model": {key: value for key, value in tensors.items() if key != gates}}, "unsupported architecture"),
        ({"world_model": tensors | {gates: tensors[gates][:, 1:]}}, "unsupported architecture"),
        ({"world_model": tensors | {gates: tensors[gates] * torch.nan}}, "NaN"),
        ({"agent": tensors}, "module:factory"),
        ([1, 2], "not a checkpoint"),
    ]:
        torch.save(content, run.checkpoint)
        assert cause in refusal(run.folder, *run.flags)


def test_an_existing_model_is_not_overwritten(run_of, imported, refusal):
    run = run_of(JAX)
    digest = imported(run.folder).digest
    assert "already exists" in refusal(run.folder)
    assert open_model(run.folder.parent / "model").digest == digest
