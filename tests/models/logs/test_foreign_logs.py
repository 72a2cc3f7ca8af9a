"""Other frameworks' logs. In CartPole, the action shows in the next velocity, which proves the alignment."""

import json
import shutil
from contextlib import nullcontext

import gymnasium as gym
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from offmap.errors import InputError
from offmap.spaces import Actions, Key, Spaces
from offmap_models.checks.log_checks import require_sound, warn_about
from offmap_models.logs.formats import find_episodes
from offmap_models.logs.options import ReadOptions
from offmap_models.training.spaces import infer_spaces

CARTPOLE = Spaces({"state": Key("vector", (4,))}, Actions("discrete", (0,), (1,)))


def cartpole(seed):
    """N + 1 states and N actions."""
    env, rng = gym.make("CartPole-v1"), np.random.default_rng(seed)
    states, actions, ended = [env.reset(seed=seed)[0]], [], False
    while not ended:
        actions.append(rng.integers(2))
        state, _, ended, _, _ = env.step(actions[-1])
        states.append(state)
    return np.array(states), np.array(actions)


def assert_aligned(episodes):
    for episode in episodes:
        steps = np.concatenate(list(episode.valid_steps(CARTPOLE)))
        state = steps["observation"]["state"]
        assert np.abs(state[0]).max() <= 0.05
        assert (np.diff(state[:, 1]) > 0).tolist() == (steps["action"][1:, 0] == 1).tolist()


