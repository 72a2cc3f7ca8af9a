"""`calibration.json`. Version 1 is converted as it is read, and no other code knows it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

import msgspec
import numpy as np

from offmap.errors import InputError
from offmap.protocol.messages import Source
from offmap_models.detection.thresholds import Thresholds
from offmap_models.scores.source import Fit
from offmap_models.storage.versions import decode_versioned, version_of

CALIBRATION_FORMAT = 2


@dataclass(frozen=True, eq=False)
class Calibration:
    """`fits` holds what each score source learned. `palettes` only helps to say where an image changed.

    `fitted_on` holds the identities of the episodes, if they are known.
    """

    channels: tuple[str, ...]
    thresholds: Thresholds
    fits: dict[str, Fit]
    episodes: int
    steps: int
    longest_episode: int
    palettes: Fit = field(default_factory=dict)
    fitted_on: tuple[str, ...] = ()

    def budget_text(self) -> str:
        return self.thresholds.budget_text()


@dataclass(frozen=True)
class _Array:
    dtype: Literal["|b1", "|u1", "|i1", "<u2", "<i2", "<u4", "<i4", "<u8", "<i8", "<f2", "<f4", "<f8"]
    shape: tuple[int, ...]
    data: bytes


_Arrays: TypeAlias = dict[str, _Array]


@dataclass(frozen=True)
class _Common:
    channels: tuple[str, ...]
    thresholds: Thresholds
    episodes: int
    steps: int
    longest_episode: int


@dataclass(frozen=True)
class _Stored(_Common):
    fits: dict[str, _Arrays]
    palettes: _Arrays
    fitted_on: tuple[str, ...]


@dataclass(frozen=True)
class _File:
    format_version: int
    model: str
    sources: dict[Source, _Stored]


def encode_calibrations(digest: str, calibrations: Mapping[Source, Calibration]) -> bytes:
    def stored(each: Calibration) -> _Stored:
        fits = {name: _packed(fit) for name, fit in each.fits.items()}
        sizes = each.episodes, each.steps, each.longest_episode
        return _Stored(each.channels, each.thresholds, *sizes, fits, _packed(each.palettes), each.fitted_on)

    return msgspec.json.encode(
        _File(CALIBRATION_FORMAT, digest, {name: stored(each) for name, each in calibrations.items()})
    )


def read_calibrations(path: Path) -> tuple[str, dict[Source, Calibration]]:
    """The digest of the model that they were made for, and the calibrations."""
    content = path.read_bytes()
    try:
        if version_of(path, content) == 1:
            old = decode_versioned(path, content, _File1, 1)
            return old.model, {name: _from_version_1(each) for name, each in old.sources.items()}
        file = decode_versioned(path, content, _File, CALIBRATION_FORMAT)
        return file.model, {
            name: _calibration(
                each,
                {source: _unpacked(fit) for source, fit in each.fits.items()},
                _unpacked(each.palettes),
                each.fitted_on,
            )
            for name, each in file.sources.items()
        }
    except InputError:
        raise
    except (ValueError, LookupError) as error:
        raise InputError(f"{path} is damaged: {error}") from error


def _calibration(stored: _Common, fits: dict[str, Fit], palettes: Fit, fitted_on: tuple[str, ...] = ()) -> Calibration:
    return Calibration(
        stored.channels,
        stored.thresholds,
        fits,
        stored.episodes,
        stored.steps,
        stored.longest_episode,
        palettes,
        fitted_on,
    )


def _packed(fit: Fit) -> _Arrays:
    arrays = {name: np.asarray(value) for name, value in fit.items()}
    return {name: _Array(array.dtype.str, array.shape, array.tobytes()) for name, array in arrays.items()}  # type: ignore[arg-type]


def _unpacked(arrays: _Arrays) -> Fit:
    return {name: np.frombuffer(each.data, each.dtype).reshape(each.shape).copy() for name, each in arrays.items()}


@dataclass(frozen=True)
class _Features1:
    scales: dict[str, list[float]]
    linear: list[list[float]]
    repeat_rates: list[float] = field(default_factory=list)
    others: list["_Features1"] = field(default_factory=list)


@dataclass(frozen=True)
class _Stored1(_Common):
    features: _Features1 | None
    palettes: dict[str, list[int]] = field(default_factory=dict)
    patch_scales: dict[str, list[float]] = field(default_factory=dict)


@dataclass(frozen=True)
class _File1:
    model: str
    sources: dict[Source, _Stored1]


def _from_version_1(old: _Stored1) -> Calibration:
    fits: dict[str, Fit] = {}
    if old.patch_scales:
        fits["image"] = {name: np.array(scales) for name, scales in old.patch_scales.items()}
    if features := old.features:
        rates = {"repeat_rates": np.array(features.repeat_rates)} if features.repeat_rates else {}
        if sides := {side: np.array(scales) for side, scales in features.scales.items() if side != "linear"}:
            fits["vector"] = sides | rates
        laws = [features, *features.others]
        weights, scales = np.array([law.linear for law in laws]), np.array([law.scales["linear"] for law in laws])
        fits["linear"] = {"weights": weights, "scales": scales} | rates
    return _calibration(old, fits, {key: np.array(cells, int) for key, cells in old.palettes.items()})
