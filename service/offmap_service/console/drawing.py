"""A scene as the JSON that `static/evidence/scene.js` shows."""

import base64
import io
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from offmap.protocol.finding import Finding
from offmap.spaces import Array
from offmap_models.detection.calibrated_rule import CalibratedRule
from offmap_models.diagnosis.heat import peak
from offmap_models.monitoring.detector import Detector
from offmap_models.monitoring.scene import Comparison, Feature, Picture, Scene

_FEATURES_SHOWN = 4
_SCORES_SHOWN = 12
# A picture that does not follow its action differs from the prediction, though the model may redraw it well.
_COMPARISONS = {"changed": "prior", "swapped": "prior", "wrong_view": "prior", "unrecognised": "post"}
# In these, `expected` is a level, which gets a line with this label.
_LEVELS = dict.fromkeys(("empty_grasp", "dropped", "skipped", "off_course"), "good attempts") | {"strayed": "its level"}
_LARGEST_PNG_PIXELS = 96 * 96
_HEAT_STOPS = (0, 0.15, 0.5, 0.8, 1)
_HEAT_RGBA = ((90, 20, 110, 0), (120, 28, 109, 0), (212, 72, 66, 190), (250, 160, 20, 235), (252, 250, 170, 255))
_HEAT_COLOURS = np.transpose(
    [np.interp(np.linspace(0, 1, 256), _HEAT_STOPS, band) for band in np.transpose(_HEAT_RGBA)]
)


def listed(values: Iterable[float], digits: int = 5) -> list[float]:
    """Rounded, which halves the JSON. msgspec writes NaN and infinity as null."""
    return [float(f"{value:.{digits}g}") for value in values]


def draw(scene: Scene, first_step: int, halt_step: int | None) -> dict[str, Any]:
    """`halt_step` lies beyond the scene if that step could not be read."""
    features, highs = scene.features(), scene.nominal_highs()
    scores = dict(zip(scene.detector.names, scene.scores.T, strict=True))
    return {
        **_timeline(scene, first_step, halt_step),
        **_pictures(scene, scene.pictures()),
        "rate": scene.detector.model.spaces.rate,
        "actions": _actions(scene),
        "trace": {name: listed(values) for name, values in traces(scene.detector, scores, scene.nearness).items()},
        "scores": _highest(scene, scores, highs),
        "score_count": len(highs),
        "features_first": _about_a_feature(scene, features),
        "features": [_feature(feature, scene.finding) for feature in features[:_FEATURES_SHOWN]],
        "feature_count": len(features),
    }


def draw_preview(scene: Scene, first_step: int, halt_step: int | None) -> dict[str, Any]:
    """The one picture or plot that shows the change. The picture is that of the focus alone."""
    features = scene.features()[:1]
    if not _about_a_feature(scene, features) and (pictures := (one := scene.at_focus()).pictures()):
        return _pictures(one, pictures[:1]) | {"features": []}
    charted = [_feature(feature, scene.finding) for feature in features]
    return _timeline(scene, first_step, halt_step) | {"pictures": [], "features": charted}


def _timeline(scene: Scene, first_step: int, halt_step: int | None) -> dict[str, Any]:
    return {
        "steps": list(range(first_step, first_step + len(scene.steps))),
        "focus": scene.focus,
        "halt_step": halt_step,
        "seconds": _seconds(scene) if halt_step == first_step + scene.focus else None,
    }


def _about_a_feature(scene: Scene, features: list[Feature]) -> bool:
    if not features:
        return False
    key = scene.finding and scene.detector.model.spaces.observations.get(scene.finding.key or "")
    invalid = not np.isfinite(features[0].measured[scene.focus])
    return invalid or (scene.finding is not None and not (key and key.kind == "image"))


def _pictures(scene: Scene, pictures: list[Picture]) -> dict[str, Any]:
    images, offered = _Images(), list(pictures[0].comparisons) if pictures else []
    wanted = _COMPARISONS.get(scene.finding.kind if scene.finding else "") or (scene.blamed and scene.blamed.side)
    return {
        "comparison": wanted if wanted in offered else next(iter(offered), None),
        "pictures": [_picture(picture, scene.finding, scene.focus, images) for picture in pictures],
        "images": images.urls,
    }


def traces(detector: Detector, scores: Mapping[str, Array], nearness: Array | None) -> dict[str, Array]:
    """What is charted of the scores. Nearness ends at a halt, and means nothing under another rule."""
    found = {name: scores[name] for name in ("kl", "kl_bound") if name in scores}
    if nearness is None or detector.rule != CalibratedRule.name:
        return found
    return found | {"nearness": np.minimum(nearness, 1)}


