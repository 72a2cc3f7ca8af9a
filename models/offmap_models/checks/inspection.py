"""What `offmap inspect` says, as plain data and as text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from offmap.spaces import Key, shape_text
from offmap_models.logs.episode import Episode
from offmap_models.storage.model_folder import Model

_MOST_NAMES = 40


def model_facts(model: Model) -> dict[str, Any]:
    calibrations = {
        source: {
            "threshold": calibration.thresholds.threshold,
            "budget": calibration.budget_text(),
            "episodes": calibration.episodes,
            "steps": calibration.steps,
            "longest_episode": calibration.longest_episode,
            "channels": calibration.channels,
        }
        for source, calibration in model.calibrations.items()
    }
    return {
        "name": model.name,
        "family": model.family,
        "digest": model.digest,
        "parameters": _parameters(model),
        "h_size": model.h_size,
        "spaces": msgspec.to_builtins(model.spaces),
        "origin": model.description.origin,
        "calibrations": calibrations,
    }


def _parameters(model: Model) -> int:
    return sum(parameter.numel() for parameter in model.load().parameters())


def model_lines(model: Model) -> Iterator[str]:
    facts = model_facts(model)
    yield f"model {model.name}: {model.family}, {facts['parameters']:,} parameters, digest {model.digest[:12]}"
    for name, key in model.spaces.observations.items():
        yield f"  observation {name}: {_key_text(key)}{_names(key.names)}"
    yield f"  action: {model.spaces.actions}{_names(model.spaces.actions.names)}"
    yield f"  h: {model.h_size} values" if model.h_size else "  h: takes none from an agent"
    if model.description.origin:
        yield "  origin: " + ", ".join(f"{name} {value}" for name, value in model.description.origin.items())
    for source, calibration in facts["calibrations"].items():
        whose = " for an agent's own h" if source == "agent" else ""
        yield f"  calibration{whose}: threshold {calibration['threshold']:.1f}, {calibration['budget']}"
        yield "    on {episodes:,} episodes, {steps:,} rows, the longest {longest_episode:,}".format(**calibration)
        yield f"    channels: {', '.join(calibration['channels'])}"
    if not model.calibrations:
        yield "  UNCALIBRATED: it halts nobody until `offmap calibrate` has run"


def _key_text(key: Key) -> str:
    if key.kind == "discrete":
        return f"discrete, {key.classes} classes"
    resized = f", resized from {shape_text(key.source_shape)}" if key.source_shape else ""
    return f"{key.kind} {shape_text(key.shape)}{resized}"


def _names(names: Sequence[str] | None) -> str:
    return f" ({', '.join(names[:_MOST_NAMES])}{', ...' if len(names) > _MOST_NAMES else ''})" if names else ""


def log_facts(episodes: Sequence[Episode]) -> dict[str, Any]:
    """An array has an entry for each shape and type that it comes in."""
    lengths = [episode.rows for episode in episodes]
    arrays = Counter(
        (name, *column, episode.action_names if name == "action" else episode.feature_names.get(name))
        for episode in episodes
        for name, column in episode.columns.items()
        if name in ("action", "h", *episode.keys)
    )
    return {
        "episodes": len(episodes),
        "rows": sum(lengths),
        "shortest": min(lengths),
        "median": int(np.median(lengths)),
        "longest": max(lengths),
        "arrays": [
            {"name": name, "shape": shape, "dtype": dtype.name, "columns": columns, "episodes": count}
            for (name, shape, dtype, columns), count in arrays.items()
        ],
    }


def log_lines(episodes: Sequence[Episode]) -> Iterator[str]:
    facts = log_facts(episodes)
    yield "{episodes:,} episodes, {rows:,} rows: {shortest:,} to {longest:,} each, median {median:,}".format(**facts)
    for array in facts["arrays"]:
        some = f", in {array['episodes']:,} episodes" if array["episodes"] < len(episodes) else ""
        yield f"  {array['name']}: {shape_text(array['shape'])}, {array['dtype']}{_names(array['columns'])}{some}"
    if declared := episodes[0].actions:
        yield f"  declared action space: {declared}"
