"""Each message here is its own time, so a step shows which messages it was made of."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offmap.protocol.finding import Finding
from offmap.robots.alignment import Aligner, open_topics, silence_reason
from offmap.robots.mapping import Source, TopicMapping
from offmap.robots.topics import MessageType


@dataclass
class Number:
    data: float


def align(times, rate=20, timeouts=None, end=None):
    sources = {topic: Source(topic, timeout=(timeouts or {}).get(topic)) for topic in times}
    mapping = TopicMapping(rate, {topic: sources[topic] for topic in times if topic != "/cmd"}, (sources["/cmd"],))
    types = dict.fromkeys(times, MessageType("std_msgs/msg/Float64", Number))
    aligner, events = Aligner(rate, *open_topics(mapping, types, {}), list(mapping.observations)), []
    for time, topic in sorted((float(each), name) for name, stream in times.items() for each in stream):
        events += aligner.steps_before(time)
        aligner.receive(topic, time, time)
    return [*events, *aligner.steps_before(end or time)]


@given(
    st.lists(st.lists(st.floats(0, 3), min_size=1, max_size=60), min_size=3, max_size=3), st.sampled_from([2, 10, 50])
)
def test_a_step_holds_the_last_value_and_none_from_the_future(streams, rate):
    times = dict(zip(("/a", "/b", "/cmd"), streams, strict=True))
    before = None
    for step in align(times, rate, timeouts=dict.fromkeys(times, 5), end=3.5):
        for topic, value in step.observation.items():
            assert value == max(time for time in times[topic] if time <= step.time)
        if before is not None:
            assert step.action == max(time for time in times["/cmd"] if time <= before.time)
            assert (step.time - before.time) * rate == pytest.approx(1, abs=0.051)
        before = step
    assert before is not None


@pytest.mark.parametrize("sensor_rate", [19.7, 20, 20.3])
def test_a_sensor_with_jitter_and_drift_gives_each_reading_once(sensor_rate):
    times = np.arange(2000) / sensor_rate + np.random.default_rng(0).uniform(0, 0.01, 2000)
    steps = align({"/a": times, "/cmd": times + 0.002})
    assert [step.observation["/a"][0] for step in steps] == times[:-1].tolist()


def test_lost_messages_make_a_gap_and_no_repeated_reading():
    times = np.arange(40) / 20
    kept = np.delete(times, [20, 21, 22])
    steps = align({"/a": kept, "/cmd": times + 0.002})
    assert [step.observation["/a"][0] for step in steps] == kept[:-1].tolist()
    assert np.diff([step.time for step in steps]).max() == pytest.approx(0.2)


@pytest.mark.parametrize("silent", ["/a", "/b", "/cmd"])
def test_silence_is_named_and_a_slow_topic_is_not_silent(silent):
    times = {"/a": np.arange(400) / 20, "/b": np.arange(20.0), "/cmd": np.arange(400) / 20}
    assert not any(isinstance(event, Finding) for event in align(times))
    *steps, finding = align(times | {silent: times[silent][times[silent] <= 10]})
    assert (finding.kind, finding.key) == ("silent", silent) and steps
    assert silence_reason(finding).startswith(f"{silent} has been silent for {5 if silent == '/b' else 0.5}")


def test_a_command_may_be_held_for_ever():
    steps = align({"/a": np.arange(100) / 20, "/cmd": [0.01]}, timeouts={"/cmd": np.inf})
    assert len(steps) == 99 and steps[-1].action == 0.01
