"""Faults in how commands act. The readings stay as logged, and the commands are changed to what would have caused them.

They are left out where commands are targets that the joints follow: there the faults of `joint_faults` stand for them.
"""

import numpy as np

from offmap.spaces import Steps
from offmap_models.drills.staging import Fault, Stage, Staged
from offmap_models.scores.features import features, vector_keys

# A weak motor needs larger commands, which may not fit the limits. So the commands are made smaller, by as much.
_COMMANDED_SHARE = 0.7
_FOLLOWING = 0.9


def _window(stage: Stage, steps: Steps, rng: np.random.Generator) -> tuple[int, Steps] | None:
    window = stage.window(steps)
    if len(steps) < 6 or _are_targets(stage, steps):
        return None
    onset = int(rng.integers(window, len(steps) - window))
    return onset, steps[onset : onset + window].copy()


def _are_targets(stage: Stage, steps: Steps) -> bool:
    """Whether most of the commands that vary have a reading that moves with them."""
    if stage.spaces.actions.kind == "discrete" or not (keys := vector_keys(stage.spaces)):
        return False
    commands, readings = (
        (values - values.mean(0))[:, spreads > 0] / spreads[spreads > 0]
        for values in (steps["action"][1:].astype(float), features(steps[1:], keys).astype(float))
        for spreads in [values.std(0)]
    )
    following = np.abs(commands.T @ readings / len(commands)).max(1, initial=0) > _FOLLOWING
    return 2 * int(following.sum()) >= len(following)


def _motor(stage: Stage, steps: Steps, rng: np.random.Generator) -> Staged | None:
    actions = stage.spaces.actions
    if actions.kind == "discrete" or not (chosen := _window(stage, steps, rng)):
        return None
    (onset, faulty), motor = chosen, int(rng.integers(actions.width))
    scaled = _COMMANDED_SHARE * faulty["action"][:, motor]
    faulty["action"][:, motor] = scaled.clip(actions.low[motor], actions.high[motor]) if actions.bounded else scaled
    name = actions.names[motor] if actions.names else f"action[{motor}]"
    return _if_changed(Staged(onset, faulty, None, name, kind="weak_motor"), steps)


def _delay(stage: Stage, steps: Steps, rng: np.random.Generator) -> Staged | None:
    if not (chosen := _window(stage, steps, rng)):
        return None
    onset, faulty = chosen
    faulty["action"] = steps["action"][onset + 1 : onset + 1 + len(faulty)]
    return _if_changed(Staged(onset, faulty, None, kind="late_commands"), steps)


def _if_changed(staged: Staged, steps: Steps) -> Staged | None:
    return (
        None if np.array_equal(staged.steps["action"], steps["action"][staged.onset :][: len(staged.steps)]) else staged
    )


FAULTS: dict[str, Fault] = {"motor": _motor, "delay": _delay}
