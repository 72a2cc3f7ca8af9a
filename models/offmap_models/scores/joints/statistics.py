"""One step of each feature's predictions, and of the statistics of their errors."""

import math

from offmap_models.common.compiled import Floats1, Floats2, Floats3, Ints3, Rows, View2, compiled

STATISTICS = ("jump", "shake", "push", "drift", "offset", "lag", "stuck", "unanswered")
AVERAGED_SPANS = (10, 2, 5, 5, 12)
"""Of the statistics from shake to lag. The factors bring their nominal peaks near 3."""
_FACTORS = (4, 2, 2, 2, 4)
_LARGEST_SHAKE = 4
TRAVEL_SPAN, _TRAVEL_UNITS = 90, 20
"""Travel is forgotten over this many steps, and counts in twentieths of a feature's spread."""
ANSWER = 0.15
"""A command goes unanswered while the reading moves less than this share of what was asked."""
_QUIET = 1.5
_FADING = 4
# While the averages settle, errors count for this little: only a reading that is many spreads off can halt.
_GROSS = 0.002

# What is remembered of each feature, besides its history: the five averaged statistics; the travel that was asked
# while it was stuck, and while it did not answer; its asked and its real move lately; its signed one-step error on
# average; where its command led; and for how many steps it has repeated, not answered, and departed.
_STUCK, _UNANSWERED, _WANTED, _MADE, SIGNED, _FOLLOWED, AGES = range(5, 12)
MEMORY = 14


@compiled
def predict(
    own: Floats3,
    shared: Floats2,
    speeds: Floats3,
    unrest: Floats2,
    first_average: int,
    of_own: Floats3,
    of_shared: Floats3,
    picks: Ints3,
    intercepts: Floats2,
    of_sizes: Floats3,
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
                size[f] += scale[-1, f] * abs(move[f] - start)


@compiled
def standardise(moves: Floats2, expected: Floats3, sizes: Floats3, has_level: Floats1, errors: Floats3) -> None:
    """The one-step errors lose what a late or early sample explains: then every moving joint is off by the same share
    of its move. Each joint's share is estimated from the others, so that its own fault cannot excuse it.
    """
    for agent in range(len(moves)):
        products, squares = 0.0, 0.0
        for f in range(len(has_level)):
            for horizon in range(4):
                errors[agent, horizon, f] = (moves[agent, f] - expected[agent, horizon, f]) / sizes[agent, horizon, f]
            errors[agent, 3, f] *= has_level[f]
            speed = expected[agent, 0, f] / sizes[agent, 0, f]
            products, squares = products + speed * errors[agent, 0, f], squares + speed * speed
        for f in range(len(has_level)):
            speed, error = expected[agent, 0, f] / sizes[agent, 0, f], errors[agent, 0, f]
            excused = min(max((products - speed * error) / (squares - speed * speed + 4), -1.0), 3.0) * speed
            # Another joint's fault must not add to this one's error.
            left = (error - excused) / (1 + 0.15 * abs(excused))
            errors[agent, 0, f] = left if abs(left) < abs(error) else error


@compiled
def advance(
    state: Floats2,
    rows: Rows,
    moves: Floats2,
    short_averages: View2,
    recent_speeds: View2,
    expected: Floats3,
    sizes: Floats3,
    all_errors: Floats3,
    follows: Floats1,
    spreads: Floats1,
    gains: Floats1,
    short: float,
    settling: float,
    all_scores: Floats3,
) -> None:
    """Advances the memory at the end of `state`. `gains` are the five averages', the leads' and the travels'."""
    features, keep_lead, keep_travel = len(spreads), 1 - gains[5], 1 - gains[6]
    for agent in range(len(rows)):
        # The averages' made-up start fades, and so does the allowance for it.
        allowed = min(rows[agent] / (_FADING * settling), 1.0)
        for f in range(features):
            memory = state[agent, state.shape[1] - MEMORY * features + f :: features]
            move, errors, scores = moves[agent, f], all_errors[agent, :, f], all_scores[agent, :, f]
            # How far the feature should have moved in this step: by its command, or else by what the others did.
            if follows[f]:
                asked = expected[agent, 3, f] - memory[_FOLLOWED]
            else:
                surplus = expected[agent, 1, f] - short_averages[agent, f]
                asked = math.copysign(max(abs(surplus) - 2 * sizes[agent, 1, f], 0.0), surplus) / short
            memory[_FOLLOWED] = expected[agent, 3, f] - move
            if rows[agent] < settling:
                for k in range(MEMORY):
                    memory[k] = memory[k] if k == _FOLLOWED else 0
                for k in range(len(scores)):
                    scores[k] = 0
                if rows[agent]:
                    scores[0] = _GROSS * max(abs(errors[0]), abs(errors[1]), abs(errors[2]), abs(errors[3]))
                continue

            memory[_WANTED] = wanted = keep_lead * (memory[_WANTED] + asked)
            memory[_MADE] = made = keep_lead * (memory[_MADE] + move)
            repeats, unanswered = move == 0, abs(made) < ANSWER * abs(wanted)
            # A reading that stops dead at speed is stuck even where no command says so.
            memory[_STUCK] = (keep_travel * memory[_STUCK] + abs(asked) + recent_speeds[agent, f]) * repeats
            memory[_UNANSWERED] = (keep_travel * memory[_UNANSWERED] + abs(asked)) * unanswered
            # The averages take a few steps to show a stop, which began when the move itself fell short.
            going_on = repeats, unanswered or abs(move) < ANSWER * abs(asked), abs(errors[2]) > _QUIET
            for k in range(3):
                memory[AGES + k] = (memory[AGES + k] + 1) * going_on[k]

            shake = min(abs(errors[0]), _LARGEST_SHAKE)
            behind = -errors[2] * math.tanh(wanted / (0.02 * spreads[f])) if follows[f] else 0.0
            memory[SIGNED] += gains[0] * (math.copysign(shake, errors[0]) - memory[SIGNED])
            scores[0] = abs(errors[0]) * allowed
            for k in range(5):
                memory[k] += gains[k] * ((shake if k == 0 else behind if k == 4 else errors[k]) - memory[k])
                scores[1 + k] = (max(memory[k], 0) if k == 4 else abs(memory[k])) * _FACTORS[k] * allowed
            scores[6] = memory[_STUCK] * _TRAVEL_UNITS / spreads[f] * allowed
            scores[7] = memory[_UNANSWERED] * _TRAVEL_UNITS / spreads[f] * allowed * follows[f]
