"""One step of each feature's predictions, and of the terms that its statistics accumulate."""

import math

from offmap_models.common.compiled import Flags3, Floats1, Floats2, Floats3, Ints3, Rows, View2, compiled

JUMP, SHAKE, PUSH, DRIFT, OFFSET, LAG, STUCK, UNANSWERED, SLOW_LAG, STATISTICS = range(10)
EXCUSED = SHAKE, DRIFT, OFFSET, LAG, UNANSWERED, SLOW_LAG
ANSWER = 0.15
"""A command goes unanswered while the reading moves less than this share of what was asked."""
_LARGEST_SHAKE = 4
_QUIET = 1.5
TRAVEL_UNITS = 20
"""Travel counts in twentieths of a feature's spread."""
# How much of the doubt excuses an error at each horizon. One joint's unfamiliar move also shakes the others.
_DOUBTS, _SHARED_DOUBT = (0.2, 0.5, 1.0, 1.0), 0.2
# However unfamiliar its command, a joint that does not move at all is at fault. That only takes longer to show.
_LEAST_TRUST = 0.3
# No joint's error counts for more, and the others' errors divide it by no more, or a whole robot could fail unseen.
_LARGEST_ERROR = _MOST_EXCUSED = 3.0

# What is remembered of each feature, after its accumulators: its asked and its real move lately; how far it has moved
# since it stopped; where its command led; and for how many steps it has repeated, stood still, and departed.
_WANTED, _MADE, _CREPT, _FOLLOWED, REPEATING, STILL, DEPARTED, MEMORY = range(8)


@compiled
def predict(
    own: Floats3,
    shared: Floats2,
    speeds: Floats3,
    unrest: Floats2,
    strains: Floats2,
    first_average: int,
    of_own: Floats3,
    of_shared: Floats3,
    picks: Ints3,
    intercepts: Floats2,
    of_sizes: Floats3,
    of_strains: Floats2,
    expected: Floats3,
    sizes: Floats3,
) -> None:
    """The move and the size of its error, [batch, horizons, features]. Weights are [horizons, inputs, features]."""
    features = own.shape[2]
    for agent in range(len(own)):
        for horizon in range(len(of_own)):
            move, size, scale = expected[agent, horizon], sizes[agent, horizon], of_sizes[horizon]
            for f in range(features):
                move[f], size[f] = intercepts[horizon, f], scale[0, f]
            for k in range(own.shape[1]):
                for f in range(features):
                    move[f] += of_own[horizon, k, f] * own[agent, k, f]
            for k in range(picks.shape[1]):
                for f in range(features):
                    move[f] += of_shared[horizon, k, f] * shared[agent, picks[horizon, k, f]]
            for k in range(len(scale) - 2):
                for f in range(features):
                    growing = speeds[agent, k, f] if k < speeds.shape[1] else unrest[agent, k - speeds.shape[1]]
                    size[f] += scale[1 + k, f] * growing
            for f in range(features):
                # The two middle horizons count from the reading's averages.
                start = own[agent, first_average + horizon - 1, f] if 1 <= horizon <= 2 else 0
                size[f] += scale[-1, f] * abs(move[f] - start) + of_strains[horizon, f] * strains[agent, f]


@compiled
def standardise(
    moves: Floats2,
    expected: Floats3,
    sizes: Floats3,
    doubts: Floats2,
    spreads: Floats1,
    has_level: Floats1,
    errors: Floats3,
    trust: Floats2,
) -> None:
    """The errors in units of their sizes, less what doubt excuses, and how far each prediction is trusted, up to 1.

    The one-step errors also lose what a late or early sample explains: then every moving joint is off by the same
    share of its move. Each joint's share is estimated from the others, so that its own fault cannot excuse it.
    """
    for agent in range(len(moves)):
        products, squares, mean_doubt = 0.0, 0.0, 0.0
        for f in range(len(has_level)):
            for horizon in range(4):
                errors[agent, horizon, f] = (moves[agent, f] - expected[agent, horizon, f]) / sizes[agent, horizon, f]
            errors[agent, 3, f] *= has_level[f]
            speed = expected[agent, 0, f] / sizes[agent, 0, f]
            products, squares = products + speed * errors[agent, 0, f], squares + speed * speed
            mean_doubt += min(doubts[agent, f] / spreads[f], 1.0) / len(has_level)
        for f in range(len(has_level)):
            speed, error = expected[agent, 0, f] / sizes[agent, 0, f], errors[agent, 0, f]
            excused = min(max((products - speed * error) / (squares - speed * speed + 4), -1.0), 3.0) * speed
            # Another joint's fault must not add to this one's error.
            left = (error - excused) / (1 + 0.15 * abs(excused))
            errors[agent, 0, f] = left if abs(left) < abs(error) else error
            doubt = doubts[agent, f] + _SHARED_DOUBT * mean_doubt * spreads[f]
            for horizon in range(4):
                error, excused = errors[agent, horizon, f], _DOUBTS[horizon] * doubt / sizes[agent, horizon, f]
                errors[agent, horizon, f] = error - min(max(error, -excused), excused)
            trust[agent, f] = _LEAST_TRUST + (1 - _LEAST_TRUST) / (1 + doubt / sizes[agent, 3, f])


