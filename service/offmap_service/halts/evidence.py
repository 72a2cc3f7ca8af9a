"""The steps that led to a halt, as an episode file."""

import io
import json
from typing import Any

import numpy as np

from offmap.protocol import episode_file, step_data
from offmap.protocol.halt import Halt
from offmap.protocol.messages import Excerpt
from offmap.spaces import Actions, Array, Key, Steps
from offmap_models.monitoring.detector import Detector
from offmap_service.models.served_models import LoadedModel


def decode(content: bytes) -> tuple[dict[str, Array], dict[str, Any]]:
    """Its arrays and its metadata."""
    with np.load(io.BytesIO(content), allow_pickle=False) as archive:
        arrays = dict(archive)
    return arrays, json.loads(str(arrays[episode_file.METADATA_ARRAY]))


def steps_of(arrays: dict[str, Array], detector: Detector, name: str, first: bool) -> Steps:
    """Raises `InputError` if they do not fit the model, which is served as `name`."""
    return detector.model.spaces.pack_rows(
        {key: array for key, array in arrays.items() if episode_file.is_observation(key)},
        arrays["action"],
        arrays.get("h"),
        first=first,
        time=arrays.get(episode_file.CLOCK),
        h_size=detector.h_size,
        taker=f"model {name}",
    )


def encode(halt: Halt, excerpt: Excerpt, version: LoadedModel) -> bytes:
    """`excerpt` has passed `check_excerpt`. Raises `InputError` if one of its frames is broken."""
    detector, spaces = version.detector(excerpt.source), version.model.spaces
    records = (step_data.unpack(spaces, detector.dtype, data) for data in excerpt.steps)
    steps = np.frombuffer(b"".join(records), detector.dtype)
    arrays: dict[str, Array] = {name: steps["observation"][name] for name in spaces.observations}
    is_index = spaces.actions.kind == "discrete" and len(spaces.actions.low) == 1
    arrays["action"] = steps["action"][:, 0] if is_index else steps["action"]
    arrays["is_first"] = np.arange(len(steps)) + excerpt.step == 0
    arrays["time"] = np.array(excerpt.times)
    if spaces.rate and not np.isnan(steps["time"]).all():
        arrays[episode_file.CLOCK] = steps["time"]
    if detector.h_size:
        arrays["h"] = steps["h"]
    described: dict[str, Key | Actions] = {**spaces.observations, "action": spaces.actions}
    metadata: dict[str, Any] = {
        "halt": halt.id,
        "kind": halt.kind,
        "halt_cause": halt.cause,
        "halt_reason": halt.reason,
        "halt_step": halt.step,
        "agent": halt.agent,
        "first_step": excerpt.step,
        "first_row": 0,
        "task": excerpt.task,
        "source": excerpt.source,
        "judge": detector.digest,
        "model": version.model.digest,
        "score_names": detector.names,
        "threshold": detector.threshold,
        "names": {name: each.names for name, each in described.items() if each.names},
        "periods": {name: key.periods for name, key in spaces.observations.items() if key.periods},
        "rate": spaces.rate,
    }
    scores = np.full((len(steps), len(detector.names)), np.nan)
    arrays["offmap_state"] = detector.initial_state()
    if excerpt.judge == detector.digest:
        for row, values in zip(scores, excerpt.scores, strict=True):
            row[: len(values)] = values
        if excerpt.state is not None:
            arrays["offmap_state"] = np.frombuffer(excerpt.state, np.float32)
            metadata["first_row"] = excerpt.row
    with np.errstate(over="ignore"):
        arrays["offmap_scores"] = scores.astype(np.float32)
    return episode_file.encode(arrays, metadata)
