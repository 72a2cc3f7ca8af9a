"""From a halt's stored evidence to its scene."""

import io
import json
from typing import Any

import numpy as np

from offmap.protocol.episode_file import CLOCK, METADATA_ARRAY, is_observation
from offmap.protocol.halt import Halt
from offmap_models.monitoring.detector import Detector
from offmap_models.monitoring.scene import Scene
from offmap_service.console.drawing import draw
from offmap_service.models.served_models import Served


def draw_evidence(halt: Halt, evidence: bytes, served: Served) -> dict[str, Any]:
    """`exact` says whether the detector that saw the steps is still here. If not, the present one starts afresh."""
    with np.load(io.BytesIO(evidence), allow_pickle=False) as archive:
        arrays = dict(archive)
    metadata = json.loads(str(arrays[METADATA_ARRAY]))
    detector = _detector(served, metadata)
    exact, first_step = detector.digest == metadata["judge"], metadata["first_step"]
    start = (metadata["first_row"], arrays["offmap_state"]) if exact else (0, detector.initial_state())
    observations = {name: array for name, array in arrays.items() if is_observation(name)}
    steps = detector.model.spaces.pack_rows(
        observations,
        arrays["action"],
        arrays.get("h"),
        first=False,
        time=arrays.get(CLOCK),
        h_size=detector.h_size,
        taker=f"model {served.name}",
    )
    focus = len(steps) - 1 if halt.step is None else int(np.clip(halt.step - first_step, 0, len(steps) - 1))
    scene = Scene.play(detector, [steps], start, focus, before=len(steps), after=len(steps))
    return draw(scene, first_step, halt.step) | {"exact": exact}


def _detector(served: Served, metadata: dict[str, Any]) -> Detector:
    original = served.origin.detectors.get(metadata["source"])
    if original is not None and original.digest == metadata["judge"]:
        return original
    return served.current.detector(metadata["source"])
