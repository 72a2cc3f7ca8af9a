"""`make test-sheeprl`. sheeprl holds Pillow back, so it has an environment of its own and stays out of `tests/`."""

import io
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from examples.sheeprl_agent import ONSET, main
from offmap.cli import offmap
from offmap_models.loading.open_model import open_model
from tests.servers import Service

RUN = Path(__file__).resolve().parents[2] / "shared/data/checkpoints/v3_pendulum"


def call(command, *arguments):
    result = CliRunner().invoke(command, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.skipif(not RUN.is_dir(), reason="needs ../shared/data")
@pytest.mark.filterwarnings("ignore")
def test_a_sheeprl_agent_sends_its_own_h_and_is_halted(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFMAP_CACHE", str(tmp_path / "cache"))
    model, logs = tmp_path / "pendulum", tmp_path / "logs"
    call(offmap, "import", RUN, "--out", model)
    call(main, "record", RUN, "--out", logs)
    call(offmap, "calibrate", model, logs, "--out", model)
    assert set(open_model(model).calibrations) == {"model", "agent"}
    with Service(model, folder=tmp_path / "service") as service:
        acting = ("act", RUN, "--url", service.url, "--timeout", 30)
        assert call(main, *acting) == "finished 40 steps\n"
        said = call(main, *acting, "--gravity", 15)
        (halt,) = service.http.get("/v1/halts").json()
        evidence = service.http.get(f"/v1/halts/{halt['id']}/evidence").content
    assert said == f"halted at step {halt['step']}: novelty\n"
    assert ONSET <= halt["step"] <= ONSET + 5
    assert halt["confirmed"]
    assert np.load(io.BytesIO(evidence))["h"].shape[1] == 192
