"""The evidence of a robot's model, which has no neural network of its own and draws no picture."""

import numpy as np
import pytest
from playwright.sync_api import expect

import offmap
from offmap_models.detection.budget import Budget
from offmap_models.drills.faults.cameras import sliding
from offmap_models.logs.formats import find_episodes
from offmap_models.storage.model_folder import create_model_without_network
from offmap_models.training.calibration import calibrate
from offmap_models.training.spaces import infer_spaces
from tests.arms import MOTORS, Arm, commands
from tests.browser import cut_or_overflowing, heading
from tests.cameras import RATE, play, save_encoder

pytestmark = pytest.mark.needs("chromium")


def record_arm(folder, seed, jam_at=None):
    arm, goals = Arm(seed), commands(100 + seed)

    def joints():
        reading = arm.get_observation()
        return {"joints": np.array([reading[motor] for motor in MOTORS])}

    with offmap.Recorder(folder, names={"joints": MOTORS, "action": MOTORS}, rate=RATE) as recorder:
        recorder.reset(joints())
        for row in range(1, 120):
            arm.jammed = "elbow.pos" if jam_at and row >= jam_at else None
            recorder.step(np.array([*arm.send_action(next(goals)).values()]), joints())


def record_camera(folder, frames, joints, actions):
    folder.mkdir(exist_ok=True)
    np.savez(folder / f"{len(list(folder.iterdir()))}.npz", top=frames, joints=joints, action=np.roll(actions, 1, 0))


def open_report(page, cli, folder):
    assert cli("replay", folder / "model", folder / "fault", "--report", folder / "report.html").status == 0
    page.goto(f"{(folder / 'report.html').as_uri()}#/episode/0")


def test_a_joint_opens_on_its_commanded_expected_and_measured_positions(page, cli, tmp_path):
    for seed in range(18):
        record_arm(tmp_path / "nominal", seed)
    record_arm(tmp_path / "fault", 30, jam_at=100)
    episodes = find_episodes([tmp_path / "nominal"])
    model = create_model_without_network(tmp_path / "new", infer_spaces(episodes), {})
    model.save(tmp_path / "model", calibrate(model, episodes, Budget(steps_between_false_halts=1e7)))
    open_report(page, cli, tmp_path)
    expect(heading(page)).to_contain_text("elbow.pos")
    expect(page.locator(".scene h2").first).to_have_text("What it measured")
    chart = page.locator(".features .chart").first
    expect(chart.locator("h3")).to_have_text("elbow.pos")
    expect(chart.locator(".key")).to_contain_text(["commanded", "expected", "measured"])
    seconds, commanded, _, measured = chart.locator("plot-area").evaluate("area => area.data")
    assert seconds[1] - seconds[0] == pytest.approx(1 / RATE, rel=1e-3) and 0 in seconds and seconds[0] == -3
    assert np.ptp(measured[-8:]) < 0.5 and np.ptp(commanded[-8:]) > 2
    page.locator(".scene summary").click()
    expect(page.locator(".action dt")).to_have_text(MOTORS)
    expect(page.get_by_text("Latent surprise").first).to_be_hidden()


def test_a_camera_opens_on_its_frame_the_place_and_the_nearest_nominal_frame(page, cli, tmp_path):
    save_encoder(tmp_path / "encoder")
    for seed in range(10):
        record_camera(tmp_path / "nominal", *play(seed, rows=36))
    frames, joints, actions = play(30, rows=36)
    frames[6:], _ = sliding(frames[6:], RATE, np.random.default_rng(1))
    record_camera(tmp_path / "fault", frames, joints, actions)
    flags = ["--encoder", tmp_path / "encoder", "--hz", RATE, "--false-halt-rate", 0.1]
    assert cli("train", tmp_path / "nominal", "--out", tmp_path / "model", *flags).status == 0
    page.set_viewport_size({"width": 320, "height": 640})
    open_report(page, cli, tmp_path)
    expect(page.locator(".scene h2").first).to_have_text("What it saw")
    expect(page.locator(".pictures figcaption b")).to_have_text(["Nearest nominal", "Seen", "Difference"])
    expect(page.locator(".ring")).to_be_visible()
    assert page.locator(".pictures img").evaluate_all("images => images.every((image) => image.naturalWidth > 0)")
    assert cut_or_overflowing(page) == []
