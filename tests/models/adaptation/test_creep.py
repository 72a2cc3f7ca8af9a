import numpy as np
import pytest

from offmap_models.adaptation.creep import find_creep

FEATURES = ["base", "base", "elbow", "elbow", None]


def fleet(seed, days=5, change=lambda agent, day: 1.0):
    """Eight agents that differ, and whose every statistic drifts by about 5% from day to day."""
    rng = np.random.default_rng(seed)
    agent, day, _ = (each.ravel() for each in np.indices((8, days, 50)))
    levels = 0.3 * rng.lognormal(0, 0.2, (8, 1, 5)) * rng.lognormal(0, 0.05, (8, days, 5))
    peaks = levels[agent, day] * rng.lognormal(0, 0.2, (len(day), 5))
    peaks[:, 3] *= change(agent, day)
    return [f"arm-{each}" for each in agent], 86_400.0 * (20_000 + day), peaks, FEATURES


@pytest.mark.parametrize("seed", range(5))
def test_only_a_joint_whose_errors_grow_from_day_to_day_is_named(seed):
    assert find_creep(*fleet(seed)) == []
    assert find_creep(*fleet(seed, change=lambda agent, day: 1 + 2 * ((agent == 3) & (day == 2)))) == []
    [creep] = find_creep(*fleet(seed, change=lambda agent, day: 1.25 ** (day * (agent == 3))))
    assert (creep.agent, creep.feature, creep.days[0], len(creep.days)) == ("arm-3", "elbow", "2024-10-04", 5)
    assert creep.levels[-1] == pytest.approx(1.25**4, rel=0.3)


def test_wear_that_began_lately_is_named_but_growth_far_below_the_limit_is_not():
    agents, times, ratios, features = fleet(0, 14, lambda agent, day: 1.3 ** (np.maximum(day - 10, 0) * (agent == 3)))
    [creep] = find_creep(agents, times, ratios, features)
    assert (creep.agent, creep.feature) == ("arm-3", "elbow") and len(creep.days) < 10
    assert find_creep(agents, times, ratios / 10, features) == []


@pytest.mark.parametrize("seed", range(5))
def test_a_change_that_came_in_one_day_is_no_creep(seed):
    for first in (3, 4):
        assert (
            find_creep(*fleet(seed, change=lambda agent, day, first=first: 1 + 2 * ((agent == 3) & (day >= first))))
            == []
        )


def test_a_joint_is_still_named_once_its_halts_cut_its_episodes_short():
    levels = np.array([1, 1.6, 2.5, 6, 4.5])
    [creep] = find_creep(*fleet(0, change=lambda agent, day: np.where(agent == 3, levels[day], 1)))
    assert (creep.agent, creep.days[-1]) == ("arm-3", "2024-10-08")


@pytest.mark.parametrize("days", [4, 5])
def test_fast_wear_stays_named_while_most_of_its_episodes_are_halted(days):
    def named(levels):
        agents, times, ratios, features = fleet(0, days, lambda agent, day: np.where(agent == 3, levels[day], 1))
        # The earlier a halt comes, the lower the other peaks of its episode stay.
        worn = np.array(agents) == "arm-3"
        ratios[worn, :2] /= np.maximum(ratios[worn, 3:4], 1) ** 2
        return [(creep.agent, creep.feature) for creep in find_creep(agents, times, ratios, features)]

    assert named(np.array([1, 1.4, 3.3, 5, 7])) == [("arm-3", "elbow")]
    assert named(np.array([1, 1, 4, 4, 4])) == []


def test_two_days_or_none_show_nothing():
    assert find_creep(*fleet(0, 2, lambda agent, day: 3.0**day)) == []
    assert find_creep([], np.zeros(0), np.zeros((0, 5)), FEATURES) == []
