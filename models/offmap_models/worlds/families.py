"""The families of world model, and the presets that `--arch` names."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from offmap.errors import InputError
from offmap.spaces import Spaces

if TYPE_CHECKING:
    from offmap_models.worlds.interface import WorldModel

# family: (model class, pydantic config class). Named, not imported, so that this table needs no torch.
FAMILIES = {
    "rssm": ("offmap_models.worlds.rssm:RSSM", "offmap_models.networks.config:RSSMConfig"),
    "dreamer": ("offmap_models.worlds.dreamer:Dreamer", "offmap_models.worlds.dreamer:DreamerConfig"),
    "transformer": (
        "offmap_models.worlds.transformer:Transformer",
        "offmap_models.worlds.transformer:TransformerConfig",
    ),
    "diffusion": ("offmap_models.worlds.diffusion:Diffusion", "offmap_models.worlds.diffusion:DiffusionConfig"),
    "tabular": ("offmap_models.worlds.tabular:Tabular", "offmap_models.worlds.tabular:TabularConfig"),
}


@dataclass(frozen=True)
class Preset:
    family: str
    config: dict[str, Any]
    batch: int
    length: int
    learning_rate: float
    weight_decay: float = 1e-6
    soap: bool = False
    """Whether the optimiser is SOAP, not AdamW."""


PRESETS = {
    "small": Preset(
        "rssm",
        {"deter": 256, "groups": 16, "classes": 16, "hidden": 256, "activation": "silu", "layer_norm": True}
        | {"images": "patch", "image_depth": 32, "mlp_layers": 2, "mlp_units": 256}
        | {"head_layers": 1, "head_units": 64},
        batch=16,
        length=24,
        learning_rate=3e-3,
        soap=True,
    ),
    "medium": Preset(
        "rssm",
        {"deter": 512, "groups": 32, "classes": 16, "hidden": 512, "activation": "silu", "layer_norm": True}
        | {"images": "patch", "image_depth": 48, "mlp_layers": 2, "mlp_units": 512}
        | {"head_layers": 1, "head_units": 64},
        batch=64,
        length=24,
        learning_rate=8e-4,
    ),
    # Zollicoffer et al. 2025, Table 9, with DreamerV2's own convolutions.
    "paper": Preset(
        "rssm",
        {"deter": 1024, "groups": 32, "classes": 32, "hidden": 1024, "activation": "elu", "layer_norm": False}
        | {"images": "conv", "image_depth": 48, "mlp_layers": 4, "mlp_units": 400}
        | {"head_layers": 4, "head_units": 400},
        batch=50,
        length=50,
        learning_rate=2e-4,
    ),
    "transformer": Preset(
        "transformer",
        {"tokenizer": {"images": "tile", "units": 64, "codes": 4, "classes": 32, "code_size": 4}}
        | {"width": 64, "heads": 4, "layers": 2, "window": 2},
        batch=12,
        length=6,
        learning_rate=3e-3,
    ),
    # The sizes of IRIS (Micheli et al. 2023). Sequences outlast the window, so that it also slides in training.
    "transformer-paper": Preset(
        "transformer",
        {"tokenizer": {"images": "conv", "units": 64, "codes": 1, "classes": 512, "code_size": 8}}
        | {"width": 256, "heads": 4, "layers": 10, "window": 19},
        batch=8,
        length=24,
        learning_rate=1e-4,
        weight_decay=0.01,
    ),
    "diffusion": Preset(
        "diffusion",
        {"frames": 2, "images": "tile", "depth": 48, "units": 256}
        | {"sigmas": [5.0, 1.0], "post_sigma": 0.2, "mean_log_sigma": 0.5},
        batch=6,
        length=8,
        learning_rate=2e-3,
    ),
    # The sizes of DIAMOND (Alonso et al. 2024).
    "diffusion-paper": Preset(
        "diffusion",
        {"frames": 4, "images": "unet", "depth": 64, "units": 256}
        | {"sigmas": [5.0, 0.28, 0.002], "post_sigma": 0.2, "mean_log_sigma": -0.4},
        batch=4,
        length=12,
        learning_rate=1e-4,
        weight_decay=0.01,
    ),
    # Counted in one pass, so it has no batches or learning rate.
    "tabular": Preset("tabular", {}, batch=1, length=1, learning_rate=0),
}


def build(family: str, spaces: Spaces, config: dict[str, Any]) -> "WorldModel":
    """An untrained model."""
    if family not in FAMILIES:
        raise InputError(f"this offmap has no model family {family!r} (it has: {', '.join(FAMILIES)})")
    model_class, config_class = map(resolve_name, FAMILIES[family])
    world: WorldModel = model_class(spaces, config_class.model_validate(config))
    return world
