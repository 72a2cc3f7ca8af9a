"""Replayed episodes as one HTML file that needs neither a server nor a network."""

import base64
import hashlib
import re
import time
from collections.abc import Iterable, Iterator
from string import Template
from typing import Any

import msgspec
import numpy as np

from offmap.spaces import Array
from offmap_models.monitoring.replay import Replay, start_of
from offmap_models.monitoring.scene import Scene
from offmap_models.storage.model_folder import Model
from offmap_service.console.assets import FILES, content_security_policy
from offmap_service.console.drawing import draw, listed

# These keep the file small enough to mail, and to open at once.
_MOST_SCENES = 100
_MOST_SCENE_BYTES = 20 << 20
_CHART_BUCKETS = 300
_STEPS_BEFORE, _STEPS_AFTER = 24, 7

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w.-]+)";\n', re.MULTILINE)
_STYLESHEET = re.compile(r'rel="stylesheet" href="console/static/([^"]+)"')
_PAGE = Template("""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="$policy">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>offmap report</title>
<style>$style</style>
<noscript>This report needs JavaScript.</noscript>
<script type="application/json" id="report">$data</script>
<script type="module">$script</script>
</html>
""")


class Report:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._episodes: list[dict[str, Any]] = []
        self._scenes = self._scene_bytes = 0

    def collect(self, replays: Iterable[Replay]) -> Iterator[Replay]:
        """Passes each replay on, having entered it in the report."""
        for replay in replays:
            self._episodes.append(_describe(replay) | {"scene": self._scene(replay)})
            yield replay

    def _scene(self, replay: Replay) -> msgspec.Raw | None:
        if replay.halt_step is None or self._scenes >= _MOST_SCENES or self._scene_bytes >= _MOST_SCENE_BYTES:
            return None
        detector, focus = replay.detector, replay.halt_step - replay.first_step
        start = start_of(detector, replay.episode)
        pieces = replay.episode.steps(detector.model.spaces, detector.h_size, first=start[0] == 0)
        scene = Scene.play(detector, pieces, start, focus, _STEPS_BEFORE, _STEPS_AFTER)
        drawn = msgspec.json.encode(draw(scene, replay.halt_step - scene.focus))
        self._scenes, self._scene_bytes = self._scenes + 1, self._scene_bytes + len(drawn)
        return msgspec.Raw(drawn)

    def html(self) -> bytes:
        model = self._model
        data = {"model": _text(model.name), "digest": model.digest, "time": time.time(), "episodes": self._episodes}
        style = "\n".join(map(_read, _STYLESHEET.findall(_read("index.html"))))
        licence = (FILES["uPlot.min.css"].parent / "uPlot.LICENSE").read_text("utf-8")
        script = "\n".join([f"/* uPlot: {licence} */", _read("uPlot.iife.min.js"), *_modules("report.js").values()])
        policy = content_security_policy(script=_hashed(script), style=_hashed(style), img="data:")
        # Without a "<", no text can end the element that holds it.
        embedded = msgspec.json.encode(data).decode().replace("<", r"\u003c")
        return _PAGE.substitute(policy=policy, style=style, script=script, data=embedded).encode()


def _describe(replay: Replay) -> dict[str, Any]:
    series = {name: replay.scores.get(name) for name in ("kl", "kl_bound")} | {"cusum": replay.cusum}
    present = {name: values for name, values in series.items() if values is not None}
    rows = _chart_rows(len(replay.fired), present)
    return {
        "name": _text(replay.episode.name),
        "steps": len(replay.fired),
        "halt_step": replay.halt_step,
        "cause": replay.cause,
        "reason": replay.reason,
        "rule": replay.detector.rule,
        "trace": {
            "x": (rows + replay.first_step).tolist(),
            "threshold": replay.detector.threshold,
            **{name: listed(values[rows]) for name, values in present.items()},
        },
    }


def _chart_rows(length: int, series: dict[str, Array]) -> Array:
    """A long episode is thinned to the rows that hold each stretch's peaks, so that no spike is lost."""
    buckets = np.array_split(np.arange(length), min(length, _CHART_BUCKETS))
    if len(buckets) == length:
        return np.arange(length)
    peaking = [np.nan_to_num(series[name]) for name in ("kl", "cusum") if name in series]
    return np.unique([0, length - 1, *(rows[values[rows].argmax()] for values in peaking for rows in buckets)])


def _text(name: str) -> str:
    """A file's name need not be valid Unicode."""
    return name.encode(errors="replace").decode()


def _modules(name: str) -> dict[str, str]:
    """A module after all that it imports, without their imports. Joined, they share one scope."""
    source = _read(name)
    imported = {key: text for each in _IMPORT.findall(source) for key, text in _modules(each).items()}
    return imported | {name: _IMPORT.sub("", source)}


def _read(name: str) -> str:
    return FILES[name].read_text("utf-8")


def _hashed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
