"""Which episodes are fitted on, and which set the limits."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offmap_models.detection.budget import Budget, default_budget, shortfall
from offmap_models.training.failures import early_ends, failed
from offmap_models.training.splitting import FOLDS, folds, hold_out, part, unseen
from tests.servos import demonstration, demonstrations, logged


@given(st.lists(st.tuples(st.integers(1, 5000), st.integers(0, 1)), min_size=1, max_size=40))
def test_every_row_is_in_exactly_one_fold(runs):
    lengths, regimes = zip(*runs, strict=True)
    covered = [np.zeros(length, int) for length in lengths]
    for run, rows, fold in folds(lengths, regimes):
        covered[run][rows] += 1
        assert 0 <= fold < FOLDS
    assert all((each == 1).all() for each in covered)


def test_episodes_stay_whole_and_one_long_log_is_cut():
    assert [(piece.rows, piece.fold) for piece in folds([300] * 20, [0] * 20)] == [
        (slice(0, 300), n // 4) for n in range(20)
    ]
    assert [piece.fold for piece in folds([30_000], [0])] == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]


@given(st.lists(st.integers(30, 3000), min_size=4, max_size=300))
def test_the_default_budget_can_always_be_backed(lengths):
    budget = default_budget(lengths)
    assert shortfall(lengths, budget) is None
    assert len(lengths) < 99 or budget == Budget(0.01)


def test_a_network_trains_on_half_of_a_long_log_and_the_rest_stays_unseen():
    [log] = demonstrations([0], rows=5000)
    [trained], [held] = hold_out([log], Budget(None, 1e5))
    [rest] = unseen([log], {trained.identity})
    assert (trained.rows, held.rows, rest.identity) == (2500, 2500, held.identity)
    np.testing.assert_array_equal(next(rest.read(["state"]))["state"], demonstration(0, 5000)[0][2500:])


@given(st.integers(0, 29), st.integers(1, 30))
def test_a_part_reads_its_rows_however_the_log_is_read(start, count):
    log = logged("log", *demonstration(0, 60))
    in_sevens = replace(
        log, read=lambda names: ({"state": np.arange(first, min(first + 7, 60))} for first in range(0, 60, 7))
    )
    rows = np.concatenate([piece["state"] for piece in part(in_sevens, start, start + count).read(["state"])])
    assert rows.tolist() == list(range(start, start + count))


@pytest.mark.parametrize(("terminated", "bonus", "ends"), [(3, 0, [0, 1, 2]), (3, 10, []), (8, 0, [])])
def test_only_a_minority_that_ends_unrewarded_may_have_failed(terminated, bonus, ends):
    last = np.arange(50) == 49
    episodes = [
        logged(str(n), *demonstration(n, 50), is_terminal=last & (n < terminated), reward=1.0 + bonus * last)
        for n in range(10)
    ]
    assert early_ends(episodes) == ends


def test_endings_that_look_nominal_are_kept():
    assert failed([1, 4, 7], [6, 5.5, 3], usual=5) == [1, 4, 7]
    assert failed([1, 4, 7], [9, 4, 3], usual=5) == [1]
    assert failed([1, 4, 7], [6, 4, 3], usual=5) == []
