"""Where in one observation the model was most wrong. The sentence and the pictures both rest on this."""

from typing import NamedTuple

import numpy as np

from offmap.spaces import Array, Spaces, Steps
from offmap_models.diagnosis.palette import Palettes, new_colours
from offmap_models.scores.patches import per_pixel
from offmap_models.scores.scorer import Scorer
from offmap_models.scores.vector import feature_names, features, vector_keys

# In pixels. Like the scores' patches, it lets an object outweigh a stray pixel or an edge that is slightly off.
_BLUR = 2.0
_NEW_COLOUR_WEIGHT = 4
# Of nominal steps. Flags, goals and coarse encoders repeat their readings far more often.
_RARELY = 0.002
_REGIONS = (("top left", "top", "top right"), ("left", "centre", "right"), ("bottom left", "bottom", "bottom right"))


class FeatureError(NamedTuple):
    """A feature, by its index. `deviation` is in units of its nominal error, if the model is calibrated."""

    feature: int
    deviation: float
    stuck: bool


def subject_and_side(channel: str) -> tuple[str, str]:
    """What a score looks at (an image key, `features`, or "" for everything), and which prediction it tests."""
    subject, _, statistic = channel.rpartition(".")
    return subject, statistic.partition("_")[0] if subject else "prior"


def emphasis(scorer: Scorer, palettes: Palettes, channel: str, key: str, seen: Array) -> Array:
    """How much each pixel's error counts, for images [..., height, width, channels], when `channel` is to blame."""
    weights = np.ones(seen.shape[-3:-1], np.float32)
    if subject_and_side(channel)[0] == key and channel.endswith("_local"):
        scales = scorer.patch_scales[channel.removesuffix("_local")]
        weights = per_pixel(scales.mean() / scales, seen.shape[-3], seen.shape[-2])
    return np.where(new_colours(palettes, key, seen), _NEW_COLOUR_WEIGHT * weights.max(), weights)


def heat(expected: Array, seen: Array, weights: Array) -> Array:
    """The blurred absolute error of images, [..., height, width, channels] -> [..., height, width]."""
    error = np.abs(np.nan_to_num(expected) - seen).mean(-1) * weights
    blurred: Array = _blur(error.shape[-2]) @ error @ _blur(error.shape[-1]).T
    return blurred


def _blur(length: int) -> Array:
    weights = np.exp(-0.5 * (np.subtract.outer(np.arange(length), np.arange(length)) / _BLUR) ** 2)
    # Cut off, because weights too small for a normal float32 make the products slow.
    weights[weights < 1e-6] = 0
    normalised: Array = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
    return normalised


def peak(heat_map: Array) -> tuple[int, int]:
    """(x, y), from the top left corner."""
    y, x = divmod(int(heat_map.argmax()), heat_map.shape[1])
    return x, y


def suspects(scorer: Scorer, side: str, state: Array | None, expected: Array, observed: Array) -> list[FeatureError]:
    """The features of one step, the likeliest cause first. `state` is the one before the step, or None at row 0.

    Size alone blames the wrong one: a stuck velocity spoils the prediction of a position, which is
    otherwise exact, by far more nominal errors than its own.
    """
    sizes = np.abs(expected - observed) / scorer.feature_scales.get(side, 1)
    # A NaN spoils every prediction that reads it, but only the feature that holds it is at fault.
    broken = ~np.isfinite(observed)
    sizes = np.where(broken, np.inf, np.nan_to_num(sizes))
    stuck = np.zeros(len(observed), bool)
    if state is not None and scorer.repeat_rates is not None:
        stuck = (observed == state[scorer.model_state_size : scorer.state_size]) & (scorer.repeat_rates < _RARELY)
    return [FeatureError(int(i), float(sizes[i]), bool(stuck[i])) for i in np.lexsort((-sizes, ~stuck, ~broken))]


def locate(
    scorer: Scorer,
    spaces: Spaces,
    states: Array,
    steps: Steps,
    row: int,
    channel: str,
    palettes: Palettes,
) -> str | None:
    """A clause on the place that `channel` most likely reacted to in a single step."""
    first = np.array([row == 0])
    subject, side = subject_and_side(channel)
    if channel.endswith(".post_least"):
        return f'"{subject}" differs everywhere, as with noise or other lighting'
    if subject != "features":
        decoded = scorer.pictures(states, steps, first).get(side, {})
        images = [name for name in decoded if spaces.observations[name].kind == "image" and subject in ("", name)]
        if images:
            seen = {name: steps["observation"][name][0] for name in images}
            weights = {name: emphasis(scorer, palettes, channel, name, seen[name]) for name in images}
            return max(_in_image(name, heat(decoded[name][0], seen[name], weights[name])) for name in images)[1]
    predicted = scorer.score(states, steps, first).predicted
    if side not in predicted:
        return None
    expected, observed = predicted[side][0], features(steps, vector_keys(spaces))[0]
    worst, _, stuck = suspects(scorer, side, states[0] if row else None, expected, observed)[0]
    verb = "is stuck at" if stuck else "is"
    return f"{feature_names(spaces)[worst]} {verb} {observed[worst]:.4g} where {expected[worst]:.4g} was expected"


def _in_image(key: str, heat_map: Array) -> tuple[float, str]:
    """How hot the peak is, and the clause for it."""
    (x, y), (height, width) = peak(heat_map), heat_map.shape
    return heat_map[y, x], f'"{key}" differs most at the {_REGIONS[3 * y // height][3 * x // width]} (x={x}, y={y})'
