"""What the dynamics model and its compiled engine share. It needs no torch."""

from pydantic import PositiveInt

from offmap_models.networks.config import Layers, Stored

DEGREES_OF_FREEDOM = 5.0
LEAST_LOG_SCALE = -4.5
"""In usual changes. Without a floor, training spends the network on features that are already almost exact."""
LARGEST_INPUT = 10.0
LARGEST_ERROR = 1e4
LONGEST_DELAY = 4
TRIAL_BIAS = 0.1
"""In standard deviations of the feature."""
REGIME_KEEP = 0.97


class DynamicsConfig(Stored):
    units: PositiveInt
    layers: Layers
    regimes: Layers = 1
