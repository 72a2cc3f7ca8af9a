"""What one step says about each fault, and the running sums of that. `worlds.dynamics.model` describes the signals
and matches that it starts from. They are [batch, regimes, faults], and end with each feature's push.
"""

import math

from offmap_models.common.compiled import Flags1, Floats1, Floats2, Floats3, Ints1, Rows, View2, View3, compiled

MOTOR_SHARES = (-1.0, 0.0, 0.2, 0.35, 0.5, 0.6, 0.7, 0.8, 0.9, 1.15, 1.4)
ERROR_FACTORS = (1.5, 2.5, 5.0, 15.0)
"""The hypothesis that all errors are this many times larger competes with the faults, and wins where none fits."""
# Of the Student's t that all of a step's errors share. A contact that the model missed makes them all large at once.
_FREEDOM = 4.0
# No single step may fill an average: missed contacts give nominal errors heavy tails.
LARGEST_WEIGHT = LARGEST_MATCH = 6.0
# A robot at rest repeats one small error, which is no new evidence. Below this activity a step counts for less.
_RESTING = 0.2
_MISFIT_KEEP = 0.995
# In nats. A bias's size is fitted to the very step that proposes it, which this makes up for.
_COST_OF_A_SIZE = 3.0


@compiled
def weigh(
    signals: View3,
    matches: View3,
    observed: View2,
    previous: View2,
    activity: View2,
    usual_signals: Floats2,
    never_rests: Floats2,
    all_terms: Floats3,
    misfits: Floats2,
) -> None:
    """What the step adds to each average, and its negative log-likelihood less a constant.

    The terms are each fault's match, which counts for more where the fault would show more clearly than usual; each
    feature's error against the others', twice; its error if it repeats; and the mean error, twice.
    """
    faults, features = signals.shape[2], observed.shape[1]
    pushes = faults - features
    for agent in range(len(signals)):
        awake = min(activity[agent, 0] / _RESTING, 1.0)
        for regime in range(signals.shape[1]):
            signal, match, terms = signals[agent, regime], matches[agent, regime], all_terms[agent, regime]
            energy, size, log_scales = 0.0, 0.0, 0.0
            for f in range(features):
                square = float(match[pushes + f]) ** 2
                energy += square
                size += math.log1p(square) / features
                log_scales -= math.log(signal[pushes + f])
                repeats = observed[agent, f] == previous[agent, f]
                terms[faults + 2 * features + f] = math.log1p(square) * never_rests[regime, f] if repeats else 0
            terms[-2], terms[-1] = size, size
            misfits[agent, regime] = (_FREEDOM + features) / 2 * math.log(_FREEDOM + energy) + log_scales
            for fault in range(faults):
                # The size of the errors across this match, as a multiple of their nominal size.
                across = (_FREEDOM + max(energy - match[fault] ** 2, 0.0)) / (_FREEDOM + features - 1)
                relative = match[fault] / math.sqrt(max(across, 1.0))
                weight = min(signal[fault] / usual_signals[regime, fault], LARGEST_WEIGHT)
                terms[fault] = min(max(relative, -LARGEST_MATCH), LARGEST_MATCH) * weight * awake
                if fault >= pushes:
                    terms[fault + features] = terms[fault + 2 * features] = math.log1p(relative**2)


@compiled
def average(
    states: Floats3,
    rows: Rows,
    terms: Floats3,
    misfits: Floats2,
    means: Floats2,
    scales: Floats2,
    rates: Floats1,
    signed: Flags1,
    score_of: Ints1,
    by_regime: Floats3,
    scores: Floats2,
) -> None:
    """Advances the averages at the start of each regime's state, and the slow sum of its misfit at the end.

    The scores are those of the regime whose largest score is lowest: a step is strange only if it is so in all.
    """
    for agent in range(len(rows)):
        begun, lowest = rows[agent] > 0, math.inf
        for regime in range(len(means)):
            state, own, largest, total = states[agent, regime], by_regime[agent, regime], 0.0, 0.0
            own[:] = 0
            for i in range(len(rates)):
                state[i] += rates[i] * ((terms[agent, regime, i] - means[regime, i]) * begun - state[i])
                standard = (abs(state[i]) if signed[i] else state[i]) / scales[regime, i]
                own[score_of[i]], largest = max(own[score_of[i]], standard), max(largest, standard)
                total += standard
            state[-1] = _MISFIT_KEEP * state[-1] + misfits[agent, regime] * begun
            if not regime or largest < lowest:
                lowest = largest
                for i in range(len(own)):
                    # `max` skips a NaN, which must still make the step invalid.
                    scores[agent, i] = own[i] if math.isfinite(total) else math.nan


@compiled
def sum_hypotheses(states: Floats3, start: int, signals: View3, matches: View3, motors: int, features: int) -> None:
    """Advances the memory that `Hypotheses` describes, which begins at `start` in each regime's state."""
    pushes = signals.shape[2] - features
    delays = motors * len(MOTOR_SHARES)
    sizes = delays + pushes - features - motors
    biases = sizes + len(ERROR_FACTORS)
    count, power = biases + features, (_FREEDOM + features) / 2
    for agent in range(len(states)):
        for regime in range(states.shape[1]):
            signal, match, memory = signals[agent, regime], matches[agent, regime], states[agent, regime, start:]
            energy = 0.0
            for f in range(features):
                energy += float(match[pushes + f]) ** 2
            for i in range(count):
                # What would be left of the errors' energy if the hypothesis were true.
                if sizes <= i < biases:
                    left = energy / ERROR_FACTORS[i - sizes] ** 2
                    gain = -features * math.log(ERROR_FACTORS[i - sizes])
                else:
                    if i < delays:
                        fault, size = i // len(MOTOR_SHARES), 1 - MOTOR_SHARES[i % len(MOTOR_SHARES)]
                    elif i < sizes:
                        fault, size = motors + i - delays, 1.0
                    else:
                        fault, size = pushes - features + i - biases, memory[2 * count + i - biases]
                    shift = size * signal[fault]
                    left, gain = max(energy + shift * (shift - 2 * match[fault]), 0.0), 0.0
                memory[i] = max(memory[i] + gain + power * math.log((_FREEDOM + energy) / (_FREEDOM + left)), 0.0)
                memory[count + i] = (memory[count + i] + 1) * (memory[i] > 0)
            for f in range(features):
                i, error = biases + f, float(match[pushes + f])
                left = max(energy - error**2, 0.0)
                jump = power * math.log((_FREEDOM + energy) / (_FREEDOM + left)) - _COST_OF_A_SIZE
                if jump > memory[i]:
                    memory[i], memory[count + i], memory[2 * count + f] = jump, 1, error / signal[pushes + f]
                elif memory[i] == 0:
                    memory[2 * count + f] = 0
