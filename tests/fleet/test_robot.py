"""docs/robot.md, with smaller cameras and fewer steps."""

import numpy as np

from examples import robot_arm
from offmap_models.loading.open_model import open_model
from offmap_models.monitoring.detector import Detector
from tests.servers import Service

HEIGHT, SIZE = 48, (12, 16)


def test_from_demonstrations_through_shadow_to_a_halt(cli, tmp_path):
    demonstrations, stream, raw, model = (tmp_path / name for name in ("demonstrations", "stream", "raw", "arm"))
    robot_arm.demonstrate(demonstrations, episodes=12, steps=30, height=HEIGHT)
    trained = cli("train", demonstrations, "--image-size", "12x16", "--updates", 3, "--batch-size", 2, "--out", raw)
    assert trained.status == 0 and "uncalibrated" in trained.out

    spaces, observation = open_model(raw).spaces, robot_arm.Arm(0, HEIGHT).observe()
    observation["top"] = np.random.default_rng(0).integers(0, 256, observation["top"].shape, np.uint8)
    assert spaces.pack(observation, None).tobytes() == spaces.pack(robot_arm.shrunk(observation, SIZE), None).tobytes()

    for source in ("model", "agent"):
        Detector(open_model(raw), source)  # Exports the graphs here, where torch is loaded already.
    with Service(raw, folder=tmp_path) as service:
        robot_arm.shadow(service.url, stream, steps=2100, height=HEIGHT, size=SIZE, timeout=30)
    assert len(list(stream.iterdir())) == 2
    calibrated = cli("calibrate", raw, stream, "--steps-between-false-halts", 1e7, "--hz", 50, "--out", model)
    assert "0.43 false halts a day" in calibrated.out

    with Service(model, folder=tmp_path) as service:
        for fault in ("jammed", "covered"):
            arm = robot_arm.Arm(2001, HEIGHT)
            verdict, _ = robot_arm.run(service.url, fault, arm, 25, fault, timeout=30)
            assert verdict.cause == "novelty" and verdict.step > 25 and arm.stopped, (fault, verdict)
