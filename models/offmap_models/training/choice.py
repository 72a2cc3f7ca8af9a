"""Which kind of model `offmap train` makes when the user names none, and which scores suit the logs."""

from collections.abc import Sequence

import numpy as np

from offmap.spaces import Array, Spaces
from offmap_models.logs.episode import Episode
from offmap_models.scores import bound, effort, linear, sources, steady
from offmap_models.scores.features import feature_keys, has_fault_tests
from offmap_models.scores.joints.fitting import drivers_of, shortest_run
from offmap_models.scores.source import Run
from offmap_models.storage.model_folder import Model
from offmap_models.training.effort import Effort
from offmap_models.training.image_keys import needs_encoder
from offmap_models.worlds.family import Preset

_DEFAULT_MINUTES = 5
_MOST_FEATURES = 512
_FEWEST_CYCLE_ROWS, _FEWEST_JOINT_ROWS, _FEWEST_MOTION_ROWS, _FEWEST_DYNAMICS_ROWS = 200, 500, 2000, 5000
# A shorter episode ends before an average of a picture's motion could rise.
_SHORTEST_MOTION = 100
# Of nominal steps. A model that was trained without offmap's term in its loss exceeds the bound in far more.
_MOST_OVER_THE_BOUND = 0.02
_ROWS_AN_UPDATE, _FEWEST_UPDATES, _MOST_UPDATES = 12, 500, 4000


def suited_sources(spaces: Spaces, nominal: Sequence[Run]) -> list[str]:
    """Each statistic costs budget, so a source is left out where another sees more. One not named here is tried."""
    example, lengths = nominal[0].prediction, np.array([len(run.steps) for run in nominal])
    dynamics, joints = has_fault_tests(example), _suits_joints(spaces, lengths)
    network = dynamics or "prior" in example or bool(example["scores"].shape[1])
    regressions, cycles = joints and not network, not (joints or network) and _suits_cycles(spaces, lengths)
    motion = np.median(lengths) >= _SHORTEST_MOTION and lengths.sum() >= _FEWEST_MOTION_ROWS
    suited = {
        "joints": joints,
        "neighbours": cycles,
        "effort": regressions and spaces.actions.kind == "continuous" and len(effort.free_commands(spaces, nominal)),
        "steady": regressions and np.isfinite(steady.fit(spaces, nominal)["scales"]).any(),
        "linear": "observed" in example
        and (not (regressions or cycles or dynamics) or linear.is_exact(spaces, nominal)),
        "vector": not dynamics,
        "motion": motion,
        "appearance": motion,
        "bound": bound.EXCESS in example
        and np.mean(np.concatenate([run.prediction[bound.EXCESS] for run in nominal]) > 0) <= _MOST_OVER_THE_BOUND,
    }
    return [name for name in sources.SOURCES if suited.get(name, True)]


def _suits_joints(spaces: Spaces, lengths: Array) -> bool:
    """Most rows must be in runs that are long enough, so that each fold has some."""
    usable = lengths[lengths >= shortest_run(spaces.rate)].sum()
    return _suits_cycles(spaces, lengths) and bool(usable >= max(_FEWEST_JOINT_ROWS, lengths.sum() / 2))


def _suits_cycles(spaces: Spaces, lengths: Array) -> bool:
    return bool(lengths.sum() >= _FEWEST_CYCLE_ROWS) and 0 < len(feature_keys(spaces)) <= _MOST_FEATURES


def default_arch(spaces: Spaces, episodes: Sequence[Episode]) -> str:
    """An RSSM is for a simulator's pictures, and for what no other model can take."""
    if needs_encoder(spaces):
        return "pretrained"
    if any(key.kind != "vector" for key in spaces.observations.values()):
        return "small"
    lengths = np.array([episode.rows for episode in episodes])
    if not _suits_cycles(spaces, lengths):
        return "small"
    # Up to half of the rows are held out.
    enough = lengths.sum() >= 2 * _FEWEST_DYNAMICS_ROWS and spaces.actions.width
    return "dynamics" if enough and not _suits_joints(spaces, lengths) else "none"


def may_need_dynamics(first: Model, training: Sequence[Episode]) -> bool:
    """Whether to try a dynamics model too. Where most features follow a command, the joints' scores suffice."""
    fits = first.calibrations["model"].fits
    if first.has_network or "joints" not in fits or sum(episode.rows for episode in training) < _FEWEST_DYNAMICS_ROWS:
        return False
    drivers = drivers_of(fits["joints"])
    # A network would learn to read copied actions, win the drill, and then halt every live policy.
    return float(np.mean(drivers.command >= 0)) < 0.75 and not drivers.copied.any()


def default_effort(preset: Preset, training: Sequence[Episode]) -> Effort:
    """A dynamics model sees each row about twenty times. With more it would be too sure of itself on new ones."""
    if preset.family != "dynamics":
        return Effort(_DEFAULT_MINUTES)
    updates = sum(episode.rows for episode in training) // _ROWS_AN_UPDATE
    return Effort(updates=min(max(updates, _FEWEST_UPDATES), _MOST_UPDATES))
