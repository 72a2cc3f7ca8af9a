"""The sources of scores. A new one is one module and one row."""

from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module

from offmap.errors import InputError
from offmap.spaces import Spaces
from offmap_models.scores.source import Fit, Run, ScoreSource

# Stored states and scores follow this order, so add rows at the end.
SOURCES = {
    "image": "offmap_models.scores.image",
    "vector": "offmap_models.scores.vector",
    "linear": "offmap_models.scores.linear",
    "joints": "offmap_models.scores.joints.source",
    "camera_health": "offmap_models.scores.cameras.health",
    "camera_lag": "offmap_models.scores.cameras.lag",
    "camera_features": "offmap_models.scores.cameras.features",
    "dynamics": "offmap_models.scores.dynamics.source",
    "motion": "offmap_models.scores.motion.source",
    "appearance": "offmap_models.scores.motion.appearance",
    "neighbours": "offmap_models.scores.neighbours",
    "effort": "offmap_models.scores.effort",
    "bound": "offmap_models.scores.bound",
    "steady": "offmap_models.scores.steady",
}


def fit_sources(spaces: Spaces, nominal: Sequence[Run], names: Iterable[str]) -> dict[str, Fit]:
    """Those of the named sources whose inputs are there."""
    return {name: fit for name in names if (fit := import_module(SOURCES[name]).fit(spaces, nominal)) is not None}


def load_sources(spaces: Spaces, fits: Mapping[str, Fit]) -> dict[str, ScoreSource]:
    if unknown := [name for name in fits if name not in SOURCES]:
        raise InputError(f"the calibration uses the score source {unknown[0]!r}, which this offmap lacks")
    try:
        return {name: import_module(SOURCES[name]).load(spaces, fits[name]) for name in SOURCES if name in fits}
    except (LookupError, ValueError) as error:
        raise InputError(f"the calibration is damaged, and does not fit the model: {error!r:.200}") from error
