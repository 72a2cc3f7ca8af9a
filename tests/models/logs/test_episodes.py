"""Writing and reading native episodes."""

import tracemalloc
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

import offmap
from offmap.errors import InputError
from offmap.spaces import Actions, Key, Spaces
from offmap_models.logs.formats import find_episodes
from tests.toy import ToyEnv

SPACES = Spaces({"image": Key("image", (8, 10, 3), (16, 20, 3))}, Actions("discrete", (0,), (2,)))
RNG = np.random.default_rng(0)
CLEAN = {"image": RNG.integers(0, 256, (5, 16, 20, 3), np.uint8), "action": np.array([0, 2, 1, 1, 0])}


def steps_of(path, spaces=SPACES):
    return [np.concatenate(list(episode.valid_steps(spaces, taker="model m"))) for episode in find_episodes([path])]


def saved(folder, **arrays):
    np.savez(folder / "e.npz", **{name: array for name, array in (CLEAN | arrays).items() if array is not None})
    return folder / "e.npz"


def test_row_t_holds_the_action_that_led_to_it(tmp_path):
    buffer = np.zeros(2)
    with offmap.Recorder(tmp_path) as recorder:
        recorder.reset(buffer, h=[0.5])
        for action in (2, 1):
            buffer += action
            recorder.step(action, buffer, h=[action], reward=action)
    (path,) = tmp_path.iterdir()
    with np.load(path) as episode:
        assert episode["state"][:, 0].tolist() == [0, 2, 3]
        assert episode["action"].tolist() == episode["reward"].tolist() == [0, 2, 1]
        assert episode["h"].tolist() == [[0.5], [2], [1]]
        assert episode["is_first"].tolist() == [True, False, False]
        assert episode["format_version"] == 1
        assert (np.diff(episode["time"]) >= 0).all()


def test_endless_episodes_from_two_recorders_are_stitched(tmp_path, caplog):
    with offmap.Recorder(tmp_path) as up, offmap.Recorder(tmp_path) as down:
        up.reset([0])
        down.reset([0])
        for row in range(1, 4100):
            up.step(0, [row])
            down.step(1, [-row])
    spaces = Spaces({"state": Key("vector", (1,))}, SPACES.actions)
    rising, falling = (steps["observation"]["state"][:, 0] for steps in steps_of(tmp_path, spaces))
    assert rising.tolist() == (-falling).tolist() == list(range(4100))
    sorted(tmp_path.iterdir())[1].unlink()
    assert [episode.rows for episode in find_episodes([tmp_path])] == [2000, 100, 4100]
    assert "missing" in caplog.text


def test_a_refused_step_costs_the_recorder_nothing(tmp_path):
    with offmap.Recorder(tmp_path) as recorder:
        with pytest.raises(InputError, match="step before reset"):
            recorder.step(0, [1.0])
        recorder.reset({"arm": [1.0, 2.0]})
        recorder.step(0, {"arm": [1.0, 2.0]})
        for observation, message in [
            ({"arm": [1.0]}, "is 1, but was 2"),
            ({"leg": [1.0]}, "every"),
            ({"time": 1}, "reserve"),
        ]:
            with pytest.raises(InputError, match=message):
                recorder.step(0, observation)
    assert [episode.rows for episode in find_episodes([tmp_path])] == [2]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_recording_wrapper_passes_check_env(tmp_path):
    with offmap.Recorded(gym.make("CartPole-v1"), tmp_path) as env:
        check_env(env, skip_render_check=True)
    assert find_episodes([tmp_path])[0].actions == Actions("discrete", (0,), (1,))


