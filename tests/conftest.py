import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

# Tests run side by side, and so do the processes that they start.
os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    """`make test` must pass without outside programs, but CI must not pass by skipping."""
    for marker in item.iter_markers("needs"):
        if missing := [program for program in marker.args if not shutil.which(program)]:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {', '.join(missing)}")


@pytest.fixture(scope="session", autouse=True)
def graph_cache(tmp_path_factory):
    os.environ["OFFMAP_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture(autouse=True)
def state_folder(tmp_path_factory, monkeypatch):
    """Monitors keep their halts there, and tests reuse agent ids."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture(scope="session")
def toy(tmp_path_factory, graph_cache):
    """`model` is the folder of a calibrated model of `ToyEnv`, named toy; `episodes` holds nominal logs."""
    from tests.toy import make_model

    folder = tmp_path_factory.mktemp("toy")
    return SimpleNamespace(model=make_model(folder).folder, episodes=folder / "episodes")


@pytest.fixture(scope="session")
def shared_data():
    """Other projects' checkpoints and logs, which are kept beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs ../shared/data")
    return folder


@pytest.fixture
def cli(capsys):
    """Runs `offmap` in this process, and returns its status, `out` and `err`."""
    from offmap.cli import main

    def run(*args):
        with pytest.raises(SystemExit) as stopped:
            main([str(arg) for arg in args])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stopped.value.code or 0, out=out, err=err)

    return run


@pytest.fixture(scope="session")
def servos(tmp_path_factory):
    """A model with no network, from 20 demonstrations of `tests.servos`, at a 5% budget."""
    from tests import servos

    return servos.fit(servos.demonstrations(range(20)), tmp_path_factory.mktemp("servos"))
