"""The native episode file: Dreamer's `.npz`, plus a format version and JSON metadata."""

import io
import json
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from offmap.spaces import Array, is_image

FORMAT_VERSION = 1
VERSION_ARRAY = "format_version"
METADATA_ARRAY = "metadata"
CLOCK = "offmap_clock"
"""The sensor's own time, in seconds. The array `time` is when a row was logged, which says nothing of the rate."""

_BOOKKEEPING = frozenset(
    {"action", "reward", "discount", "h", "time", "logprob", "is_first", "is_last", "is_terminal"}
    | {"done", "terminated", "truncated", VERSION_ARRAY, METADATA_ARRAY}
)


def is_observation(name: str) -> bool:
    """Whether an array of this name in an episode file is part of the observation."""
    return name not in _BOOKKEEPING and not name.startswith(("offmap_", "log_", "log/"))


def bare_key(shape: tuple[int, ...], dtype: np.dtype[Any]) -> str:
    """The name of an observation that is a single array."""
    return "image" if is_image(shape, dtype) else "state"


def encode(arrays: Mapping[str, Array], metadata: Mapping[str, Any]) -> bytes:
    """The bytes of an episode file. Row t of `arrays["action"]` is the action that led to row t."""
    header = {VERSION_ARRAY: np.array(FORMAT_VERSION), METADATA_ARRAY: np.array(json.dumps(metadata))}
    buffer = io.BytesIO()
    # np.savez_compressed has no fast level, and takes keys such as "file" for its own arguments.
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in {**arrays, **header}.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    return buffer.getvalue()
