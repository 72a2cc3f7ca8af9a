"""The figures of Zollicoffer et al. 2025, "Novelty Detection in Reinforcement Learning with World Models".

"At most 0.01" is written as 0.01, and "at least 0.99" as 0.99.
"""

from typing import TypeAlias

Figures: TypeAlias = tuple[float, float, float, float, float, float]
"""Mean delay and AUC of the KL bound, then of PP-Mare, then of RIQN."""
_METHODS = ("kl-bound", "pp-mare", "riqn")

# Tables 3, 4 and 5. HeavyKey is described in Appendix E, but is in no table.
CELLS: dict[str, dict[str, Figures | None]] = {
    "doorkey": {
        "BrokenDoor": (0.01, 0.939, 0.017, 0.784, 2.56, 0.920),
        "ActionFlip": (0.01, 0.991, 0.105, 0.962, 2.34, 0.890),
        "Teleport": (0.01, 0.992, 0.080, 0.959, 6.29, 0.950),
        "HeavyKey": None,
        "LavaGap": (0.110, 0.732, 0.170, 0.765, 0.01, 0.760),
        "DoorGone": (0.120, 0.940, 0.080, 0.685, 0.066, 0.600),
    },
    "freeway": {
        "InvisibleCars": (0.01, 0.99, 2.33, 0.99, 2.87, 0.938),
        "ColorCars": (0.01, 0.99, 1.84, 0.99, 2.62, 0.99),
        "FrozenCars": (0.01, 0.985, 2.60, 0.931, 0.502, 0.980),
    },
    "boxing": {
        "OneArm": (52.6, 0.708, 22.5, 0.605, 347.5, 0.505),
        "BodySwitch": (0.01, 0.99, 6.30, 0.915, 509.3, 0.380),
        "Doppleganger": (0.01, 0.99, 5.4, 0.862, 103.1, 0.401),
    },
    "kangaroo": {
        "FloorSwap": (9.9, 0.787, 85.2, 0.281, 166.3, 0.541),
        "Difficulty+": (0.01, 0.99, 42.5, 0.99, 94.2, 0.99),
        "DisableMonkey": (0.960, 0.99, 41.3, 0.937, 93.1, 0.710),
    },
    "seaquest": {
        "DisableEnemy": (0.202, 0.962, 111.6, 0.678, 45.3, 0.272),
        "GravityDrift": (45.8, 0.949, 24.1, 0.882, 157.3, 0.390),
        "UnlimitedOxygen": (0.01, 0.99, 3.73, 0.938, 16.0, 0.701),
    },
    "cartpole": {
        "LowPerturb": (51.9, 0.799, 45.4, 0.529, 6.20, 0.915),
        "HighPerturb": (49.2, 0.774, 43.7, 0.522, 5.75, 0.890),
        "LowNoise": (24.1, 0.853, 61.3, 0.600, 3.67, 0.99),
        "HighNoise": (2.86, 0.99, 22.7, 0.840, 3.33, 0.923),
        "LowDamp": (20.2, 0.784, 110.8, 0.395, 5.33, 0.543),
        "HighDamp": (25.0, 0.770, 94.5, 0.448, 1.66, 0.520),
    },
    "walker": {
        "LowPerturb": (0.01, 0.99, 18.7, 0.725, 8.11, 0.743),
        "HighPerturb": (0.01, 0.99, 7.16, 0.798, 7.80, 0.715),
        "LowNoise": (17.6, 0.573, 50.9, 0.407, 2.73, 0.883),
        "HighNoise": (1.48, 0.911, 21.1, 0.546, 2.10, 0.986),
        "LowFriction": (17.25, 0.961, 2.37, 0.943, 10.55, 0.700),
        "HighFriction": (5.93, 0.99, 1.98, 0.962, 13.6, 0.722),
    },
    "quadruped": {
        "LowPerturb": (1.00, 0.908, 1.00, 0.793, 13.3, 0.806),
        "HighPerturb": (1.30, 0.901, 1.26, 0.830, 12.7, 0.883),
        "LowNoise": (24.8, 0.839, 17.3, 0.645, 4.70, 0.850),
        "HighNoise": (3.82, 0.99, 3.94, 0.821, 4.02, 0.980),
        "LowDamp": (89.8, 0.512, 49.1, 0.448, 94.3, 0.426),
        "HighDamp": (112.9, 0.507, 52.86, 0.415, 103.0, 0.489),
    },
    "humanoid": {
        "LowPerturb": (44.4, 0.925, 17.9, 0.833, 64.8, 0.854),
        "HighPerturb": (0.01, 0.99, 15.2, 0.849, 32.3, 0.983),
        "LowNoise": (9.05, 0.755, 157.0, 0.363, 2.16, 0.919),
        "HighNoise": (0.01, 0.99, 258.5, 0.372, 1.50, 0.982),
        "LowFriction": (59.8, 0.748, 17.3, 0.853, 53.1, 0.549),
        "HighFriction": (18.75, 0.845, 8.10, 0.822, 12.7, 0.480),
    },
}
# Table 7: delay and AUC on Freeway, of the KL bound on a transformer and of PP-Mare on a diffusion model.
_FAMILIES = {
    "transformer": {"InvisibleCars": (8.35, 0.771), "ColorCars": (2.83, 0.876), "FrozenCars": (13.4, 0.681)},
    "diffusion": {"InvisibleCars": (0.01, 0.978), "ColorCars": (0.01, 0.977), "FrozenCars": (0.01, 0.988)},
}


def published(env: str, novelty: str, method: str, arch: str) -> tuple[float | None, float | None]:
    """The paper's delay and AUC for a method. A method that the paper lacks is compared with its KL bound."""
    family = arch.partition("-")[0]
    if family in _FAMILIES and method != "riqn":
        comparable = method != "pp-mare" or family == "diffusion"
        return _FAMILIES[family].get(novelty, (None, None)) if env == "freeway" and comparable else (None, None)
    figures = CELLS.get(env, {}).get(novelty)
    place = 2 * _METHODS.index(method) if method in _METHODS else 0
    return (figures[place], figures[place + 1]) if figures else (None, None)
