"""Where in one observation the model was most wrong. The sentence and the pictures both rest on this."""

import numpy as np

from offmap.protocol.finding import Finding
from offmap.spaces import Array, Spaces, Steps
from offmap_models.detection.spec import ScoreSpec
from offmap_models.diagnosis.palette import Palettes, new_colours
from offmap_models.scores.patches import per_pixel
from offmap_models.scores.scorer import Scorer

# In pixels. Like the scores' patches, it lets an object outweigh a stray pixel or an edge that is slightly off.
_BLUR = 2.0
_NEW_COLOUR_WEIGHT = 4


def emphasis(scorer: Scorer, palettes: Palettes, spec: ScoreSpec | None, key: str, seen: Array) -> Array:
    """How much each pixel's error counts, for images [..., height, width, channels], when `spec` is to blame."""
    weights = np.ones(seen.shape[-3:-1], np.float32)
    if spec and spec.key == key and spec.statistic == "local":
        scales = scorer.fits["image"][f"{key}.{spec.side}"]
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


def locate(
    scorer: Scorer, spaces: Spaces, states: Array, steps: Steps, row: int, spec: ScoreSpec, palettes: Palettes
) -> Finding | None:
    """The place in a picture that the score most likely reacted to, if it looks at pictures that the model draws."""
    if not spec.summed or (spec.side and not spec.key):
        return None
    if spec.statistic == "least":
        return Finding(kind="noisy", key=spec.key)
    decoded = scorer.pictures(states, steps, np.array([row == 0])).get(spec.side or "prior", {})
    images = [name for name in decoded if spaces.observations[name].kind == "image" and spec.key in (None, name)]
    seen = {name: steps["observation"][name][0] for name in images}
    heats = {
        name: heat(decoded[name][0], seen[name], emphasis(scorer, palettes, spec, name, seen[name])) for name in images
    }
    if not heats:
        return None
    key = max(heats, key=lambda name: heats[name].max())
    return Finding(kind="changed", key=key, pixel=peak(heats[key]))
