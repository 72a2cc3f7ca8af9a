"""Each feature's statistics: how they accumulate, and what the rule is told of them."""

from typing import NamedTuple

import numpy as np

from offmap.spaces import Spaces
from offmap_models.detection.accumulators import Accumulator
from offmap_models.detection.spec import ANOTHER_DAY, ScoreSpec
from offmap_models.scores.features import ONE_REPEAT, feature_keys, feature_names
from offmap_models.scores.joints.errors import EXCUSED, SLOW_LAG
from offmap_models.scores.joints.history import gains
from offmap_models.scores.source import Fit


class Statistic(NamedTuple):
    """`span` is in steps at 30 Hz, and `factor` brings nominal peaks near 3. `slack` is as in `ScoreSpec`."""

    name: str
    finding: str
    span: int
    factor: float
    slack: float

    def accumulator(self, rate: float | None) -> Accumulator:
        gain = float(gains(rate, self.span)[0])
        if self.name in ("stuck", "unanswered"):
            return Accumulator(self.name, keep=1 - gain)
        return Accumulator.averaging(self.name, gain, self.factor, one_sided=self.finding == "lag")


_STATISTICS = (
    Statistic("jump", "jump", 0, 1, 2),
    Statistic("shake", "shaking", 10, 4, 3),
    Statistic("push", "bias", 2, 2, 3),
    Statistic("drift", "bias", 5, 2, 3),
    Statistic("offset", "bias", 5, 2, 3),
    Statistic("lag", "lag", 12, 4, 3),
    Statistic("stuck", "stuck", 90, 1, 1),
    Statistic("unanswered", "unanswered", 90, 1, 1),
    Statistic("slow_lag", "lag", 240, 12, 3),
)
# A robot that its logs predict almost exactly gets no lower limit.
_LEAST_LIMIT = 3.0
# More slack for a reading of which the logs show little, and for errors that have long tails or change with the day.
_UNKNOWN, _LOOSE = 10, 2


def statistics_of(fitted: Fit) -> tuple[Statistic, ...]:
    return _STATISTICS[: max(int(fitted["statistics"]), SLOW_LAG)]


def specs_of(spaces: Spaces, fitted: Fit) -> tuple[ScoreSpec, ...]:
    names, keys, follows = feature_names(spaces), feature_keys(spaces), fitted["command"] >= 0
    idle, coarse = (fitted.get(name, np.zeros(len(names), bool)) for name in ("idle", "coarse"))
    # No other joint tells how a gripper will meet or leave its object.
    grips = fitted.get("grips", np.zeros((2, len(names))))[0] != 0
    like_the_others = follows & ~grips & (follows.sum() > 2) & ("usual_error" in fitted)
    # Such a reading is only watched for gross faults here, or its contacts would set the network's limits.
    left_to_a_network = ~follows & bool(fitted.get("beside_dynamics", False))

    def spec(number: int, name: str, slack: float, f: int) -> ScoreSpec:
        # Where other joints tell of the day, half of the margin is enough.
        told = number in EXCUSED and like_the_others[f]
        loose = coarse[f] or (name in ("drift", "offset", "lag") and not told)
        slack *= (_UNKNOWN if idle[f] or left_to_a_network[f] else 1) * (_LOOSE if loose else 1)
        # Each statistic costs budget. With a command, `drift` sees what `push` does.
        needed = name != "push" if follows[f] else name in ("jump", "stuck") or not left_to_a_network[f]
        return ScoreSpec(
            f"joints.{names[f]}.{name}",
            keys[f],
            names[f],
            statistic=name,
            floor=min(ONE_REPEAT, 2.5 * float(fitted["most_travel"])) if name == "stuck" else _LEAST_LIMIT,
            slack=slack,
            group="coarse" if coarse[f] else "",
            margin=(1 + ANOTHER_DAY) / 2 if told else ANOTHER_DAY,
            may_halt=needed,
        )

    return tuple(
        spec(n, each.name, each.slack, f) for n, each in enumerate(statistics_of(fitted)) for f in range(len(names))
    )