@compiled
def terms_of(
    state: Floats2,
    start: int,
    rows: Rows,
    moves: Floats2,
    short_averages: View2,
    recent_speeds: View2,
    expected: Floats3,
    sizes: Floats3,
    all_errors: Floats3,
    trust: Floats2,
    follows: Floats1,
    spreads: Floats1,
    noise: Floats1,
    keep_lead: float,
    short: float,
    settling: float,
    most_travel: float,
    all_terms: Floats3,
    going_on: Flags3,
) -> None:
    """Each statistic's term, [batch, statistics, features]. Advances the memory that begins at `start` in `state`."""
    features = len(spreads)
    for agent in range(len(rows)):
        for f in range(features):
            memory = state[agent, start + f : start + MEMORY * features : features]
            move, errors, terms = moves[agent, f], all_errors[agent, :, f], all_terms[agent, :, f]
            # How far the feature should have moved in this step: by its command, or else by what the others did.
            if follows[f]:
                asked = expected[agent, 3, f] - memory[_FOLLOWED]
            else:
                surplus = expected[agent, 1, f] - short_averages[agent, f]
                asked = math.copysign(max(abs(surplus) - 2 * sizes[agent, 1, f], 0.0), surplus) / short
            going_on[agent, :, f] = settled = rows[agent] >= settling
            if not settled:
                memory[:], terms[:], going_on[agent, JUMP, f] = 0, 0, True
                terms[JUMP] = max(abs(errors[0]), abs(errors[1]), abs(errors[2]), abs(errors[3])) if rows[agent] else 0
            memory[_FOLLOWED] = expected[agent, 3, f] - move
            if not settled:
                continue

            memory[_WANTED] = wanted = keep_lead * (memory[_WANTED] + asked)
            memory[_MADE] = made = keep_lead * (memory[_MADE] + move)
            still = abs(memory[_CREPT] + move) <= noise[f]
            memory[_CREPT] = (memory[_CREPT] + move) * still
            for k, lasts in ((REPEATING, move == 0), (STILL, still), (DEPARTED, abs(errors[2]) > _QUIET)):
                memory[k] = (memory[k] + 1) * lasts

            terms[JUMP], terms[SHAKE] = errors[0], min(abs(errors[0]), _LARGEST_SHAKE)
            terms[PUSH], terms[DRIFT], terms[OFFSET] = errors[1], errors[2], errors[3]
            terms[LAG] = -errors[2] * math.tanh(wanted / (0.02 * spreads[f])) if follows[f] else 0.0
            terms[SLOW_LAG:] = terms[LAG]
            # Beyond a modest speed it is the time that counts, or every dead time would halt a faster task.
            most = most_travel * trust[agent, f] * spreads[f] / TRAVEL_UNITS
            # A reading that stops dead at speed is stuck even where no command says so.
            terms[STUCK], terms[UNANSWERED] = min(abs(asked) + recent_speeds[agent, f], most), min(abs(asked), most)
            going_on[agent, STUCK, f], going_on[agent, UNANSWERED, f] = move == 0, abs(made) < ANSWER * abs(wanted)


@compiled
def excuse(
    state: Floats2, start: int, rows: Rows, errors: View2, follows: Floats1, gain: float, usual: float, scores: Floats3
) -> None:
    """On another day, or in another task, all joints are off by more. So each is measured against the others.

    Advances each joint's average error, which begins at `start` in `state`. Sudden errors and repeats count in full.
    """
    others = max(follows.sum() - 1, 1)
    for agent in range(len(rows)):
        sizes, filled = state[agent, start : start + len(follows)], max(1 - (1 - gain) ** rows[agent], gain)
        for f in range(len(follows)):
            sizes[f] += gain * (min(abs(errors[agent, f]), _LARGEST_ERROR) * follows[f] * (rows[agent] > 0) - sizes[f])
        total = sizes.sum()
        for f in range(len(follows)):
            factor = min(max(follows[f] * (total - sizes[f]) / (others * filled * usual), 1.0), _MOST_EXCUSED)
            for statistic in EXCUSED:
                scores[agent, statistic, f] /= factor
