"""The benchmark end to end at a tiny size, its metrics against known values."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from offmap.protocol.episode_file import METADATA_ARRAY, encode
from offmap_models.detection.budget import Budget
from offmap_models.drills.catches import catches, false_halts_allowed
from offmap_models.lab.benchmark import metrics, suites
from offmap_models.lab.benchmark.methods import methods
from offmap_models.lab.benchmark.paper import published
from offmap_models.lab.benchmark.scores import Scores
from offmap_models.loading.open_model import open_model
from offmap_models.logs.formats import find_episodes
from offmap_models.monitoring.detector import Detector
from offmap_models.monitoring.replay import replay_with
from offmap_models.training.calibration import calibrate_source
from offmap_models.worlds.families import PRESETS
from tests.toy import TINY

TOY = "tests.toy:ToyEnv"
SIZES = "--updates 3 --baseline-updates 2 --training-episodes 3 --nominal-episodes 4 --episodes 2 --players 1"


@pytest.fixture
def bench(cli, monkeypatch, tmp_path):
    monkeypatch.setitem(PRESETS, "small", TINY)
    monkeypatch.setitem(suites.SUITES, "doorkey", replace(suites.SUITES["doorkey"], multiple=1, steps=20))

    def run(*args):
        flags = [*SIZES.split(), "--calibration-episodes", 16, "--false-halt-rate", 0.2, "--onset", 5]
        return cli("bench", "novelty", *flags, "--out", tmp_path, *args)

    return run


def test_a_tiny_benchmark_runs_every_method_and_resumes(bench, cli, tmp_path):
    done = bench("doorkey", TOY)
    assert done.status == 0, done.err
    written = (tmp_path / "novelty.json").read_text()
    rows = {(row["env"], row["novelty"], row["method"]): row for row in json.loads(written)}
    on_pixels = {method for env, _, method in rows if env == "doorkey"}
    assert on_pixels >= {"offmap", "kl-bound", "pp-mare", "riqn", "frame-difference"}
    assert {method for env, _, method in rows if env == TOY} == on_pixels | {"pedm"}
    assert rows["doorkey", "LavaGap", "offmap"]["paper_delay"] == 0.11
    assert rows["doorkey", "HeavyKey", "offmap"]["paper_delay"] is None
    assert rows[TOY, "swapped", "offmap"]["auc"] > 0.6
    assert "BrokenDoor" in done.out
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in ("caught.png", "divergences.png"))

    folder = tmp_path / "tests_toy_ToyEnv"
    episodes = {path: path.read_bytes() for path in folder.glob("episodes/*/*.npz")}
    assert len({np.load(path)["state"][0].tobytes() for path in episodes}) == len(episodes)
    assert_the_service_would_agree(folder)

    scores, trained = folder / "small/scores.npz", (folder / "small/model/model.json").stat().st_mtime_ns
    before = Scores.open(scores).groups["lag"][0].values
    scores.unlink()
    shutil.rmtree(folder / "episodes/lag")
    assert bench(TOY).status == 0
    assert (folder / "small/model/model.json").stat().st_mtime_ns == trained
    assert Scores.open(scores).groups["lag"][0].values == pytest.approx(before, rel=1e-3, abs=1e-4)

    refused = bench(TOY, "--seed", 1)
    assert (refused.status, "other settings" in refused.err) == (2, True)

    assert cli("bench", "report", folder, "--out", tmp_path / "again", "--false-halt-rate", 0.2).status == 0
    assert (tmp_path / "again/novelty.json").read_text() == (tmp_path / "novelty.json").read_text()
    without_specs(scores)
    assert cli("bench", "report", folder, "--out", tmp_path / "older", "--false-halt-rate", 0.2).status == 0
    assert (tmp_path / "older/novelty.json").read_text() == (tmp_path / "novelty.json").read_text()
    scores.write_bytes(scores.read_bytes()[:100])
    assert "is damaged" in cli("bench", "report", folder, "--out", tmp_path / "again").err


def test_further_training_seeds_share_the_episodes_and_get_a_table(bench, cli, tmp_path):
    done = bench(TOY, "--training-seeds", 2)
    assert (done.status, "By training seed" in done.out) == (0, True), done.err
    first, second = (tmp_path / "tests_toy_ToyEnv" / name for name in ("small", "small-seed-1"))
    assert open_model(first / "model").digest != open_model(second / "model").digest
    rows = json.loads((tmp_path / "novelty.json").read_text())
    assert [row["novelty"] for row in rows if row["repeat"]] == [
        row["novelty"] for row in rows if row["method"] == "offmap" and not row["repeat"]
    ]
    alone = cli("bench", "report", second, "--out", tmp_path / "alone", "--false-halt-rate", 0.2)
    assert "name the first seed's too" in alone.err


def without_specs(path):
    """As the first release wrote its scores."""
    with np.load(path) as file:
        arrays, facts = {name: file[name] for name in ("values", "novel")}, json.loads(str(file[METADATA_ARRAY]))
    del facts["specs"]
    path.write_bytes(encode(arrays, facts))


def assert_the_service_would_agree(folder, arch="small"):
    model, scores = open_model(folder / arch / "model"), Scores.open(folder / arch / "scores.npz")
    calibration = calibrate_source(model, find_episodes([folder / "episodes/calibration"]), Budget(0.2)).calibration
    detector, ours = Detector(replace(model, calibrations={"model": calibration})), next(methods(scores, 0.2))
    live = [each.fired.tolist() for each in replay_with(detector, find_episodes([folder / "episodes/dead"]))]
    assert [each.fired.tolist() for each in ours.decide(scores.groups["dead"])] == live
    assert any(map(any, live))


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        (["Nowhere-v0"], "cannot make Nowhere-v0"),
        ([TOY, "--calibration-episodes", 3], "needs 4 calibration episodes"),
        ([TOY, "--onset", 50], "changed nothing"),
        ([TOY, "--onset", 500], "must come before"),
        ([TOY, "--policy", "balancing"], "needs the shipped task cartpole"),
    ],
)
def test_a_benchmark_that_cannot_run_says_why(bench, args, complaint):
    result = bench(*args)
    assert result.status == 2
    assert complaint in result.err.splitlines()[-1]


@pytest.mark.parametrize("arch", PRESETS)
def test_a_fresh_novelty_has_no_published_figure_for_any_model(arch):
    fresh = [(env, novelty) for env, novelties in suites.FRESH.items() for novelty in novelties]
    assert {published(*cell, "offmap", arch) for cell in fresh} == {(None, None)}
    assert published("freeway", "ColorCars", "offmap", arch)[0] == (2.83 if "transformer" in arch else 0.01)


def test_early_and_late_halts_are_misses():
    result = catches([10, 14, 9, None, 26, 25], [10] * 6, window=15)
    assert (result.caught, result.early) == (0.5, 1)
    assert result.delay == pytest.approx(19 / 3)
    assert result.charged_delay == pytest.approx((19 + 3 * 15) / 6)
    assert catches([3] * 30, [3] * 30, 15).caught_interval == pytest.approx((0.025 ** (1 / 30), 1))


def test_the_allowed_false_halts_are_beta_binomial():
    assert [false_halts_allowed(1000, maxima, 0.01) for maxima in (100, 300, 1000)] == [70, 41, 28]


def test_auc_is_the_mann_whitney_statistic():
    novel, nominal = np.random.default_rng(0).integers([[2], [0]], 6, (2, 40))
    assert metrics.auc(novel, np.sort(nominal)) == pytest.approx(stats.mannwhitneyu(novel, nominal).statistic / 1600)


def test_a_model_without_a_network_is_measured_as_the_service_would_run_it(bench, tmp_path):
    flags = ["--arch", "none", "--max-steps", 60, "--baseline-updates", 0]
    done = bench("Pendulum-v1", *flags)
    assert done.status == 0, done.err
    folder = tmp_path / "Pendulum-v1"
    assert any(not spec.summed for spec in Scores.open(folder / "none/scores.npz").facts.specs)
    assert_the_service_would_agree(folder, "none")
