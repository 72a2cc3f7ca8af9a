import json

import h5py
import numpy as np
import pytest

from offmap.errors import InputError
from offmap_models.logs.formats import find_episodes
from offmap_models.logs.options import ReadOptions
from tests.datasets import arm, encoded, picture, whole


def write(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def test_robomimic(tmp_path):
    demos, arrays = [arm(np.random.default_rng(seed), 5 + seed) for seed in range(11)], {"mask/train": ["demo_0"]}
    for number, (states, actions) in enumerate(demos):
        demo = {"obs/joint_pos": states, "next_obs/joint_pos": states + 1, "actions": actions, "states": states}
        demo |= {"rewards": states[:, 0], "dones": states[:, 0] > 0, "obs/eye_depth": np.ones((len(states), 16, 16, 1))}
        demo["obs/points"] = np.ones((len(states), 2048, 3))
        demo["obs/eye_image"] = np.stack([picture(row) for row in range(len(states))])
        arrays |= {f"data/demo_{number}/{name}": array for name, array in demo.items()}
    with h5py.File(write(tmp_path / "lift.hdf5", arrays), "a") as file:
        file["data"].attrs["env_args"] = json.dumps({"env_kwargs": {"control_freq": 20}})
    episodes = find_episodes([tmp_path])
    assert len({episode.identity for episode in episodes}) == 11
    for episode, (states, actions) in zip(episodes, demos, strict=True):
        assert (episode.keys, episode.rate) == (["eye_depth", "eye_image", "joint_pos"], 20)
        assert episode.left_out.keys() == {"points", "states", "rewards", "dones"}
        read_states, read_actions, images = whole(episode, "joint_pos", "action", "eye_image")
        assert np.array_equal(read_states, states) and np.array_equal(read_actions[1:], actions[:-1])
        assert np.array_equal(images[3], picture(3))


def test_aloha_with_padded_pictures_and_a_base(tmp_path):
    states, actions = arm(np.random.default_rng(0), 6)
    padded = np.zeros((6, 3000), np.uint8)
    for row in range(6):
        content = encoded(picture(row)[..., ::-1], "JPEG")
        padded[row, : len(content)] = list(content)
    arrays = {"observations/qpos": states, "observations/images/top": padded, "action": actions}
    path = write(tmp_path / "episode_0.hdf5", arrays | {"base_action": -actions, "compress_len": np.ones((1, 6))})
    [episode] = find_episodes([path])
    assert (episode.keys, episode.rows) == (["images.top", "qpos"], 6)
    images, taken = whole(episode, "images.top", "action")
    assert np.abs(images[4].astype(int) - picture(4)).max() < 4
    assert np.array_equal(taken[1:], np.hstack([actions, -actions])[:-1])
    [arms_only] = find_episodes([path], ReadOptions(action_columns=("action",), action_timing="previous"))
    assert np.array_equal(whole(arms_only, "action")[0], actions)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"data/demo_0/states": np.ones((4, 2)), "data/demo_0/actions": np.ones((4, 2))}, "dataset_states_to_obs"),
        ({"observations/qpos": np.ones((4, 2))}, "no action"),
        ({"observations/qpos": np.ones((3, 2)), "action": np.ones((4, 2))}, '"qpos" has 3 rows, but the action has 4'),
        ({"obs/qpos": np.ones((4, 2)), "actions": np.ones((4, 2)), "terminals": [0, 1, 0, 1]}, "several episodes"),
        ({"observations": np.ones((4, 2)), "actions": np.ones((4, 2))}, "no log that offmap reads"),
        ({"weights": np.ones(3)}, "no log that offmap reads .*robomimic and ALOHA"),
    ],
)
def test_refusals_name_the_cause(tmp_path, arrays, message):
    with pytest.raises(InputError, match=message):
        find_episodes([write(tmp_path / "demo.hdf5", arrays)])


def test_a_truncated_file_is_named_and_other_hdf5_files_are_passed_over(tmp_path):
    write(tmp_path / "weights.h5", {"layer": np.ones(3)})
    path = write(tmp_path / "episode_0.hdf5", {"observations/qpos": np.ones((4, 2)), "action": np.ones((4, 2))})
    assert len(find_episodes([tmp_path])) == 1
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(InputError, match=r"episode_0\.hdf5 is truncated"):
        find_episodes([tmp_path])