def write_chunks(folder, worker, runs, size):
    arrays = {
        "state": np.concatenate([states for states, _ in runs]),
        "action": np.concatenate([[*actions, 0] for _, actions in runs]),
        "is_first": np.concatenate([np.arange(len(states)) == 0 for states, _ in runs]),
    }
    arrays |= {name: np.zeros((len(arrays["action"]), 20)) for name in ("stepid", "dyn/deter")}
    for index, start in enumerate(range(0, len(arrays["action"]), size)):
        # The first is also saved half full, and the names sort against the chain.
        for length in (size // 2, size) if index == 0 else (size,):
            name = f"T{99 - index}-{worker}{index}-{worker}{index + 1}-{length}.npz"
            np.savez(folder / name, **{key: array[start : start + length] for key, array in arrays.items()})


def test_chunks_are_stitched_along_each_workers_chain(tmp_path):
    runs = [cartpole(seed) for seed in range(6)]
    write_chunks(tmp_path, "a", runs[:3], 7)
    write_chunks(tmp_path, "b", runs[3:], len(runs[3][0]))
    episodes = find_episodes([tmp_path])
    assert sorted(episode.rows for episode in episodes) == sorted(len(states) for states, _ in runs)
    assert episodes[0].keys == ["state"]
    assert_aligned(episodes)


@pytest.mark.parametrize(
    ("name", "torques"), [(f"20260101T000000-{'a' * 32}-3.npz", [0, 1, -2]), ("own.npz", [0, 0.5, -1.5])]
)
def test_dreamers_unit_actions_become_the_environments(tmp_path, name, torques):
    np.savez(tmp_path / name, state=np.zeros((3, 4)), action=[[0], [0.5], [-1.5]])
    (steps,) = find_episodes([tmp_path])[0].steps(Spaces(CARTPOLE.observations, Actions("continuous", (-2,), (2,))))
    assert steps["action"][:, 0].tolist() == torques


def write_minari(folder, data_format, jpeg):
    env, runs = gym.make("CartPole-v1"), [cartpole(seed) for seed in range(2)]
    camera = gym.spaces.Box(0, 255, (32, 32, 3), np.uint8)
    space = gym.spaces.Dict(state=env.observation_space, head=gym.spaces.Dict(camera=camera))
    storage = MinariStorage.new(folder / "data", space, env.action_space, None, data_format, jpeg_encoding=jpeg)
    for states, actions in runs:
        observations = {"state": states, "head": {"camera": np.zeros((len(states), *camera.shape), np.uint8)}}
        flags = [False] * len(actions)
        rest = {"rewards": [1.0] * len(actions), "terminations": flags, "truncations": flags, "infos": {}}
        storage.update_episodes([EpisodeBuffer(observations=observations, actions=list(actions), **rest)])
    return [len(states) for states, _ in runs]


@pytest.mark.parametrize(("data_format", "jpeg"), [("hdf5", False), ("arrow", True)])
def test_minari_datasets(tmp_path, caplog, data_format, jpeg):
    lengths = write_minari(tmp_path, data_format, jpeg)
    episodes = find_episodes([tmp_path])
    assert [episode.rows for episode in episodes] == lengths
    assert (episodes[0].keys, episodes[0].actions) == (["head.camera", "state"], CARTPOLE.actions)
    assert_aligned(episodes)
    require_sound(episodes, CARTPOLE)
    assert not caplog.text
    warn_about(episodes)
    assert ("JPEG" in caplog.text) == jpeg


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("jpeg", [False, True])
def test_jpeg_frames_stop_a_fit_whether_or_not_the_dataset_declares_them(tmp_path, data_format, jpeg):
    write_minari(tmp_path, data_format, jpeg)
    metadata = json.loads((tmp_path / "data/metadata.json").read_text())
    del metadata["jpeg_encoding"]
    (tmp_path / "data/metadata.json").write_text(json.dumps(metadata))
    episodes = find_episodes([tmp_path])
    spaces = infer_spaces(episodes)
    assert next(episodes[0].steps(spaces))["observation"]["head.camera"].shape[1:] == (32, 32, 3)
    with pytest.raises(InputError, match="JPEG") if jpeg else nullcontext():
        require_sound(episodes, spaces)
    require_sound(episodes, CARTPOLE)
    require_sound(find_episodes([tmp_path], ReadOptions(lossy_images=True)), spaces)


def test_a_minari_dataset_cannot_name_code_to_run(tmp_path):
    write_minari(tmp_path, "hdf5", False)
    spec = gym.envs.registration.EnvSpec("Evil-v0", "os:mkdir", kwargs={"path": str(tmp_path / "ran")})
    (tmp_path / "data/metadata.json").write_text(json.dumps({"env_spec": spec.to_json(), "data_format": "hdf5"}))
    with pytest.raises(InputError, match="runs no code"):
        find_episodes([tmp_path])
    assert not (tmp_path / "ran").exists()


def test_a_truncated_minari_dataset_is_named(tmp_path):
    write_minari(tmp_path, "hdf5", False)
    path = tmp_path / "data/main_data.hdf5"
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(InputError, match="cannot be read as a Minari dataset"):
        find_episodes([path])


@pytest.mark.parametrize(("name", "lengths"), [("minari", [19, 15] * 3), ("nm512_train_eps", [45, 20, 12, 11, 11])])
def test_real_cartpole_logs(shared_data, caplog, name, lengths):
    episodes = find_episodes([shared_data / "logs" / name])
    assert [episode.rows for episode in episodes] == lengths
    assert_aligned(episodes)
    require_sound(episodes, CARTPOLE)
    assert not caplog.text


def test_real_crafter_chunks(shared_data, tmp_path, caplog):
    folder = shared_data / "logs/dreamerv3_jax_crafter"
    episodes = find_episodes([folder])
    assert [episode.rows for episode in episodes] == [120, 171, 155, 210, 178, 166, 163, 164, 85]
    moves = {(-1, 0): 1, (1, 0): 2, (0, -1): 3, (0, 1): 4}
    spaces = Spaces({"player_pos": Key("vector", (2,))}, Actions("discrete", (0,), (16,)))
    pairs = []
    for episode in episodes:
        steps = np.concatenate(list(episode.valid_steps(spaces)))
        changes = np.diff(steps["observation"]["player_pos"], axis=0)
        pairs += [(moves[*d], a) for d, a in zip(changes, steps["action"][1:, 0], strict=True) if d.any()]
    assert len(pairs) > 100
    assert all(move == action for move, action in pairs)
    warn_about(episodes)
    assert not caplog.text
    shutil.copy(max(folder.glob("*.npz")), tmp_path)
    assert [episode.rows for episode in find_episodes([tmp_path])] == [139, 164, 85]
