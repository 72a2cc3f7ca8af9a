"""Working out a new model's spaces from its training episodes."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from offmap.errors import InputError
from offmap.spaces import Actions, Key, Spaces, is_image
from offmap_models.logs.episode import Episode, blamed

logger = logging.getLogger(__name__)
_LARGEST_SIDE = 64
_MOST_CHANNELS = 16
_MOST_FEATURES = 16_384
_MOST_INFERRED_CLASSES = 256


def infer_spaces(
    episodes: Sequence[Episode], keys: Sequence[str] = (), image_size: tuple[int, int] | None = None
) -> Spaces:
    """By default every key is used, and an image's sides are shrunk to at most 64."""
    if not episodes:
        raise InputError("there are no nominal episodes to train on")
    example = episodes[0]
    with blamed(example.name):
        if missing := [name for name in keys if name not in example.keys]:
            raise InputError(f'there is no key "{missing[0]}" (there are: {", ".join(example.keys)})')
        observations = {name: _key(example, name, image_size) for name in keys or example.keys}
    actions = replace(_actions(episodes), names=example.action_names)
    if example.unit_actions and actions.kind == "continuous":
        logger.warning("Dreamer logs its actions scaled to -1..1, so this model will take them so, when live as well")
    return Spaces(observations, actions)


def _key(episode: Episode, name: str, image_size: tuple[int, int] | None) -> Key:
    shape, dtype = episode.columns[name]
    if name in episode.classes:
        return Key("discrete", (), classes=episode.classes[name])
    if is_image(shape, dtype):
        source = (*shape, 1) if len(shape) == 2 else shape if shape[2] <= shape[0] else (*shape[1:], shape[0])
        if source[2] <= _MOST_CHANNELS:
            size = image_size or (min(source[0], _LARGEST_SIDE), min(source[1], _LARGEST_SIDE))
            return Key("image", (*size, source[2]), source if size != source[:2] else None)
    if math.prod(shape) > _MOST_FEATURES:
        raise InputError(
            f'"{name}" is no image, and has more than {_MOST_FEATURES} values: leave it out with --keys, '
            "or log single frames"
        )
    return Key("vector", (math.prod(shape),), names=episode.feature_names.get(name))


def _actions(episodes: Sequence[Episode]) -> Actions:
    """The declared space if the log keeps to it, or else the smallest that explains the log."""
    width = math.prod(episodes[0].columns["action"].shape)
    low, high = np.full(width, np.inf), np.full(width, -np.inf)
    whole = one_hot = True
    for episode in episodes:
        if math.prod(episode.columns["action"].shape) != width:
            raise InputError(f"{episode.name}: its actions are not shaped like those of {episodes[0].name}")
        for index, rows in enumerate(episode.read(["action"])):
            taken = rows["action"].reshape(-1, width)[int(index == 0) :].astype(np.float64)
            # Reading the steps reports a NaN, with its row.
            taken = taken[np.isfinite(taken).all(1)]
            low, high = (
                np.minimum(low, taken.min(0, initial=np.inf)),
                np.maximum(high, taken.max(0, initial=-np.inf)),
            )
            whole &= bool((taken == np.rint(taken)).all())
            one_hot &= bool(np.isin(taken, (0, 1)).all() and (taken.sum(1) == 1).all())
    if not np.isfinite(low).all():
        raise InputError("the episodes hold no actions: each needs at least two rows")
    declared = episodes[0].actions
    if declared and (
        declared.kind == "discrete" or (declared.bounded and declared.contains(np.stack([low, high])).all())
    ):
        return declared
    integers = episodes[0].columns["action"].dtype.kind != "f"
    if not declared and one_hot and width > 1:
        return Actions("discrete", (0.0,), (width - 1.0,))
    if not declared and whole and (integers or low.min() >= 0) and (high - low).max() < _MOST_INFERRED_CLASSES:
        return Actions("discrete", tuple(np.minimum(low, 0).tolist()), tuple(high.tolist()))
    return Actions("continuous", tuple(low.tolist()), tuple(high.tolist()), bounded=False)
