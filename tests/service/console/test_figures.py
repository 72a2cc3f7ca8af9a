"""Each figure in a sentence is one of the logged steps', and the chart shows the same."""

import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offmap.protocol.finding import Finding
from offmap_models.diagnosis.sentences import _WORDS, sentence
from offmap_models.drills.faults.cameras import dark, frozen
from offmap_models.monitoring.replay import replay
from offmap_models.scores.cameras import health
from offmap_service.console.report import Report
from tests.models.cameras import test_camera_scores as cameras
from tests.models.scores.test_predictors import tank
from tests.servos import RATE, demonstration, fit, logged

ELBOW, ONSET = 2, 100
SECONDS = np.arange(1, 241 - ONSET) / RATE
NOISE = np.random.default_rng(0).normal(0, 5e-4, len(SECONDS))
NUMBER = r"-?\d+(?:\.\d+)?(?:e[-+]\d+)?"


def shown(model, episode):
    """The replay, and its scene as a report has it."""
    report = Report(model, [])
    [result] = report.collect(replay(model, [episode]))
    [drawn] = json.loads(re.search(r'id="report">(.*?)</script>', report.html().decode())[1])["episodes"]
    return result, drawn["scene"]


FAULTS = {
    "stuck": lambda x, last: last + 0 * x,
    "unanswered": lambda x, last: last + NOISE,
    "jump": lambda x, last: x + 0.1,
    "bias": lambda x, last: x + 0.01 * SECONDS,
    "shaking": lambda x, last: x + 0.005 * np.minimum(SECONDS, 1) * np.cos(np.pi * RATE * SECONDS),
    "lag": lambda x, last: np.interp(np.arange(len(x)) - np.minimum(SECONDS, 2), np.arange(len(x)), x),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("seed", [101, 102, 103])
def test_a_joints_sentence_and_chart_agree_with_the_log(servos, fault, seed):
    readings, commands = demonstration(seed)
    readings[ONSET:, ELBOW] = FAULTS[fault](readings[ONSET:, ELBOW], readings[ONSET - 1, ELBOW])
    result, scene = shown(servos, logged("tried", readings, commands))
    finding, step, chart = result.finding, result.halt_step, scene["features"][0]
    assert step >= ONSET and finding.feature == chart["name"] == "elbow"
    assert chart["measured"] == pytest.approx(readings[scene["steps"], ELBOW].tolist(), abs=1e-6)
    assert chart["commanded"] == pytest.approx(commands[scene["steps"], ELBOW].tolist(), abs=1e-6)

    measured, commanded, expected = (chart[line][scene["focus"]] for line in ("measured", "commanded", "expected"))
    said = [float(each) for each in re.findall(rf"({NUMBER})(?![\d.]| s\b)", result.reason)]
    other = commanded if "commanded" in result.reason else expected
    assert said == ([] if finding.kind == "shaking" else pytest.approx([measured, other], rel=1e-3))
    if finding.kind == "bias":
        assert ("too high" in result.reason) == (measured > expected)
    if finding.kind in ("stuck", "unanswered"):
        [seconds] = re.findall(rf"({NUMBER}) s\b", result.reason)
        flat = np.abs(readings[: step + 1, ELBOW] - measured) <= (0 if finding.kind == "stuck" else 3e-3) + 1e-6
        assert float(seconds) == pytest.approx((step - np.flatnonzero(~flat)[-1] - 1) / RATE, abs=2 / RATE, rel=0.05)


def test_a_strayed_readings_chart_has_the_level_that_its_sentence_names(tmp_path):
    result, scene = shown(fit([tank(seed) for seed in range(20)], tmp_path), tank(99, leaks_from=700))
    chart, said = scene["features"][0], [float(each) for each in re.findall(NUMBER, result.reason)]
    assert said == pytest.approx([chart[line][scene["focus"]] for line in ("measured", "its level")], rel=1e-3)


def test_a_gap_gives_the_logged_times(servos):
    readings, commands = demonstration(101)
    times = np.arange(len(readings)) / RATE + 0.75 * (np.arange(len(readings)) >= ONSET)
    result, scene = shown(servos, logged("tried", readings, commands, times))
    assert (result.finding.kind, result.halt_step) == ("gap", ONSET)
    said = [float(each) for each in re.findall(NUMBER, result.reason)]
    assert said == pytest.approx([-scene["seconds"][scene["focus"] - 1], 1 / RATE], rel=1e-3)
    assert said[0] == pytest.approx(0.75 + 1 / RATE, rel=1e-3)


def test_a_cameras_figures_are_those_of_its_frames():
    source = cameras.fitted(health)
    for fault in (frozen, dark):
        (frames, *rest), _ = cameras.with_fault(fault)
        row, finding = cameras.first_finding(source, cameras.packed(frames, *rest))
        said = [float(each) for each in re.findall(NUMBER, sentence(finding, row, RATE))]
        brightness = [frames[row].mean(), frames[: cameras.ONSET].mean()]
        assert said == pytest.approx([(row - cameras.ONSET) / RATE] if fault is frozen else brightness, rel=0.03)


@given(reading=st.floats(-1e4, 1e4, width=32), share=st.floats(1e-5, 1))
def test_two_figures_that_differ_are_worded_so_that_their_difference_shows(reading, share):
    expected = reading + share * max(abs(reading), 1e-3)
    words = sentence(Finding(kind="unexpected", feature="x", observed=reading, expected=expected), 0, None)
    first, second = map(float, re.findall(NUMBER, words))
    assert second - first == pytest.approx(expected - reading, rel=0.11)


@pytest.mark.parametrize("kind", _WORDS)
def test_no_sentence_has_pixels_jargon_or_a_missing_figure(kind):
    finding = Finding(kind=kind, key="top", feature="elbow", pixel=(27, 43), first_step=0, observed=2, expected=3)
    assert not re.search(r"27|43|nominal|\?|e\+", sentence(finding, 5999, 30))
