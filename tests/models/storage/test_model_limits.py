"""A `model.json` with absurd values is refused in one line, before it costs time or memory."""

import json
import shutil
from functools import reduce
from pathlib import Path

import pytest

from offmap.errors import InputError
from offmap_models.engines.selection import open_engine
from offmap_models.loading.open_model import open_model

STORED = Path(__file__).parents[2] / "stored" / "1" / "families"


def edited(model, folder, path, text):
    """An uncalibrated copy of `model`, with the JSON `text` at the dotted `path` of its description."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("calibration.json"))
    description = json.loads((folder / "model.json").read_text())
    *parents, last = path.split(".")
    reduce(dict.__getitem__, parents, description)[last] = "EDITED"
    (folder / "model.json").write_text(json.dumps(description).replace('"EDITED"', text))
    return folder


def nested(depth):
    return "[" * depth + "]" * depth


def layers(count, layer):
    return json.dumps([layer] * count)


IDENTITY = {"type": "operation", "name": "identity"}
HUGE_LINEAR = {"type": "linear", "inputs": 10**6, "outputs": 10**6, "bias": False}
CASES = [
    ("toy", "config.mlp_layers", "1000000", "less than or equal to 256"),
    ("toy", "config.hidden", str(10**6), "needs far more than"),
    ("toy", "config.hidden", "17", "but the stored one is 16x19"),
    ("toy", "config.hidden", str(10**30), "cannot be loaded"),
    ("toy", "config.hidden", nested(500), "nested deeper than the limit of 32"),
    ("toy", "origin.note", nested(100_000), "nested"),
    ("toy", "origin.note", json.dumps("x" * (5 << 20)), "larger than the limit of 4 MB"),
    ("toy", "spaces.observations.state.shape", f"[{10**10}]", "but the limit is 33,554,432"),
    ("toy", "spaces.observations.state", '{"kind": "discrete", "shape": [], "classes": -4}', "negative size"),
    ("toy", "spaces.observations.state", '{"kind": "image", "shape": [1000000, 1, 1]}', "limit of 8,192"),
    ("toy", "spaces.actions.high", "[1e12]", "but the limit is 33,554,432"),
    ("toy", "h_size", str(10**10), "but the limit is 33,554,432"),
    ("toy", "h_size", "17", "its config gives 16"),
    ("toy", "family", '"oracle"', "no model family 'oracle'"),
    ("transformer", "config.layers", "1000000", "less than or equal to 256"),
    ("transformer", "config.window", str(10**9), "needs far more than"),
    ("diffusion", "config.sigmas", layers(1000, 1.0), "at most 256 items"),
    ("diffusion", "config.frames", "1000000", "less than or equal to 256"),
    ("tabular", "config.moves", str(10**10), "needs far more than"),
    ("dreamer", "config.core_repeats", "1000000", "less than or equal to 256"),
    ("dreamer", "config.prior_net", layers(50_000, IDENTITY), "but the limit is 20,000"),
    ("dreamer", "config.prior_net", layers(1, HUGE_LINEAR), "needs far more than"),
    ("dreamer", "config.blocks", "7", "fails on its first step"),
]


@pytest.mark.parametrize(("family", "path", "text", "message"), CASES, ids=lambda value: value[:24])
def test_an_absurd_description_is_refused_in_one_line(toy, tmp_path, family, path, text, message):
    model = edited(toy.model if family == "toy" else STORED / family / "model", tmp_path / "m", path, text)
    with pytest.raises(InputError, match=message) as refused:
        open_engine(open_model(model), 0)
    assert "\n" not in str(refused.value)
