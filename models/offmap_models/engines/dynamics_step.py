"""The compiled parts of `engines.dynamics`, in their order. A layer's bias is its last input."""

import math

import numpy as np

from offmap_models.common.compiled import Flags1, Floats1, Floats2, Floats3, Floats4, compiled


@compiled
def standardise(
    states: Floats2,
    first: Flags1,
    observed: Floats2,
    centre: Floats1,
    deviation: Floats1,
    usual: Floats1,
    periods: Floats1,
    largest: float,
    inputs: Floats2,
    changes: Floats2,
) -> None:
    """The last observation as the network takes it, and the change since, in usual changes."""
    for agent in range(len(states)):
        if first[agent]:
            states[agent] = 0
        for i in range(len(centre)):
            before = states[agent, 1 + i] if states[agent, 0] > 0 else observed[agent, i]
            inputs[agent, i] = min(max((before - centre[i]) / deviation[i], -largest), largest)
            if i < len(usual):
                change = observed[agent, i] - before
                change -= periods[i] * np.rint(change / periods[i]) if periods[i] else 0
                changes[agent, i] = change / usual[i]


@compiled
def run_trunk(inputs: Floats2, trial_bias: float, first: Floats3, layers: Floats4, hidden: Floats4) -> None:
    """`hidden` is [batch, regimes, trials, units]. Trial 0 has the inputs as they are, and each other one biases one.

    Weights are [inputs, units].
    """
    trials, units, real = hidden.shape[2], hidden.shape[3], np.float32
    sums = np.empty((trials, units), real)
    for agent in range(len(inputs)):
        for regime in range(len(first)):
            own, weights = hidden[agent, regime], first[regime]
            for u in range(units):
                sums[0, u] = weights[-1, u]
            for i in range(inputs.shape[1]):
                for u in range(units):
                    sums[0, u] += inputs[agent, i] * weights[i, u]
            for trial in range(1, trials):
                for u in range(units):
                    sums[trial, u] = sums[0, u] - real(trial_bias) * weights[trial - 1, u]
            own[:] = 0
            for layer in range(layers.shape[1] + 1):
                for trial in range(trials):
                    total, row = sums[trial], own[trial]
                    if layer:
                        weights = layers[regime, layer - 1]
                        for u in range(units):
                            total[u] = weights[units, u]
                        # Four inputs at a time, or loading and storing the sums would take longer than the products.
                        for i in range(0, units - 3, 4):
                            a, b, c, d = row[i], row[i + 1], row[i + 2], row[i + 3]
                            for u in range(units):
                                pair = a * weights[i, u] + b * weights[i + 1, u]
                                total[u] += pair + c * weights[i + 2, u] + d * weights[i + 3, u]
                        for i in range(units - units % 4, units):
                            for u in range(units):
                                total[u] += row[i] * weights[i, u]
                    for u in range(units):
                        # exp(-x) as a short series to the power of 64, which unlike `math.exp` is vectorised.
                        power, x = real(1), min(max(total[u], real(-20)), real(20)) * real(-1 / 64)
                        for term in (6, 5, 4, 3, 2, 1):
                            power = real(1) + power * x * real(1 / term)
                        for _ in range(6):
                            power *= power
                        row[u] += total[u] / (real(1) + power)


