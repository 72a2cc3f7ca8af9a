import numpy as np

from offmap.protocol.step_data import as_sent
from offmap_models.drills.faults import cameras as camera_faults
from offmap_models.loading.open_model import open_model
from offmap_models.logs.formats import find_episodes
from offmap_models.monitoring.detector import Detector
from offmap_models.monitoring.replay import replay
from tests.cameras import RATE, play, save_encoder


def write(path, frames, joints, actions):
    path.parent.mkdir(exist_ok=True)
    np.savez(path, top=frames, joints=joints, action=np.r_[0 * actions[:1], actions[:-1]])


def test_a_model_is_trained_without_a_network_and_halts_what_only_the_camera_shows(cli, tmp_path):
    save_encoder(tmp_path / "encoder")
    for seed in range(10):
        write(tmp_path / "nominal" / f"{seed}.npz", *play(seed, rows=36))
    flags = ["--encoder", tmp_path / "encoder", "--hz", RATE, "--false-halt-rate", 0.1]
    trained = cli("train", tmp_path / "nominal", "--out", tmp_path / "model", *flags)
    assert trained.status == 0, trained.err
    assert "camera_frozen" in trained.out

    frames, joints, actions = play(30, rows=36)
    write(tmp_path / "good" / "0.npz", frames, joints, actions)
    frames[6:], region = camera_faults.sliding(frames[6:], RATE, np.random.default_rng(1))
    write(tmp_path / "bad" / "0.npz", frames, joints, actions)
    model = open_model(tmp_path / "model")
    bad, good = replay(model, find_episodes([tmp_path / "bad"]) + find_episodes([tmp_path / "good"]))
    assert good.halt_step is None
    assert bad.halt_step > 6
    limits = dict(zip(bad.detector.statistic_names, bad.detector.limits, strict=True))
    assert any(bad.scores[name].max() > limits[name] for name in ("top.unfamiliar", "top.pose", "top.ahead"))
    x, y = bad.finding.pixel
    assert region[max(y - 5, 0) : y + 6, max(x - 5, 0) : x + 6].any()

    scorer = Detector(model).scorer
    source = scorer.sources["camera_features"].parts["top"][0]
    step, later = (
        as_sent(model.spaces, model.spaces.pack({"top": frames[n], "joints": joints[n]}, None)) for n in (0, 15)
    )
    prediction = scorer.predict(np.zeros((1, scorer.state_size), np.float32), step, np.zeros(1, int))[1]
    view = source.view(np.zeros((1, source.state_size), np.float32), step, prediction)
    seen = step["observation"]["top"][0].astype(int)
    assert np.abs(view.nearest - seen).mean() < np.abs(later["observation"]["top"][0] - seen).mean()
