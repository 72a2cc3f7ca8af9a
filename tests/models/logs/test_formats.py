"""The table of formats."""

import numpy as np
import pytest

from offmap.errors import InputError
from offmap_models.logs import formats
from offmap_models.logs.formats import find_episodes

NEW_FORMAT = """
import numpy as np

from offmap_models.logs.episode import Column, Episode
from offmap_models.logs.formats import LogFormat


def read(paths, options):
    for path in paths:
        if options.mapping:
            import no_such_library
        table = np.loadtxt(path / "steps.csv")
        arrays = {"state": table[:, :2], "action": table[:, 2]}
        columns = {name: Column(array.shape[1:], array.dtype) for name, array in arrays.items()}
        yield Episode(str(path), path.name, len(table), columns, lambda names: iter([{n: arrays[n] for n in names}]))


FORMAT = LogFormat("trial folders", "trials", lambda path: (path / "trial.txt").is_file(), read)
"""


def test_a_new_format_is_one_file_and_one_row(cli, tmp_path, monkeypatch):
    (tmp_path / "trial_format.py").write_text(NEW_FORMAT)
    monkeypatch.syspath_prepend(tmp_path)
    trial = tmp_path / "logs/monday"
    trial.mkdir(parents=True)
    (trial / "trial.txt").touch()
    np.savetxt(trial / "steps.csv", np.arange(15).reshape(5, 3))
    assert cli("inspect", tmp_path / "logs").status == 2

    monkeypatch.setattr(formats, "FORMATS", (*formats.FORMATS, "trial_format:FORMAT"))
    result = cli("inspect", tmp_path / "logs")
    # The folder was claimed whole, so its table was not even seen.
    assert (result.status, result.err) == (0, "")
    assert "1 episodes, 5 rows" in result.out
    assert "install offmap's `trials` extra" in cli("inspect", trial, "--mapping", trial / "trial.txt").err
    with pytest.raises(InputError, match=r"is no log that offmap reads .*trial folders"):
        find_episodes([trial / "trial.txt"])


def test_keys_do_not_follow_the_files_order(tmp_path):
    np.savez(tmp_path / "e.npz", wrist=np.zeros(3), action=np.zeros(3), base=np.zeros(3))
    assert find_episodes([tmp_path])[0].keys == ["base", "wrist"]


def test_bags_beside_their_exports_wait_for_a_mapping(tmp_path, caplog):
    (tmp_path / "run.bag").write_bytes(b"#ROSBAG V2.0\n")
    (tmp_path / "run.csv").write_text("x,action\n1,0\n2,0\n")
    assert [episode.name for episode in find_episodes([tmp_path])] == [str(tmp_path / "run.csv")]
    assert "need --mapping" in caplog.text