@compiled
def try_faults(
    states: Floats2,
    actions: Floats2,
    inputs: Floats2,
    changes: Floats2,
    hidden: Floats4,
    drift: Floats3,
    of_gains: Floats4,
    spread: Floats3,
    direct: Floats3,
    lagged: Floats3,
    usual: Floats1,
    deviation: Floats1,
    measured: Floats1,
    no_command: Floats1,
    motors: int,
    trial_bias: float,
    least_log_scale: float,
    largest_error: float,
    signals: Floats3,
    matches: Floats3,
) -> None:
    """Each feature in turn adds its part to every fault's signal and match. Weights are [outputs, inputs]."""
    features, width, units, real = len(usual), actions.shape[1], hidden.shape[3], np.float32
    pushes = signals.shape[2] - features
    biases = pushes - features
    shifts, of_units = np.empty(pushes, real), np.empty(units, real)
    for agent in range(len(states)):
        begun, action, earlier = states[agent, 0], actions[agent], states[agent, 1 + inputs.shape[1] :]
        for regime in range(len(drift)):
            own, signal, match = hidden[agent, regime], signals[agent, regime], matches[agent, regime]
            signal[:], match[:] = 0, 0
            for f in range(features):
                mean, log_scale = drift[regime, f, units] + direct[regime, f, -1], spread[regime, f, -1]
                for i in range(inputs.shape[1]):
                    mean += direct[regime, f, i] * inputs[agent, i]
                for u in range(units):
                    of_units[u] = drift[regime, f, u]
                    mean += drift[regime, f, u] * own[0, u]
                    log_scale += spread[regime, f, u] * own[0, u]
                shifts[:] = 0
                for a in range(width):
                    gain, lag, now = of_gains[regime, f, a, units], lagged[regime, f, a], action[a]
                    for u in range(units):
                        gain += of_gains[regime, f, a, u] * own[0, u]
                        of_units[u] += of_gains[regime, f, a, u] * now
                    mean += gain * now + lag * earlier[a]
                    log_scale += spread[regime, f, units + a] * now
                    if motors:
                        shifts[a] = (gain * (no_command[a] - now) + lag * (no_command[a] - earlier[a])) * measured[f]
                        shifts[motors - 1] += shifts[a] if motors > 1 else 0
                    for late in range(biases - motors):
                        then, before = earlier[late * width + a], earlier[(late + 1) * width + a]
                        shifts[motors + late] += (gain * (then - now) + lag * (before - earlier[a])) * measured[f]
                for biased in range(features):
                    moved = real(0)
                    for u in range(units):
                        moved += (own[1 + biased, u] - own[0, u]) * of_units[u]
                    shifts[biases + biased] = (moved / trial_bias - direct[regime, f, biased]) / deviation[biased]
                # The exponential of the model's softplus.
                scale = math.exp(least_log_scale) + math.exp(log_scale - 1)
                error = min(max(begun * (changes[agent, f] - mean) / scale, -largest_error), largest_error)
                signal[pushes + f], match[pushes + f] = 1 / (scale * usual[f]), error
                for fault in range(pushes):
                    shift = shifts[fault] * real(1 / scale)
                    signal[fault] += shift * shift
                    match[fault] += shift * real(error)
            for fault in range(pushes):
                length = math.sqrt(signal[fault])
                signal[fault], match[fault] = length * begun, match[fault] / max(length, 1e-12)


@compiled
def advance(
    states: Floats2,
    observed: Floats2,
    actions: Floats2,
    changes: Floats2,
    signals: Floats3,
    matches: Floats3,
    usual: Floats1,
    freedom: float,
    keep: float,
    expected: Floats2,
    activity: Floats2,
) -> None:
    regimes, pushes, width = signals.shape[1], signals.shape[2] - len(usual), actions.shape[1]
    for agent in range(len(states)):
        state, likeliest, largest = states[agent], 0, 0.0
        commands, misfits = state[1 + observed.shape[1] : -regimes], state[-regimes:]
        for regime in range(regimes):
            likeliest = regime if misfits[regime] < misfits[likeliest] else likeliest
        for regime in range(regimes):
            misfits[regime] *= keep
            for f in range(len(usual)):
                error, signal = matches[agent, regime, pushes + f], signals[agent, regime, pushes + f]
                misfits[regime] += (freedom + 1) / 2 * math.log(1 + error**2 / freedom) - math.log(signal * usual[f])
                if regime == likeliest:
                    expected[agent, f] = observed[agent, f] - error / signal
                    largest = max(largest, abs(changes[agent, f]))
        for i in range(len(commands) - 1, width - 1, -1):
            commands[i] = commands[i - width]
        for a in range(width):
            largest, commands[a] = max(largest, abs(actions[agent, a] - commands[a])), actions[agent, a]
        state[0], activity[agent, 0] = 1, largest
        for i in range(observed.shape[1]):
            state[1 + i] = observed[agent, i]
