"""From a halt's stored evidence to its scene."""

from typing import Any

import numpy as np

from offmap.protocol.halt import Halt
from offmap_models.monitoring.detector import Detector
from offmap_models.monitoring.scene import Scene
from offmap_service.console.drawing import draw, draw_preview
from offmap_service.halts.evidence import decode, steps_of
from offmap_service.models.served_models import Served

# 10 s at 30 Hz. The file may hold thousands of steps, which are too many to send as pictures.
_STEPS_SHOWN = 300


def draw_evidence(halt: Halt, evidence: bytes, served: Served, preview: bool = False) -> dict[str, Any]:
    """`exact` says whether the detector that saw the steps is still here. If not, the present one starts afresh."""
    arrays, metadata = decode(evidence)
    detector = _detector(served, halt.agent, metadata)
    state, fresh, first_step = arrays["offmap_state"], detector.initial_state(), metadata["first_step"]
    # An earlier release may have laid out the same detector's state otherwise.
    exact = detector.digest == metadata["judge"] and state.size == fresh.size
    start = (metadata["first_row"], state) if exact else (0, fresh)
    spaces, steps = detector.model.spaces, steps_of(arrays, detector, served.name, first=False)
    focus = len(steps) - 1 if halt.step is None else int(np.clip(halt.step - first_step, 0, len(steps) - 1))
    before = len(steps) if all(key.kind != "image" for key in spaces.observations.values()) else _STEPS_SHOWN
    scene = Scene.play(detector, [steps], start, focus, before, after=_STEPS_SHOWN, reported=halt.finding)
    return (draw_preview if preview else draw)(scene, first_step + focus - scene.focus, halt.step) | {"exact": exact}


def _detector(served: Served, agent: str, metadata: dict[str, Any]) -> Detector:
    present = served.current.detector(metadata["source"])
    known = filter(None, [served.origin.detectors.get(metadata["source"]), present])
    candidates = (each for detector in known for each in (detector.for_agent(agent), detector))
    return next((each for each in candidates if each.digest == metadata["judge"]), present.for_agent(agent))
