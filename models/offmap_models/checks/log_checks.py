"""Mistakes in a log that reading it does not reveal, and whether a model suits a log."""

import logging
from collections.abc import Sequence

from offmap_models.checks.actions import Shift, shift_by_model, shift_by_regression
from offmap_models.logs.episode import Episode
from offmap_models.storage.model_folder import Model

logger = logging.getLogger(__name__)
_SHIFTS: dict[Shift, str] = {
    "next": "each row is explained far better by the action in the row before it. "
    "If rows hold the action chosen after their observation, pass --action-timing next (tables and plain .npz); "
    "otherwise the logger, or the actuator, is off by a step",
    "previous": "each row is explained far better by the action one row later. "
    "If rows hold the action that led to their observation, pass --action-timing previous (tables and plain .npz); "
    "otherwise the logger is off by a step",
}


def warn_about(episodes: Sequence[Episode], model: Model | None = None, keys: Sequence[str] = ()) -> None:
    """Of lossy images and shifted actions. Only the model's keys, or the given ones, can be lossy."""
    used = {*keys, *(model.spaces.observations if model else ())}
    for episode in episodes:
        if lossy := [key for key in episode.lossy if key in used or not used & {*episode.keys}]:
            logger.warning(
                '%s: "%s" is stored as JPEG, which is lossy, so it will not score like live frames, and a calibration '
                "on it will not hold for them: record with jpeg_encoding=False",
                episode.name,
                lossy[0],
            )
            break
    if shift := shift_by_regression(episodes) or (model and shift_by_model(model, episodes)):
        logger.warning("the actions look shifted by one row: %s", _SHIFTS[shift])
