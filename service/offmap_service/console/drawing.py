"""A scene as the JSON that `static/scene.js` shows. An image key's steps travel as one PNG, top to bottom."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

from offmap.spaces import Array
from offmap_models.diagnosis.place import peak
from offmap_models.monitoring.scene import Picture, Scene

_FEATURES_SHOWN = 4
# Of 255. Without a floor, the rounding errors of a step in which nothing is wrong would glow.
_LEAST_FULL_HEAT = 16.0
_HEAT_STOPS = (0, 0.15, 0.5, 0.8, 1)
_HEAT_RGBA = ((90, 20, 110, 0), (120, 28, 109, 0), (212, 72, 66, 190), (250, 160, 20, 235), (252, 250, 170, 255))


def listed(values: Any) -> list[float]:
    """With five digits, which halves the JSON. msgspec writes NaN and infinity as null."""
    return [float(f"{value:.5g}") for value in values]


def draw(scene: Scene, first_step: int) -> dict[str, Any]:
    detector, blame = scene.detector, scene.blame()
    channel = blame.channel if blame else None
    spec = detector.specs.get(channel or "")
    subject, side = spec and spec.key, (spec and spec.side) or "prior"
    pictures = sorted(scene.pictures(channel), key=lambda picture: picture.key != subject)
    features = scene.features(channel)
    return {
        "steps": list(range(first_step, first_step + len(scene.steps))),
        "focus": scene.focus,
        "channel": channel,
        "too_calm": blame is not None and not blame.is_error,
        "subject": subject,
        "side": side,
        "actions": [None if row == 0 else listed(a) for row, a in zip(scene.rows, scene.steps["action"], strict=True)],
        "scores": {name: listed(values) for name, values in zip(detector.names, scene.scores.T, strict=True)},
        "nominal_highs": {name: listed(values) for name, values in scene.nominal_highs().items()},
        "cusum": None if scene.cusum is None else listed(scene.cusum),
        "threshold": detector.threshold,
        "pictures": [_picture(picture, scene.focus) for picture in pictures],
        "feature_count": len(features),
        "features": [
            {
                "name": feature.name,
                "observed": feature.observed.tolist(),
                "predicted": feature.predicted.tolist(),
                "stuck": feature.stuck,
                "deviation": feature.deviation if detector.calibrated else None,
            }
            for feature in features[:_FEATURES_SHOWN]
        ],
    }


def _picture(picture: Picture, focus: int) -> dict[str, Any]:
    _, height, width, _ = picture.seen.shape
    sides = {side: _comparison(expected, picture.heat(side), focus) for side, expected in picture.expected.items()}
    return {"key": picture.key, "width": width, "height": height, "seen": _frames(picture.seen), "sides": sides}


def _comparison(expected: Array, heat_maps: Array, focus: int) -> dict[str, Any]:
    """One scale serves all steps, so that the calm ones look calm."""
    full = max(float(heat_maps[focus].max()), _LEAST_FULL_HEAT)
    strip = Image.fromarray(_pixels(np.vstack(list(heat_maps)) * (255 / full)))
    colours = [np.interp(np.linspace(0, 1, 256), _HEAT_STOPS, band) for band in np.transpose(_HEAT_RGBA)]
    strip.putpalette(_pixels(np.transpose(colours)).tobytes(), "RGBA")
    peaks = [peak(each) if each.max() > full / 2 else None for each in heat_maps]
    return {"expected": _frames(expected), "heat": _png(strip), "peaks": peaks}


def _frames(images: Array) -> str:
    """Anything but three channels, such as a stack of frames, is shown as their mean."""
    strip = images.reshape(-1, *images.shape[2:])
    return _png(Image.fromarray(_pixels(strip if strip.shape[-1] == 3 else strip.mean(-1))))


def _pixels(values: Array) -> Array:
    pixels: Array = np.nan_to_num(values).clip(0, 255).round().astype(np.uint8)
    return pixels


def _png(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=3)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
