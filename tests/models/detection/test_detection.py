"""The halting rule, on simulated scores."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.signal import lfilter
from scipy.stats import betabinom

from offmap.errors import InputError
from offmap_models.detection import budget, sums
from offmap_models.detection.budget import Budget, episodes_needed
from offmap_models.detection.calibrated_rule import CalibratedRule
from offmap_models.detection.fitting import fit_rule
from offmap_models.detection.rules import choose_rule
from offmap_models.detection.surprise import Signals, fit_references
from offmap_models.detection.wording import budget_text
from offmap_models.diagnosis.blame import blame
from offmap_models.scores.latent import graph_specs
from offmap_models.scores.linear import LinearErrors, fit_law

CHANNELS = ("a", "b", "c")
SPECS = graph_specs(CHANNELS, ())


def fit_thresholds(episodes, budget, names=CHANNELS, **options):
    return fit_rule(episodes, budget, graph_specs(names, ["camera"]), **options).thresholds


def correlated(rng, episodes, rows):
    return np.exp(lfilter([0.44], [1, -0.9], rng.normal(size=(episodes, rows, 3)), axis=1))


def tied(rng, episodes, rows):
    """A few values, one channel constant, and rounding noise on top."""
    values = rng.choice([0.0, 1.0, 7.0], (episodes, rows, 3), p=[0.9, 0.095, 0.005]) * [1, 1, 0] + [0, 3, 2]
    return values * (1 + 1e-6 * rng.normal(size=values.shape))


def heavy_tailed(rng, episodes, rows):
    return rng.pareto(0.8, (episodes, rows, 3)) + rng.exponential(size=(episodes, 1, 3))


def fired(thresholds, episodes):
    """[episodes, rows], through the rule that runs live."""
    rule = CalibratedRule(SPECS, CHANNELS, thresholds)
    memory, fires = np.zeros((len(episodes), rule.memory_size)), []
    for row in range(episodes.shape[1]):
        memory, now = rule.update(memory, episodes[:, row], np.full(len(episodes), row))
        memory[now] = 0
        fires.append(now)
    return np.array(fires).T


@pytest.mark.parametrize(("scores", "lowest"), [(correlated, 0.02), (heavy_tailed, 0.02), (tied, 0)])
def test_the_false_halt_rate_holds_on_average_over_calibrations(scores, lowest):
    rng = np.random.default_rng(0)
    rates = [
        fired(fit_thresholds(scores(rng, 132, 30), Budget(0.05)), scores(rng, 200, 30)).any(1).mean() for _ in range(40)
    ]
    # The mean of 40 calibrations has a standard error of 0.004.
    assert lowest <= np.mean(rates) <= 0.05 + 0.012


@pytest.mark.parametrize("scores", [correlated, heavy_tailed, tied])
def test_one_calibration_passes_the_beta_binomial_test_and_sees_a_change(scores):
    rng = np.random.default_rng(1)
    thresholds = fit_thresholds(scores(rng, 400, 30), Budget(0.01))
    assert thresholds.blocks == 400
    assert 0 < thresholds.warning_level <= thresholds.threshold
    assert fired(thresholds, scores(rng, 1000, 30)).any(1).sum() <= betabinom.ppf(0.999, 1000, 4, 397)
    changed = scores(rng, 50, 30)
    changed[:, 10:, 2] += 1e9
    assert fired(thresholds, changed)[:, 10:13].any(1).all()


def test_a_deterministic_world_is_neither_halted_by_rounding_nor_blind():
    rng = np.random.default_rng(2)
    episode = rng.exponential(size=(1, 30, 3))
    thresholds = fit_thresholds(np.repeat(episode, 140, axis=0), Budget(0.01))
    assert not fired(thresholds, episode * (1 + 1e-5 * rng.normal(size=(200, 30, 3)))).any()
    episode[0, 12, 1] = 2 * episode.max()
    assert fired(thresholds, episode)[0].argmax() == 12


@pytest.mark.parametrize("scores", [correlated, lambda rng, *shape: rng.pareto(1.5, (*shape, 3))])
def test_a_budget_of_twice_the_calibration_stream_holds(scores):
    rng, steps = np.random.default_rng(3), 10_000
    runs = [fit_thresholds(scores(rng, 1, steps), Budget(None, 2 * steps)) for _ in range(5)]
    assert all(thresholds.estimated and "only show" in budget_text(thresholds) for thresholds in runs)
    halts = sum(fired(thresholds, scores(rng, 200, 1000)).sum() for thresholds in runs)
    assert 0.7 <= (5 * 200_000 / halts) / (2 * steps) <= 20


def test_one_odd_step_leaves_a_lasting_change_in_reach_under_a_budget_in_steps():
    rng = np.random.default_rng(5)
    episodes = list(rng.normal(0, 1, (2000, 15, 2)))
    episodes[7][9, 0] = 60
    fit = fit_rule(episodes, Budget(None, 6e5)).thresholds
    changed, nominal = (fit.statistics(rng.normal([0, shift], 1, (300, 15, 2))) for shift in (20, 0))
    assert all(path.max() > fit.threshold for path in changed)
    assert not any(path.max() > fit.threshold for path in nominal)


def test_the_interval_of_a_calibrations_own_rate():
    assert np.round(budget.rate_interval(300, 0.01), 3).tolist() == [0.002, 0.024]


@pytest.mark.parametrize("count", [4, 20, 60, 98])
def test_too_few_episodes_are_told_a_rate_that_works(count):
    episodes = correlated(np.random.default_rng(4), count, 40)
    with pytest.raises(InputError, match=f"needs 99 nominal episodes, but there are {count}") as refusal:
        fit_thresholds(episodes, Budget(0.01))
    allowed = float(str(refusal.value).split("--false-halt-rate ")[1].split(",")[0])
    assert not fit_thresholds(episodes, Budget(allowed)).estimated


@given(st.floats(0.002, 0.2))
def test_the_episodes_said_to_be_needed_are_enough_and_no_more(rate):
    def spare(count):
        return count - budget.rank(count, rate)

    assert spare(episodes_needed(rate)) >= 0 > spare(episodes_needed(rate) - 1)


@given(arrays(float, (20, 2, 3), elements=st.floats(-5, 30)))
def test_the_closed_form_is_the_recursion(signals):
    kinds = [sums.ONE_STEP, sums.CUSUM, sums.level(8), sums.level(64, -1)]
    memory, advance = np.zeros((4, 3)), sums.Recursion(kinds)
    for row, expected in zip(signals, sums.paths(kinds, signals), strict=True):
        memory = advance(memory, row)
        np.testing.assert_allclose(memory, expected, atol=1e-9)


def test_the_sums_literal_values():
    signals = np.array([[1.0, 4, 5, 0, 9], [2, 2, -3, 0, 0]]).T[..., None]
    found = sums.paths([sums.ONE_STEP, sums.CUSUM, sums.level(2), sums.level(2, -1)], signals)[..., 0].T
    halved = [1, 1.5, -0.75, -0.375, -0.1875]
    assert found.tolist() == [[0, 1, 2, 0, 6], [0, 1, 3, 0, 6], halved, [-value for value in halved]]


def test_long_nominal_runs_in_one_channel_do_not_slow_another():
    rng = np.random.default_rng(8)
    episodes = 1 + rng.random((200, 100, 3))
    episodes[..., 0] = np.exp(lfilter([0.14], [1, -0.99], rng.normal(size=(200, 100))))
    thresholds = fit_thresholds(episodes[:140], Budget(0.01))
    episodes[140:, 50:, 1] += 3
    assert fired(thresholds, episodes[140:])[:, 50].mean() > 0.95


def test_a_lasting_shift_within_the_nominal_range_is_caught_and_described():
    rng = np.random.default_rng(9)
    episodes = np.exp(rng.normal(size=(160, 200, 3)))
    episodes[140:, 20:, 2] *= 2.5
    thresholds = fit_thresholds(episodes[:140], Budget(0.01))
    assert fired(thresholds, episodes[140:]).any(1).all()
    assert fired(fit_thresholds(episodes[:140], Budget(0.01), averages=False), episodes[140:]).any(1).mean() < 0.5
    rule = CalibratedRule(SPECS, CHANNELS, thresholds)
    memory = np.zeros((1, rule.memory_size))
    for row, scores in enumerate(episodes[-1]):
        memory, _ = rule.update(memory, scores[None], np.array([row]))
    channel, finding, is_error = blame(rule, memory[0], dict(zip(CHANNELS, scores, strict=True)), row)
    assert (channel, is_error) == ("c", True) and finding.startswith("has averaged 2")


def test_short_episodes_get_no_average_that_would_measure_their_length():
    rng = np.random.default_rng(10)
    spans = [
        [each.span for each in fit_thresholds(correlated(rng, 20, rows), Budget(0.1)).sums if each.signal == "level"]
        for rows in (15, 100, 200)
    ]
    assert spans == [[], [8], [8, 64]]


def test_a_short_stream_gets_no_slow_average():
    rng = np.random.default_rng(12)
    counts = [len(fit_thresholds(correlated(rng, 1, rows), Budget(None, 6e4)).sums) for rows in (3000, 15_000)]
    assert counts == [3, 4]


def test_what_cannot_be_drawn_is_blamed_before_a_prediction_that_it_can_spoil():
    names = ("camera.prior_local", "camera.post_worst", "features.linear_worst")
    specs = (*graph_specs(names[:2], ["camera"]), *LinearErrors.specs)
    rule = CalibratedRule(specs, names, fit_thresholds(correlated(np.random.default_rng(13), 40, 10), Budget(0.1)))
    blamed = []
    for scores in np.array([[[1e9, 1e5, 1]], [[1e9, 1, 1]], [[1, 1e5, 1e9]]]):
        memory, [statistic], *_ = rule.advance(np.zeros((1, rule.memory_size)), scores, np.array([7]))
        channel, finding, _ = blame(rule, memory[0], dict(zip(names, scores[0], strict=True)), 7)
        blamed.append(channel)
        assert f"(cusum {statistic:.1f}," in finding
    assert blamed == ["camera.post_worst", "camera.prior_local", "features.linear_worst"]


def test_scores_may_be_negative_or_zero():
    rng = np.random.default_rng(11)
    episodes = rng.normal(size=(340, 200, 3)) * [1, 1, 0] + [-50, 0, 0]
    thresholds = fit_thresholds(episodes[:140], Budget(0.01))
    assert np.isfinite(thresholds.weights).all()
    assert fired(thresholds, episodes[140:]).any(1).sum() <= betabinom.ppf(0.999, 200, 1, 140)


def test_surprise_is_minus_log_p_with_a_logarithmic_tail():
    values = np.linspace(0, 1, 100_001)[:, None]
    surprise = Signals(fit_references(values, np.full(len(values), 9)))
    found = surprise(np.array([[0.5], [0.9], [2.0]]), np.full(3, 9))[:, 0, 0]
    assert found == pytest.approx([math.log(2), math.log(10), math.log(100) + 2 * math.log(1 + 1.008 / 0.01)], abs=0.05)
    unseen_phase = surprise(np.array([[1.0], [3.0], [1e6]]), np.array([0, 1, 1]))[:, 0, 0]
    assert unseen_phase == pytest.approx([0, 2 * math.log(2), 2 * math.log(5e5)], abs=0.01)


def test_the_first_row_has_its_own_reference():
    episodes = np.random.default_rng(5).exponential(size=(400, 20, 3))
    episodes[:, 0] += 1000
    thresholds = fit_thresholds(episodes, Budget(0.01))
    episodes[0, 7] = 1000
    assert np.flatnonzero(fired(thresholds, episodes[:1])).tolist() == [7]


def test_the_papers_rules():
    names, scores = ("kl", "kl_bound", "pp_mare"), np.array([[5, 1, 9], [5, 1, 0], [1, 1, 2.6]])
    for rule, expected in [("kl-bound", [False, True, False]), ("pp-mare:2.5", [False, False, True])]:
        assert choose_rule(rule, names, None).update(np.zeros((3, 0)), scores, np.arange(3))[1].tolist() == expected
    assert choose_rule(None, names, None) is None


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("kl-bound", "no latent"),
        ("pp-mare", "positive"),
        ("pp-mare:nan", "positive"),
        ("cusum", "calibrate"),
        ("x", "unk"),
    ],
)
def test_unusable_rules_are_refused(rule, message):
    with pytest.raises(InputError, match=message):
        choose_rule(rule, ("pp_mare",), None)


def test_rare_limit_stops_do_not_blur_the_linear_law():
    rng = np.random.default_rng(6)
    previous, action = rng.normal(size=(5000, 2)) * [1, 0] + [0, 4], rng.normal(size=(5000, 1))
    observed = np.clip(previous + action * [0.5, 0], -3, 4)
    weights, scales = fit_law(observed, previous, action, np.zeros(2))
    np.testing.assert_allclose(weights, [[0, 0], [0, 0], [0.5, 0], [0, 0]], atol=1e-4)
    assert 0 < scales[1] < 1e-3 and scales[0] == pytest.approx(0.002 * observed[:, 0].std(), rel=0.05)


def test_the_best_patch_halts_nobody_below_the_rounding_of_a_pixel():
    names, rng = ("camera.post_least", "kl", "camera.post_mean"), np.random.default_rng(14)
    episodes = 0.045 + 1e-3 * rng.random((140, 200, 3))
    thresholds = fit_thresholds(episodes, Budget(0.01), names)
    assert len(thresholds.sums) == 4
    changed = np.full((5, 200, 3), 0.0455)
    changed[:4, 50:, 0] = np.array([0, 0.05, 0.49, 2])[:, None]
    changed[4, 50:, 2] = 0.09
    assert fired(thresholds, changed).any(1).tolist() == [False, False, False, True, True]


@pytest.mark.parametrize(("worst", "blamed"), [(9, "camera.post_least"), (99, "camera.post_worst")])
def test_the_whole_picture_is_blamed_only_if_it_is_off_all_over(worst, blamed):
    names, rng = ("camera.post_least", "camera.post_worst"), np.random.default_rng(15)
    nominal = rng.random((40, 10, 2)) * [0.01, 2]
    thresholds = fit_thresholds(nominal, Budget(0.1), names)
    rule, scores = CalibratedRule(graph_specs(names, ["camera"]), names, thresholds), np.array([5, worst])
    both_fired = np.full(rule.memory_size, 1e3) * np.resize([1e3, 1], rule.memory_size)
    assert blame(rule, both_fired, dict(zip(names, scores, strict=True)), 7).channel == blamed


def test_a_loop_that_never_resets_keeps_its_sensitivity():
    rng = np.random.default_rng(18)
    thresholds, episode = fit_thresholds(correlated(rng, 200, 50), Budget(0.02)), correlated(rng, 1, 20)[0]
    rule, memory = CalibratedRule(SPECS, CHANNELS, thresholds), np.ones((20, len(thresholds.limits)))
    early, late = (rule.advance(memory, episode, np.full(20, row)).ratios for row in (10, 100_000))
    assert np.array_equal(early, late)


def test_a_pause_is_nominal():
    episodes = np.exp(np.random.default_rng(19).normal(size=(160, 300, 3)))
    episodes[140:, 100:250] = 0
    assert not fired(fit_thresholds(episodes[:140], Budget(0.01)), episodes[140:])[:, 100:250].any()
