import io

import numpy as np
import pytest
from PIL import Image

from offmap.errors import InputError, NotFinite
from offmap.spaces import Key
from offmap_models.logs.formats import find_episodes
from offmap_models.training.image_keys import image_key
from tests.cameras import SPACES, play

RNG = np.random.default_rng(0)


def key_for(folder, frame, **options):
    np.savez(folder / "episode.npz", view=np.stack([frame] * 3), action=np.zeros((3, 2), np.float32))
    return image_key(find_episodes([folder / "episode.npz"]), "view", **options)


def noise(*shape):
    return RNG.integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize(
    ("frame", "options", "content", "shape"),
    [
        (noise(480, 640, 3), {}, "camera", (128, 160, 3)),
        (noise(3, 360, 640), {}, "camera", (112, 192, 3)),
        (noise(200, 200), {}, "camera", (144, 144, 1)),
        (noise(480, 640, 3), {"encoder": False}, "camera", (64, 64, 3)),
        (noise(210, 160, 3) // 64 * 64, {}, None, (64, 64, 3)),
        (noise(64, 64, 3), {}, None, (64, 64, 3)),
        (noise(64, 64, 3), {"encoder": True}, "camera", (64, 64, 3)),
        (noise(480, 640, 1).astype(np.uint16) * 9, {}, "depth", (128, 160, 1)),
        (RNG.uniform(0.3, 2, (240, 320)).astype(np.float32), {}, "depth", (128, 160, 1)),
        (RNG.normal(size=(16, 16, 384)).astype(np.float32), {}, "features", (10, 10, 384)),
        (RNG.normal(size=(512, 7, 7)).astype(np.float16), {}, "features", (7, 7, 512)),
    ],
)
def test_each_kind_of_image_is_recognised_and_converts(tmp_path, frame, options, content, shape):
    key = key_for(tmp_path, frame, **options)
    assert (key.content, key.shape) == (content, shape)
    converted = key.convert(frame[None], "view", "the model")
    assert (converted.shape[1:], converted.dtype) == (shape, np.uint8)
    assert converted.std() > 1


def test_a_table_of_numbers_is_no_image(tmp_path):
    assert key_for(tmp_path, RNG.normal(size=(20, 30))) is None


def test_depth_with_no_return_is_zero_but_features_must_be_finite():
    values = np.array([np.nan, np.inf, 0.4, 9], np.float32).reshape(1, 2, 2, 1)
    depth = Key("image", (2, 2, 1), content="depth", limits=(0, 2))
    assert depth.convert(values, "depth", "the model").ravel().tolist() == [0, 0, 51, 255]
    with pytest.raises(NotFinite):
        Key("image", (2, 2, 1), content="features", limits=(0, 2)).convert(values, "seen", "the model")


def test_a_frame_may_be_given_as_a_jpeg_file():
    def packed(frame):
        return SPACES.pack({"joints": [0, 0], "top": frame}, None)["observation"]["top"][0]

    whole, small = io.BytesIO(), io.BytesIO()
    Image.fromarray(play(0, rows=1)[0][0]).save(whole, "JPEG")
    Image.new("RGB", (8, 6)).save(small, "JPEG")
    np.testing.assert_array_equal(packed(whole.getvalue()), np.asarray(Image.open(whole)))
    with pytest.raises(InputError, match="not a whole JPEG"):
        packed(whole.getvalue()[:900])
    with pytest.raises(InputError, match="6x8 pixels, but the model takes 64x80"):
        packed(small.getvalue())
