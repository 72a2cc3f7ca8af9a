"""Naming a fault: which hypothesis makes the recent errors likeliest.

Each hypothesis keeps a CUSUM of its log-likelihood ratio against the nominal model (Page 1954). The sum is its
evidence since the likeliest onset, and the steps since the sum was last zero say when that was.
"""

import numpy as np

from offmap.protocol.finding import Finding
from offmap.spaces import Array, Spaces
from offmap_models.scores.dynamics.evidence import ERROR_FACTORS, MOTOR_SHARES
from offmap_models.scores.features import feature_keys, feature_names

# An added load also makes a motor seem this much weaker or stronger, so such a share is not blamed on the motor.
_LIKE_A_LOAD = 0.17
_LEAST_EVIDENCE = 10.0
# The best fault must have this many times the evidence of any other.
_MARGIN = 1.2


class Hypotheses:
    """The memory is [each hypothesis's sum, its age in steps, each feature's bias].

    Motors are tried at several shares. A bias begins with a jump in one reading, so each feature has one candidate:
    the jump whose size has best explained the errors since.
    """

    def __init__(self, spaces: Spaces, motors: int, delays: int, features: int) -> None:
        self._spaces = spaces
        self._sizes = {"motor": motors * len(MOTOR_SHARES), "delay": delays, "size": len(ERROR_FACTORS)}
        self._sizes["bias"] = features
        self._count = sum(self._sizes.values())
        self.memory_size = int(2 * self._count + features)

    def best(self, memory: Array, row: int, observed: Array) -> Finding | None:
        """From one agent's memory in one regime, after the step in `row`. None if no fault stands out."""
        sums, ages, biases = np.split(memory, [self._count, 2 * self._count])
        faults = [
            (kind, i // len(MOTOR_SHARES) if kind == "motor" else i if kind == "bias" else 0)
            for kind, size in self._sizes.items()
            for i in range(size)
        ]
        best = int(sums.argmax())
        (kind, index), first_step = faults[best], row + 1 - max(int(ages[best]), 1)
        rival = max(
            value for value, fault in zip(sums, faults, strict=True) if fault != faults[best] and fault[0] != "size"
        )
        variant = best - faults.index(faults[best])
        if kind == "size" or sums[best] < max(_LEAST_EVIDENCE, _MARGIN * rival):
            return None
        if kind == "delay":
            return Finding(kind="late_commands", first_step=first_step, observed=variant + 1, expected=0)
        if kind == "motor":
            actions, share = self._spaces.actions, MOTOR_SHARES[variant]
            if abs(share - 1) < _LIKE_A_LOAD:
                return None
            name = [*(actions.names or (f"action[{i}]" for i in range(actions.width))), None][index]
            kind = "weak_motor" if name else "weak_motors"
            return Finding(kind=kind, feature=name, first_step=first_step, observed=share, expected=1)
        return Finding(
            kind="sensor_bias",
            key=feature_keys(self._spaces)[index],
            feature=feature_names(self._spaces)[index],
            first_step=first_step,
            observed=float(observed[index]),
            expected=float(observed[index] - biases[index]),
        )
