"""The scores that a model's graph computes itself, such as the KL bound and PP-Mare."""

from collections.abc import Collection, Iterable
from typing import Any

from offmap_models.detection.spec import ScoreSpec
from offmap_models.scores.graph_io import SIDES

# Without noise, the best patch is off by a hundredth of a grey level, and doubling that means nothing.
_PIXEL_ROUNDING = 0.5
_OF_PATCHES: dict[str, dict[str, Any]] = {
    f"{side}_{statistic}": {"side": side, "statistic": statistic}
    for side in SIDES
    for statistic in ("mean", "worst", "local")
} | {"post_least": {"side": "post", "statistic": "least", "floor": _PIXEL_ROUNDING}}


def graph_specs(names: Iterable[str], images: Collection[str]) -> tuple[ScoreSpec, ...]:
    """`images` are the keys whose patches the graph scores. Any other name is the model's own, whatever it is like."""
    known = {f"{key}.{suffix}": {"key": key, **facts} for key in images for suffix, facts in _OF_PATCHES.items()}
    # The bound is no measure of strangeness: novelty lowers it.
    known["kl_bound"] = {"may_halt": False}
    return tuple(ScoreSpec(name, summed=True, **known.get(name, {})) for name in names)