@pytest.mark.parametrize(
    "variant",
    [
        {"image": CLEAN["image"].transpose(0, 3, 1, 2)},
        {"image": CLEAN["image"].astype(np.float64), "action": CLEAN["action"].astype(np.float64)},
        {"image": np.asfortranarray(CLEAN["image"])},
        {"image": None, "pixels": CLEAN["image"]},
        {"action": np.eye(3)[CLEAN["action"]] * [[0], [1], [1], [1], [1]]},
        {"action": np.array([np.nan, 2, 1, 1, 0])[:, None]},
        {"extra": np.zeros(5), "note": "text", "config": np.array({"a": 1}), "is_first": np.zeros(5, bool)},
    ],
)
def test_other_ways_of_saving_give_the_clean_steps(tmp_path, variant):
    (expected,) = steps_of(saved(tmp_path))
    (found,) = steps_of(saved(tmp_path, **variant))
    assert found.tobytes() == expected.tobytes()


class Explosive:
    def __reduce__(self):
        return Path.touch, (Path("exploded"),)


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ({"image": np.zeros((5, 84, 84, 1), np.uint8)}, '"image" is 84x84x1, but model m takes 16x20x3 or 8x10x3'),
        ({"image": CLEAN["image"] / 255}, "float64 from 0 to 1"),
        ({"image": CLEAN["image"][:4]}, '"image" has 4 rows, but "action" has 5'),
        ({"image": np.array([Explosive()] * 5)}, "pickled"),
        ({"action": np.array([Explosive()] * 5)}, "pickled"),
        ({"action": None}, 'no "action"'),
        ({"action": np.array([0, 1, 3, 0, 0])}, "in row 2, the action 3 is out of range"),
        ({"action": np.array([0, 1, 0.5, 0, 0])}, "in row 2, the action 0.5 is out of range"),
        ({"action": np.full((5, 3), 0.3)}, "not one-hot"),
        ({"format_version": 2}, "episode format 2"),
    ],
)
def test_unusable_files_are_named_with_the_cause(tmp_path, monkeypatch, variant, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message) as refusal:
        steps_of(saved(tmp_path, **variant))
    assert "e.npz" in str(refusal.value)
    assert not Path("exploded").exists()


@given(st.data())
def test_a_damaged_file_is_refused_or_read_unharmed(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "damaged.npz"
    np.savez_compressed(path, **CLEAN)
    (expected,) = steps_of(path)
    content = bytearray(path.read_bytes())
    place = data.draw(st.integers(0, 200) | st.integers(len(content) - 300, len(content) - 1))
    content[place] ^= data.draw(st.integers(1, 255))
    path.write_bytes(content[:place] if data.draw(st.booleans()) else content)
    try:
        (found,) = steps_of(path)
    except InputError as error:
        assert "damaged.npz" in str(error)
    else:
        assert found.tobytes() == expected.tobytes()


def test_is_first_splits_a_file(tmp_path):
    episodes = steps_of(saved(tmp_path, is_first=np.array([1, 0, 0, 1, 0], bool)))
    assert [steps["action"][:, 0].tolist() for steps in episodes] == [[0, 2, 1], [0, 0]]


def test_a_large_file_is_streamed(tmp_path):
    rows = 8000
    image = np.broadcast_to(np.arange(rows, dtype=np.uint8)[:, None, None, None], (rows, 64, 64, 3))
    np.savez_compressed(tmp_path / "large.npz", image=image, action=np.zeros(rows, int))
    (episode,) = find_episodes([tmp_path])
    tracemalloc.start()
    corners = [int(pixel) for piece in episode.read(["image"]) for pixel in piece["image"][:, 0, 0, 0]]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert corners == [row % 256 for row in range(rows)]
    assert peak < image.nbytes / 10


def test_images_shrink_by_averaging():
    image = np.zeros((16, 20, 3), np.uint8)
    image[0, :2] = 200
    assert SPACES.pack(image, None)["observation"]["image"][0, 0, :2, 0].tolist() == [100, 0]


def test_a_recorded_episode_is_on_disk_when_it_ends(tmp_path):
    env = offmap.Recorded(ToyEnv(1), tmp_path)
    env.reset()
    env.step(0)
    env.reset()
    assert len(find_episodes([tmp_path])) == 1
    env.close()
    assert len(find_episodes([tmp_path])) == 1
