"""The family with no network. Its only scores are those that a calibration fits, so it needs few episodes."""

from offmap_models.networks.config import Stored
from offmap_models.worlds.families import NO_NETWORK
from offmap_models.worlds.family import Family, Fitted, Preset

FAMILY = Family(Stored, {"none": Preset(NO_NETWORK, {}, learns=False)}, build=None, fit=lambda training: Fitted(None))
