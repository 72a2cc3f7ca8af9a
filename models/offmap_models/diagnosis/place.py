"""What is wrong with an image that the model draws, and where."""

from collections.abc import Mapping

import numpy as np

from offmap.protocol.finding import Finding
from offmap.spaces import Array, Spaces, Steps
from offmap_models.detection.spec import ScoreSpec
from offmap_models.diagnosis.actions import mistaken_for, surprises
from offmap_models.diagnosis.heat import focused, heat, peak
from offmap_models.diagnosis.palette import Palettes, has_neighbourhoods, new_colours, strange_places
from offmap_models.scores.patches import per_pixel
from offmap_models.scores.scorer import Scorer

# A change of light moves nearly every lit pixel the same way. A new object, or noise, moves far fewer.
_LIT, _LEAST_CHANGE, _NEARLY_ALL = 8, 0.03, 0.85
# In grey levels: a pixel that stands out from the background, and one that was predicted wrongly.
_STANDS_OUT, _WRONG = 50, 20
_MUCH_OF_THE_VIEW = 0.15
_AROUND_THE_PEAK = 2
# The earlier steps misled the model if a step surprises it this many times more with them than without.
_MISLED = 2.5


def heat_map(
    scorer: Scorer, palettes: Palettes, spec: ScoreSpec | None, key: str, expected: Array, seen: Array
) -> Array:
    """For one image, when `spec` is the score that fired."""
    weights: Array | float = 1
    if spec and spec.key == key and spec.statistic == "local":
        # That score counts each patch in units of its own nominal error.
        scales = scorer.fits["image"][f"{key}.{spec.side}"]
        weights = per_pixel(scales.mean() / scales, *seen.shape[:2])
    return focused(heat(expected, seen, weights, new_colours(palettes, key, seen)), strange_places(palettes, key, seen))


def locate(
    scorer: Scorer,
    spaces: Spaces,
    states: Array,
    steps: Steps,
    row: int,
    spec: ScoreSpec,
    palettes: Palettes,
    actions: Mapping[int, str],
) -> Finding | None:
    """What the score most likely reacted to in a batch of one step, if it looks at images that the model draws.

    Either the picture is strange in itself, or it does not follow from the step before. `actions` has their names.
    """
    if not (spec.general or (spec.summed and spec.key)):
        return None
    side, drawn = spec.side or "prior", scorer.pictures(states, steps, np.array([row == 0]))
    keys = [key for key in drawn.get(side, {}) if spaces.observations[key].kind == "image" and spec.key in (None, key)]
    if not keys:
        return None
    seen = {key: steps["observation"][key][0] for key in keys}
    heats = {key: heat_map(scorer, palettes, spec, key, drawn[side][key][0], seen[key]) for key in keys}
    key = max(keys, key=lambda key: heats[key].max())
    for expected in (images[key][0] for images in drawn.values() if key in images):
        if light := changed_light(key, expected, seen[key]):
            return light
    if spec.statistic == "least":
        return Finding(kind="noisy", key=key)
    x, y = peak(heats[key])
    around = tuple(slice(max(0, centre - _AROUND_THE_PEAK), centre + _AROUND_THE_PEAK + 1) for centre in (y, x))
    if new_colours(palettes, key, seen[key][around]).mean() > 0.5:
        return Finding(kind="unfamiliar_object", key=key, pixel=(x, y))
    strange = strange_places(palettes, key, seen[key]).any() if has_neighbourhoods(palettes, key) else side == "post"
    if not row or key not in drawn["prior"] or (strange and not _misled(scorer, states, steps, row)):
        return Finding(kind="unrecognised", key=key, pixel=(x, y))
    sent, predicted = int(steps["action"][0, 0]) if actions else 0, drawn["prior"][key][0]
    if (other := mistaken_for(scorer, states, steps, row, key, list(actions))) is not None:
        return Finding(kind="swapped", key=key, feature=" and ".join(actions[each] for each in sorted([sent, other])))
    if _share_wrong(predicted, seen[key]) > _MUCH_OF_THE_VIEW:
        return Finding(kind="wrong_view", key=key)
    place = peak(heat_map(scorer, palettes, spec, key, predicted, seen[key]))
    return Finding(kind="changed", key=key, feature=actions.get(sent), pixel=place)


def _misled(scorer: Scorer, states: Array, steps: Steps, row: int) -> bool:
    with_history, without = surprises(scorer, np.r_[states, 0 * states], np.repeat(steps, 2), np.array([row, 0]))
    return bool(with_history > _MISLED * without)


def changed_light(key: str, expected: Array, seen: Array) -> Finding | None:
    """A finding if the whole image is darker or brighter than expected."""
    before, now = np.nan_to_num(expected).mean(-1), seen.mean(-1)
    # What is black now may only be hidden, unless everything is.
    lit = (before > _LIT) & ((now > 0) | (now.max() <= _LIT))
    if not lit.any():
        return None
    change = now[lit] / before[lit] - 1
    for kind, moved in (("darker", change < -_LEAST_CHANGE), ("brighter", change > _LEAST_CHANGE)):
        if moved.mean() > _NEARLY_ALL:
            observed, usual = (round(float(each[lit].mean()), 1) for each in (now, before))
            return Finding(kind=kind, key=key, observed=observed, expected=usual)
    return None


def _share_wrong(expected: Array, seen: Array) -> float:
    """Of the pixels that stand out from the background."""
    stands_out = np.abs(seen - np.median(seen, axis=(0, 1))).mean(-1) > _STANDS_OUT
    wrong = np.abs(expected - seen).mean(-1) > _WRONG
    return float(wrong[stands_out].mean() if stands_out.any() else wrong.mean())
