"""What `offmap inspect` says, as plain data and as text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from offmap.spaces import Key, shape_text
from offmap_models.logs.episode import Episode
from offmap_models.logs.summary import column_lines, gap_lines, gaps
from offmap_models.storage.model_folder import Model

_MOST_NAMES = 40
_MOST_CHANNELS = 12


def model_facts(model: Model) -> dict[str, Any]:
    calibrations = {
        source: {
            "threshold": calibration.thresholds.threshold,
            "budget": calibration.budget_text(),
            "episodes": calibration.episodes,
            "steps": calibration.steps,
            "longest_episode": calibration.longest_episode,
            "channels": calibration.channels,
            "bound_rate": msgspec.to_builtins(calibration.bound_rate),
        }
        for source, calibration in model.calibrations.items()
    }
    return {
        "name": model.name,
        "family": model.family,
        "digest": model.digest,
        "parameters": sum(each.numel() for each in model.load().parameters()) if model.has_network else 0,
        "h_size": model.h_size,
        "spaces": msgspec.to_builtins(model.spaces),
        "origin": model.description.origin,
        "calibrations": calibrations,
    }


def model_lines(model: Model) -> Iterator[str]:
    facts = model_facts(model)
    network = f"{model.family}, {facts['parameters']:,} parameters" if model.has_network else "no neural network"
    yield f"model {model.name}: {network}, digest {model.digest[:12]}"
    if model.spaces.rate:
        yield f"  rate: {model.spaces.rate:.4g} Hz"
    for name, key in model.spaces.observations.items():
        yield f"  observation {name}: {_key_text(key)}{_names(key.names)}"
    actions = model.spaces.actions
    yield f"  action: {actions if actions.bounded else f'{actions.kind}, {actions.width}'}{_names(actions.names)}"
    yield f"  h: {model.h_size} values" if model.h_size else "  h: takes none from an agent"
    if model.description.origin:
        yield "  origin: " + ", ".join(f"{name} {value}" for name, value in model.description.origin.items())
    for source, calibration in facts["calibrations"].items():
        whose = " for an agent's own h" if source == "agent" else ""
        yield f"  calibration{whose}: threshold {calibration['threshold']:.1f}, {calibration['budget']}"
        yield "    on {episodes:,} episodes, {steps:,} rows, the longest {longest_episode:,}".format(**calibration)
        yield f"    channels: {_channels_text(calibration['channels'])}"
        if rate := model.calibrations[source].bound_rate:
            yield f"    {rate}"
    if not model.calibrations:
        yield "  UNCALIBRATED: it halts nobody until `offmap calibrate` has run"


def _channels_text(names: Sequence[str]) -> str:
    """A robot has several for each joint."""
    if len(names) <= _MOST_CHANNELS:
        return ", ".join(names)
    return f"{len(names):,}, such as {', '.join(names[:: len(names) // 4 + 1])} (--json lists them all)"


def _key_text(key: Key) -> str:
    if key.kind == "discrete":
        return f"discrete, {key.classes} classes"
    resized = f", resized from {shape_text(key.source_shape)}" if key.source_shape else ""
    return f"{key.kind}{f' ({key.content})' if key.content else ''} {shape_text(key.shape)}{resized}"


def _names(names: Sequence[str] | None) -> str:
    if names and len(names) > _MOST_NAMES:
        return f" ({', '.join(names[:8])}, ..., {names[-1]})"
    return f" ({', '.join(names)})" if names else ""


def log_facts(episodes: Sequence[Episode]) -> dict[str, Any]:
    return _sizes(episodes) | {
        "rate": episodes[0].rate,
        "failed": [{"episode": each.name, "onset": each.onset} for each in episodes if each.failed],
        "tasks": Counter(each.task for each in episodes if each.task),
        "left_out": {name: why for episode in episodes for name, why in episode.left_out.items()},
        "gaps": [{"episode": episode.name} | gap._asdict() for episode in episodes for gap in gaps(episode)],
        "silences": [{"episode": each.name, "topic": each.silence.key} for each in episodes if each.silence],
    }


def _sizes(episodes: Sequence[Episode]) -> dict[str, Any]:
    """An array has an entry for each shape and type that it comes in."""
    lengths = [episode.rows for episode in episodes]
    arrays = Counter(
        (name, *column, episode.action_names if name == "action" else episode.feature_names.get(name))
        for episode in episodes
        for name, column in episode.columns.items()
        if name in ("action", "h", *episode.keys) and all(column.shape)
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
    facts = _sizes(episodes)
    yield "{episodes:,} episodes, {rows:,} rows: {shortest:,} to {longest:,} each, median {median:,}".format(**facts)
    for array in facts["arrays"]:
        some = f", in {array['episodes']:,} episodes" if array["episodes"] < len(episodes) else ""
        yield f"  {array['name']}: {shape_text(array['shape'])}, {array['dtype']}{_names(array['columns'])}{some}"
    if (declared := episodes[0].actions) and declared.bounded:
        yield f"  declared action space: {declared}"
    yield from (f"  {line}" for line in (*column_lines(episodes), *gap_lines(episodes)))
    if failed := [episode for episode in episodes if episode.failed]:
        yield f"  marked as failed: {len(failed):,} episodes, such as {failed[0].name}"
    for task, count in Counter(each.task for each in episodes if each.task).most_common(_MOST_CHANNELS):
        yield f"  task of {count:,} episodes: {task:.200}"
    rates = [episode.rate for episode in episodes if episode.rate]
    if rates and max(rates) > 1.1 * min(rates):
        yield f"  the episodes' rates differ, from {min(rates):.4g} to {max(rates):.4g} Hz"
