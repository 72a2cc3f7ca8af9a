"""What one step of each preset costs on a 64x64 RGB image: python -m benchmarks.speed.families [ARCH]...

The models are untrained, since time does not depend on the weights.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from benchmarks.speed.scoring import detector_call, flops, microseconds
from offmap.spaces import Actions, Key, Spaces
from offmap_models.drills.catches import table
from offmap_models.monitoring.detector import Detector
from offmap_models.storage.model_folder import create_model
from offmap_models.worlds import families

SPACES = Spaces({"image": Key("image", (64, 64, 3))}, Actions("discrete", (0,), (2,)))
ARCHS = ("small", "medium", "paper", "transformer", "transformer-paper", "diffusion", "diffusion-paper")
_BATCH = 32
_SECONDS = 0.5
# Past this, a step is bound by arithmetic, and a batch would take many seconds to show no gain.
_MOST_BATCHED_MFLOP = 1000


def cost(arch: str, scratch: Path) -> list[str]:
    preset = families.PRESETS[arch]
    world = families.build(preset.family, SPACES, preset.config)
    detector = Detector(create_model(scratch / arch, world, preset.family, preset.config, origin={}))
    steps = np.zeros(_BATCH, SPACES.dtype())
    steps["observation"]["image"] = np.random.default_rng(0).integers(256, size=(_BATCH, 64, 64, 3))
    arithmetic = flops(world) / 1e6
    batches = (1, _BATCH) if arithmetic < _MOST_BATCHED_MFLOP else (1,)
    times = microseconds({str(batch): detector_call(detector, steps, batch) for batch in batches}, _SECONDS)
    return [
        arch,
        f"{sum(weight.numel() for weight in world.parameters()) / 1e6:.1f}M",
        f"{detector.initial_state().nbytes / 1e3:,.0f} kB",
        f"{arithmetic:,.0f}",
        *(f"{times[str(batch)] / batch / 1e3:.2f}" if batch in batches else "-" for batch in (1, _BATCH)),
        detector.scorer.engine.name,
    ]


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        rows = [cost(arch, Path(scratch)) for arch in sys.argv[1:] or ARCHS]
    print(table(["--arch", "Weights", "State", "MFLOP", "ms, alone", f"ms, in a batch of {_BATCH}", "Engine"], rows))


if __name__ == "__main__":
    main()
