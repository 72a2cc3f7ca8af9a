from dataclasses import asdict

import numpy as np
import pytest
from river import drift

from offmap.errors import InputError
from offmap_models.detection.page_hinkley import MEMORY_SIZE, PageHinkley
from offmap_models.detection.rules import choose_rule


def rivers_alarms(stream, test):
    detector, alarms = drift.PageHinkley(**asdict(test)), []
    for value in stream:
        detector.update(float(value))
        alarms.append(detector.drift_detected)
    return alarms


@pytest.mark.parametrize(
    "test",
    [
        PageHinkley(),
        PageHinkley(50, min_instances=30, mode="both"),
        PageHinkley(3, delta=0.2, alpha=0.9, min_instances=7, mode="down"),
        PageHinkley(20, delta=0, alpha=1),
    ],
)
def test_it_signals_exactly_when_river_does(test):
    rng = np.random.default_rng(0)
    streams = (rng.exponential(1, (1500, 4)) + rng.normal(0, 2, (10, 4)).repeat(150, 0)).astype(np.float32)
    memory, alarms = np.zeros((4, MEMORY_SIZE), np.float32), []
    for values in streams:
        memory = test.advance(memory, values)
        alarms.append(test.signals(memory))
    assert np.sum(alarms) >= 10
    assert np.transpose(alarms).tolist() == [rivers_alarms(stream, test) for stream in streams.T]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("page-hinkley", "page-hinkley"),
        ("page-hinkley:8", "page-hinkley"),
        ("page-hinkley:.5", "page-hinkley:threshold=0.5"),
        ("page-hinkley:mode=both, 50,min_instances=30", "page-hinkley:threshold=50.0,min_instances=30,mode=both"),
    ],
)
def test_a_rules_name_holds_its_settings(text, name):
    assert choose_rule(text, ["kl"], None).name == name == choose_rule(name, ["kl"], None).name


@pytest.mark.parametrize("settings", ["0", "nan", "inf", "x", "1,2", "lambda=3", "mode=left", "alpha=2", "delta="])
def test_bad_settings_are_refused(settings):
    with pytest.raises(InputError, match="write the rule as page-hinkley"):
        choose_rule(f"page-hinkley:{settings}", ["kl"], None)
