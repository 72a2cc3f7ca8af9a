"""The quick ways for a single step give what the general ones give."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from offmap.errors import InputError
from offmap.spaces import Actions, Key, Spaces

ACTIONS = [
    Actions("continuous", (-1, 0), (1, 3)),
    Actions("discrete", (0,), (3,)),
    Actions("continuous", (0,), (1,), False),
]
VECTOR, LONG = Key("vector", (3,)), Key("vector", (200,))
KEYS = [
    {"state": VECTOR},
    {"long": LONG},
    {"a": VECTOR, "b": Key("vector", (1,))},
    {"image": Key("image", (8, 8, 3)), "mode": Key("discrete", (), classes=3)},
    {"depth": Key("image", (8, 8, 1), content="depth", limits=(0, 4))},
]
SPACES = st.builds(Spaces, st.sampled_from(KEYS), st.sampled_from(ACTIONS), st.sampled_from([None, 30.0]))
ODD = [0.5, -1.00005, 3.1, 1e39, -1e300, np.inf, np.nan]


def value(rng, shape):
    """Mostly right, in one of the types and layouts that programs have."""
    shape = shape if rng.random() < 0.9 else (*shape, rng.integers(1, 3))
    array = rng.integers(0, 2, shape).astype(float)
    if rng.random() < 0.3:
        array.flat[-1] = rng.choice(ODD)
    with np.errstate(all="ignore"):
        array = array.astype(rng.choice(["f4", "f8", ">f4", "f2", "i8", "u1", "u1", "?"]), order=rng.choice(["C", "F"]))
    return array.tolist() if rng.random() < 0.1 else array[()]


def outcome(pack):
    try:
        return pack()
    except InputError as error:
        return str(error)


@settings(max_examples=600)
@given(SPACES, st.integers(0, 10**6), st.sampled_from([0, 0, 2]), st.sampled_from([None, 1.5, 1.5, 2, "noon"]))
def test_a_single_step_is_packed_and_checked_like_any_other(spaces, seed, h_size, time):
    rng = np.random.default_rng(seed)
    observation = {name: value(rng, key.shape) for name, key in spaces.observations.items()}
    if len(observation) == 1 and rng.random() < 0.5:
        [observation] = observation.values()
    action, h = value(rng, (len(spaces.actions.low),)), value(rng, (2,)) if h_size else None

    packed = outcome(lambda: spaces.pack_bytes(observation, action, h, time, h_size))

    assert packed == outcome(lambda: spaces.pack(observation, action, h, time=time, h_size=h_size).tobytes())
    if isinstance(packed, bytes):
        twice = np.frombuffer(2 * packed, spaces.dtype(h_size))
        assert spaces.valid(twice[:1], np.zeros(1, bool)) == spaces.valid(twice, np.zeros(2, bool))[0]
        assert spaces.actions.contains_one(twice["action"][0].tolist()) == spaces.actions.contains(twice["action"])[0]
