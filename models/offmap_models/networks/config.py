"""The sizes of an RSSM. Stored in `model.json`, so a new field needs a default that keeps old models as they were."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class LatentConfig(Stored):
    deter: PositiveInt
    groups: PositiveInt
    classes: PositiveInt
    unimix: float = Field(0.0, ge=0, lt=1)
    """The share of each latent distribution that is uniform."""
    kl_scale: float = 1.0
    kl_balance: float = 0.8
    free_nats: float = 0.0
    """Training ignores a KL below this. Scores never do."""
    h_0: Literal["row-0", "zeros"] = "row-0"

    @property
    def stoch(self) -> int:
        return self.groups * self.classes


class RSSMConfig(LatentConfig):
    hidden: PositiveInt
    activation: Literal["elu", "silu"]
    layer_norm: bool
    images: Literal["patch", "conv"]
    image_depth: PositiveInt
    mlp_layers: PositiveInt
    mlp_units: PositiveInt
    head_layers: PositiveInt
    head_units: PositiveInt