def _seconds(scene: Scene) -> list[float] | None:
    """From the focus, for a model with a rate. By the sensor's clock if it is sound, so that a gap shows."""
    if not (rate := scene.detector.model.spaces.rate):
        return None
    times = scene.steps["time"]
    if not (np.isfinite(times).all() and (np.diff(times) > 0).all()):
        times = np.arange(len(times)) / rate
    return listed(times - times[scene.focus], 7)


def _actions(scene: Scene) -> list[list[tuple[str, str]] | None]:
    """For each step, the name and value of each part of the action that led to it."""
    if choices := scene.detector.actions:
        pairs = zip(scene.rows, scene.steps["action"][:, 0].tolist(), strict=True)
        return [[("", choices.get(action, f"action {action:g}"))] if row else None for row, action in pairs]
    actions = scene.detector.model.spaces.actions
    parts = len(actions.low)
    names = actions.names or (["action"] if parts == 1 else [f"action[{index}]" for index in range(parts)])
    return [
        [(name, f"{value:.6g}") for name, value in zip(names, action, strict=True)] if row else None
        for row, action in zip(scene.rows, scene.steps["action"], strict=True)
    ]


def _highest(scene: Scene, scores: dict[str, Array], highs: dict[str, list[float]]) -> list[dict[str, Any]]:
    """The score that fired, then those furthest above their nominal high at the focus."""
    fired, at = scene.blamed and scene.blamed.name, scene.focus

    def rank(name: str) -> tuple[bool, float]:
        return name == fired, np.nan_to_num(scores[name][at] / highs[name][at]) if highs[name][at] > 0 else 0

    return [
        {"name": name, "values": listed(scores[name]), "highs": listed(highs[name]), "fired": name == fired}
        for name in sorted(highs, key=rank, reverse=True)[:_SCORES_SHOWN]
    ]


def _feature(feature: Feature, finding: Finding | None) -> dict[str, Any]:
    lines = {"commanded": feature.commanded, "expected": feature.expected}
    if finding and finding.feature == feature.name and finding.kind in _LEVELS:
        lines[_LEVELS[finding.kind]] = np.full(len(feature.measured), finding.expected, float)
    known = {name: listed(values, 7) for name, values in lines.items() if np.isfinite(values).any()}
    return {"name": feature.name, "measured": listed(feature.measured, 7), **known}


class _Images:
    """The scene's images as data: URLs. One that repeats is kept once."""

    def __init__(self) -> None:
        self.urls: list[str] = []
        self._indices: dict[tuple[tuple[int, ...], bytes], int] = {}

    def add(self, images: Array) -> list[int]:
        """Their indices in `urls`. Images have no channel, or those of RGB or RGBA."""
        indices = []
        for image in np.nan_to_num(images).clip(0, 255).round().astype(np.uint8):
            indices.append(self._indices.setdefault((image.shape, image.tobytes()), len(self.urls)))
            if indices[-1] == len(self.urls):
                self.urls.append(_data_url(Image.fromarray(image)))
        return indices

    def add_frames(self, images: Array) -> list[int]:
        """Anything but three channels, such as a stack of frames, is shown as their mean."""
        return self.add(images if images.shape[-1] == 3 else images.mean(-1))


def _data_url(image: Image.Image) -> str:
    kind = "png" if image.mode == "RGBA" or image.width * image.height <= _LARGEST_PNG_PIXELS else "jpeg"
    buffer = io.BytesIO()
    image.save(buffer, kind, compress_level=3, quality=80)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _picture(picture: Picture, finding: Finding | None, focus: int, images: _Images) -> dict[str, Any]:
    _, height, width, _ = picture.seen.shape
    pixel = finding.pixel if finding and finding.key == picture.key else None
    comparisons = {
        kind: {
            "expected": None if comparison.expected is None else images.add_frames(comparison.expected),
            # One scale serves all steps, so that the calm ones look calm.
            "heat": images.add(_HEAT_COLOURS[(comparison.heat / comparison.full * 255).clip(0, 255).astype(int)]),
            "places": _places(comparison) if pixel else None,
        }
        for kind, comparison in picture.comparisons.items()
    }
    return {
        "key": picture.key,
        "width": width,
        "height": height,
        "seen": images.add_frames(picture.seen),
        "found": {"index": focus, "place": _shares(pixel, (width, height))} if pixel else None,
        "comparisons": comparisons,
    }


def _places(comparison: Comparison) -> list[list[float] | None]:
    """The ring's centre in each step: where the difference peaks, if it is large."""
    return [
        _shares(peak(each), each.shape[::-1]) if each.max() > comparison.full / 2 else None for each in comparison.heat
    ]


def _shares(point: tuple[int, int], lengths: Iterable[int]) -> list[float]:
    return [(place + 0.5) / length for place, length in zip(point, lengths, strict=True)]
