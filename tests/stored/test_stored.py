"""What a release stored opens, whole, in every later one. Never make these files again to mend a failure."""

import json
import shutil
from pathlib import Path

import pytest

from offmap_models.model import Model
from offmap_models.readers import find_episodes
from offmap_models.replay import replay
from tests.servers import Service


@pytest.mark.parametrize("version", ["1"])
def test_a_released_versions_files_mean_what_they_meant(version, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / version, tmp_path / "stored")
    expected, model = json.loads((folder / "expected.json").read_text()), Model.open(folder / "model")
    [result] = replay(model, find_episodes([folder / "episodes"]))
    assert result.halt_step == expected["halt_step"] == 12
    for name, values in expected["scores"].items():
        found = result.cusum if name == "cusum" else result.scores[name]
        assert found[:-1] == pytest.approx(values, rel=1e-2, abs=1e-2), name

    with Service(model.folder, folder=tmp_path, store=folder / "halts.db") as service:
        halts = {halt["id"]: halt for halt in service.halts()}
        assert len(halts) == len(expected["halts"]) == 2
        assert all(halt.items() <= halts[halt["id"]].items() for halt in expected["halts"])
        [standing] = [halt["id"] for halt in halts.values() if halt["active"]]
        (tmp_path / "evidence.npz").write_bytes(service.http.get(f"/v1/halts/{standing}/evidence").content)
    [evidence] = find_episodes([tmp_path / "evidence.npz"])
    [result] = replay(model, [evidence])
    assert result.halt_step == 12
    assert evidence.resume is None or evidence.resume.judge == result.judge.digest
