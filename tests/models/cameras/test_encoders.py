import os
from dataclasses import replace

import numpy as np
import pytest
import torch

from offmap.errors import InputError
from offmap.spaces import Key
from offmap_models.engines.selection import open_engine
from offmap_models.networks.encoders.hub import fetch_encoder
from offmap_models.training.effort import Effort
from offmap_models.training.fitting import train
from offmap_models.worlds.families import PRESETS
from tests.cameras import CAMERA, SPACES, play, save_encoder


def trained(folder, spaces, encoder):
    return train([], spaces, replace(PRESETS["pretrained"], config={"encoder": str(encoder)}), Effort(), folder)


def encode(engine, spaces, observations, turns):
    count = len(turns)
    feed = {"state": np.array(turns, np.float32)[:, None], "first": np.zeros(count, bool)}
    feed |= {"action": np.zeros((count, 2), np.float32)}
    feed |= {f"observation_{i}": observations[name] for i, name in enumerate(spaces.observations)}
    return engine.run(list(engine.layout.extras), feed)


@pytest.mark.parametrize(("kind", "options"), [("resnet", {}), ("resnet", {"layer_type": "bottleneck"}), ("vit", {})])
def test_the_copy_computes_what_transformers_does(tmp_path, kind, options):
    source = save_encoder(tmp_path, kind, **options)
    _, encoder = fetch_encoder(str(tmp_path))
    images = torch.randn(2, 3, 48, 48)
    with torch.no_grad():
        found, hidden = encoder(images), source(images, output_hidden_states=True).hidden_states[-1]
    if kind == "resnet":
        expected = torch.nn.functional.avg_pool2d(hidden, 2)
    else:
        expected = torch.nn.functional.layer_norm(hidden[:, 1:], (16,)).transpose(1, 2).reshape(2, 16, 6, 6)
    torch.testing.assert_close(found[:, -expected.shape[1] :], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["resnet", "dinov2"])
def test_cameras_take_turns_in_the_fused_graph_and_need_no_encoder_folder(tmp_path, kind):
    save_encoder(tmp_path / "encoder", kind)
    depth = Key("image", (50, 70, 1), content="depth", limits=(0, 2000))
    spaces = replace(SPACES, observations={"top": CAMERA, "depth": depth})
    model = trained(tmp_path, spaces, tmp_path / "encoder")
    (tmp_path / "encoder").rename(tmp_path / "gone")
    frames = play(0, rows=4)[0]
    observations = {"top": frames, "depth": frames[:, :50, :70, :1].copy()}
    fused, eager = open_engine(model, 0), open_engine(model, 0, fused=False)
    assert fused.name == "onnx"
    assert len(model.description.config["encoder_sha256"]) == 64
    for turns in ([0, 1, 2, 0], [2, 2, 2, 2]):
        found = encode(fused, spaces, observations, turns)
        for camera, expected in enumerate(encode(eager, spaces, observations, turns)):
            assert found[camera].any((1, 2, 3)).tolist() == [turn == camera for turn in turns]
            np.testing.assert_allclose(found[camera], expected, atol=1e-3)


def test_a_policys_own_features_need_no_encoder(tmp_path):
    spaces = replace(SPACES, observations={"seen": Key("image", (5, 6, 96), content="features", limits=(-3, 3))})
    engine = open_engine(trained(tmp_path, spaces, tmp_path / "none"), 0)
    (features,) = encode(engine, spaces, {"seen": np.zeros((2, 5, 6, 96), np.uint8)}, [0, 1])
    assert features.shape == (2, 5, 6, 64)
    assert features.any((1, 2, 3)).tolist() == [True, False]


def test_what_is_no_encoder_is_refused_with_its_cause(tmp_path):
    with pytest.raises(InputError, match=r"could not be downloaded.*--encoder FOLDER"):
        fetch_encoder(str(tmp_path / "missing"))
    with pytest.raises(InputError, match="holds no encoder"):
        fetch_encoder(str(tmp_path))
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(InputError, match="is a bert model"):
        fetch_encoder(str(tmp_path))
    save_encoder(tmp_path, hidden_act="gelu")
    with pytest.raises(InputError, match="variant of resnet"):
        fetch_encoder(str(tmp_path))


@pytest.mark.skipif(not os.environ.get("CI"), reason="downloads 45 MB")
def test_the_default_encoder_downloads_and_is_cut_to_two_stages():
    config, encoder = fetch_encoder(PRESETS["pretrained"].config["encoder"])
    assert (config.kind, encoder.width) == ("resnet", 192)
