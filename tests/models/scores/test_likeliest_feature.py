import numpy as np
import pytest

from offmap.spaces import Actions, Key, Spaces
from offmap_models.scores.features import likeliest_feature

SPACES = Spaces({"state": Key("vector", (2,))}, Actions("discrete", (0,), (1,)))


@pytest.mark.parametrize(
    ("row", "repeat_rate", "blamed"),
    [(9, 0, ("repeats", "state[1]")), (9, 0.4, ("unexpected", "state[0]")), (0, 0, ("unexpected", "state[0]"))],
    ids=["it never repeats", "it often repeats", "at the reset, the last reading is only a placeholder"],
)
def test_a_repeated_reading_outranks_a_larger_error_only_if_it_is_unusual(row, repeat_rate, blamed):
    prediction = {"observed": np.array([[50.0, 0.0]]), "previous": np.zeros((1, 2))}
    finding = likeliest_feature(SPACES, np.ones(2), np.array([49, 1]), np.array([0, repeat_rate]), row, prediction)
    assert (finding.kind, finding.feature) == blamed
