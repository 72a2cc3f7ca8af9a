"""The table of model families. A new family is one file that exports `FAMILY`, and one row here."""

from collections import UserDict
from collections.abc import Iterator
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

from offmap.errors import InputError
from offmap.spaces import Spaces
from offmap_models.worlds.family import Family, Fitted, Preset, Training

if TYPE_CHECKING:
    from offmap_models.worlds.interface import WorldModel

NO_NETWORK = "none"


class Row(NamedTuple):
    """The row repeats the presets' names, so that `--help` can list them without importing torch."""

    reference: str
    presets: tuple[str, ...] = ()


FAMILIES = {
    NO_NETWORK: Row("offmap_models.worlds.none:FAMILY", ("none",)),
    "rssm": Row("offmap_models.worlds.rssm:FAMILY", ("small", "medium", "paper")),
    "dreamer": Row("offmap_models.worlds.dreamer:FAMILY"),
    "transformer": Row("offmap_models.worlds.transformer:FAMILY", ("transformer", "transformer-paper")),
    "diffusion": Row("offmap_models.worlds.diffusion:FAMILY", ("diffusion", "diffusion-paper")),
    "tabular": Row("offmap_models.worlds.tabular:FAMILY", ("tabular",)),
    "dynamics": Row("offmap_models.worlds.dynamics.model:FAMILY", ("dynamics",)),
    "pretrained_features": Row("offmap_models.worlds.pretrained_features:FAMILY", ("pretrained",)),
}


def require_known(name: str) -> None:
    if name not in FAMILIES:
        raise InputError(f"this offmap has no model family {name!r:.60} (it has: {', '.join(FAMILIES)})")


def find_family(name: str) -> Family:
    require_known(name)
    family: Family = resolve_name(FAMILIES[name].reference)
    return family


class _Presets(UserDict[str, Preset]):
    """Listing the names imports nothing. Looking one up imports its family."""

    def __missing__(self, name: str) -> Preset:
        families = {preset: family for family, row in FAMILIES.items() for preset in row.presets}
        return find_family(families[name]).presets[name]

    def __iter__(self) -> Iterator[str]:
        return (name for row in FAMILIES.values() for name in row.presets)

    def __contains__(self, name: object) -> bool:
        return any(name in row.presets for row in FAMILIES.values())

    def __len__(self) -> int:
        return sum(len(row.presets) for row in FAMILIES.values())


PRESETS = _Presets()
"""By their `--arch` names."""


def build(name: str, spaces: Spaces, config: dict[str, Any]) -> "WorldModel":
    """An untrained model."""
    family = find_family(name)
    if family.build is None:
        raise InputError(f"a model of the family {name} has no network")
    return family.build(spaces, family.config.model_validate(config))


def gradient_descent(training: Training) -> Fitted:
    """The `fit` of a family whose models have a loss."""
    from offmap_models.worlds.interface import TrainableWorldModel

    world = build(training.preset.family, training.spaces, training.preset.config)
    assert isinstance(world, TrainableWorldModel)
    return Fitted(world, training.descend(world))
