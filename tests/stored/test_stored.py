"""What a release stored or offered holds in every later one. Never make these files again to mend a failure."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from offmap_models import LocalMonitor
from offmap_models.loading.open_model import open_model
from offmap_models.logs.formats import find_episodes
from offmap_models.monitoring.replay import replay
from offmap_models.worlds.families import FAMILIES
from tests.servers import Redis, Service
from tests.stored.make import HALT_STEP, Filmed, family_halt, family_scores
from tests.stored.surface import missing, surface

RELEASES = ["1", "2", "3", "4", "5", "6"]


@pytest.fixture(params=RELEASES)
def stored(request, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / request.param, tmp_path / "stored")
    expected = json.loads((folder / "expected.json").read_text())
    return SimpleNamespace(folder=folder, model=open_model(folder / "model"), **expected)


def assert_scores(found, expected):
    for name, values in expected.items():
        assert found[name][: len(values)] == pytest.approx(values, rel=1e-2, abs=1e-2), name


def assert_kept(found, expected):
    """A later release may add fields."""
    if isinstance(expected, dict):
        for name, value in expected.items():
            assert_kept(found[name], value)
    elif isinstance(expected, list):
        for each in zip(found, expected, strict=True):
            assert_kept(*each)
    else:
        assert found == expected


def assert_whole(service, expected, stored):
    assert_kept({"halts": service.halts(), "audit": service.get("/v1/audit")}, expected)
    [standing] = service.halts(active=True)
    (stored.folder / "evidence.npz").write_bytes(service.http.get(f"/v1/halts/{standing['id']}/evidence").content)
    [evidence] = find_episodes([stored.folder / "evidence.npz"])
    [result] = replay(stored.model, [evidence])
    assert (result.halt_step, evidence.resume.judge) == (HALT_STEP, result.detector.digest)


def test_a_calibrated_model_judges_an_episode_as_it_did(stored):
    [result] = replay(stored.model, find_episodes([stored.folder / "episodes"]))
    assert result.halt_step == HALT_STEP
    assert_scores(result.scores | {"cusum": result.cusum}, stored.scores)


def test_every_other_family_scores_as_it_did(stored):
    for family, expected in stored.families.items():
        assert_scores(family_scores(stored.folder / "families" / family), expected)


@pytest.mark.parametrize("stored", RELEASES[2:], indirect=True)
def test_each_default_kind_of_model_judges_a_fault_as_it_did(stored):
    for family, expected in stored.family_halts.items():
        found = family_halt(stored.folder / "families" / family)
        assert_scores(found.pop("scores"), expected.pop("scores"))
        assert found == expected


def test_every_family_has_stored_files():
    described = Path(__file__).parent.rglob("model.json")
    assert {json.loads(path.read_text())["family"] for path in described} == set(FAMILIES)


def test_the_sqlite_store_is_whole_and_no_public_name_is_gone(stored):
    with Service(stored.model.folder, folder=stored.folder) as service:
        assert_whole(service, stored.sqlite, stored)
        assert missing((stored.folder / "surface.txt").read_text().splitlines(), surface(service)) == set()


@pytest.mark.needs("redis-server")
def test_the_redis_store_is_whole(stored):
    server = Redis(stored.folder, persistent=False)
    with server, Service(stored.model.folder, folder=stored.folder, store=server.url) as service:
        assert_whole(service, stored.redis, stored)


def test_a_local_monitors_halt_still_holds(stored):
    with LocalMonitor(stored.model.folder, store=stored.folder / "halts.json", timeout=60) as monitor:
        assert monitor.reset(Filmed().reset(seed=0)[0]).halt_id == stored.local
