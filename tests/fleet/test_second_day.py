"""docs/robot.md after the first day, against a service: review, recalibrate, swap, take over, export."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

import offmap
from offmap_models.logs.formats import find_episodes
from tests.agents import PATIENT
from tests.models.exports.test_exports import read_mcap
from tests.servers import Service, wait_for
from tests.servos import JOINTS, RATE, demonstration, demonstrations, fit

ROWS, ONSET = 90, 50


def run(monitor, seed, change=lambda readings: None):
    readings, commands = demonstration(seed, ROWS)
    change(readings)
    verdict = monitor.reset(readings[0], time=0)
    for row in range(1, ROWS):
        if not verdict.halted:
            verdict = monitor.step(commands[row], readings[row], time=row / RATE)
    return verdict, readings, commands


def slip(readings):
    readings[ONSET:, 2] += 0.5


def evidence_is_kept(service, **query):
    return wait_for(lambda: (found := service.halts(**query)) and all(each["evidence"] for each in found) and found)


def test_a_halt_and_a_take_over_are_exported(cli, tmp_path):
    model = fit(demonstrations(range(20), rows=ROWS), tmp_path).folder
    with Service(model, folder=tmp_path) as service:
        with offmap.connect(service.url, agent="arm", **PATIENT) as monitor:
            verdict, readings, commands = run(monitor, 101, slip)
            [halt] = evidence_is_kept(service)
            assert cli("halts", "take-over", "arm", "--reason", "it slipped", "--url", service.url).status == 0
            wait_for(lambda: monitor.taken_over)
            by_hand = demonstration(102, 12)
            for row, (reading, command) in enumerate(zip(*by_hand, strict=True)):
                monitor.step(command, reading, time=row / RATE) if row else monitor.reset(reading, time=0)
        evidence_is_kept(service, kind="teleoperation")
        for arguments in (["mcap", model, halt["id"]], ["lerobot", model, "--task", "stack"]):
            result = cli("export", *arguments, "--out", tmp_path / arguments[0], "--url", service.url)
            assert result.status == 0, result.err
        result = cli("export", "lerobot", model, "--kind", "failure", "--out", tmp_path / "none", "--url", service.url)
        assert (result.status, "nothing to export" in result.err) == (2, True)

    topics = read_mcap(tmp_path / "mcap")
    read, expected, sent = (
        np.array([m.position for _, m in topics[name]]) for name in ("/readings", "/expected", "/commands")
    )
    assert verdict.step == ONSET and topics["/readings"][0][1].name == list(JOINTS)
    assert np.allclose(read, readings[: ONSET + 1]) and np.allclose(sent, commands[1 : ONSET + 1])
    assert read[-1] - expected[-1] == pytest.approx([0, 0, 0.5, 0], abs=0.05)
    [(when, finding)], [(_, record)] = topics["/offmap/finding"], topics["/offmap/halt"]
    assert (when, finding.msg) == (topics["/readings"][-1][0], verdict.reason)
    assert json.loads(record.data)["finding"]["feature"] == "elbow"

    halted, driven = find_episodes([tmp_path / "lerobot"])
    assert (halted.rows, halted.failed, halted.task, driven.rows, driven.failed) == (ONSET, True, "stack", 11, False)
    frames = pq.read_table(tmp_path / "lerobot/data").to_pydict()
    assert frames["intervention"] == [False] * ONSET + [True] * 11
    assert np.allclose(frames["action"][ONSET:], by_hand[1][1:])


def test_recalibrate_learns_from_shadow_mode_and_writes_nothing_that_loses_catches(cli, tmp_path):
    def bump(readings):
        readings[ONSET, 0] += 0.05

    def runaway(readings):
        readings[ONSET:, 0] += np.minimum(0.003 * np.arange(ROWS - ONSET) ** 2, 0.3)

    def shake(readings):
        readings[:, 2] += np.random.default_rng(0).normal(0, 1, ROWS)

    model, second = tmp_path / "models" / "arm", tmp_path / "models" / "arm-2"
    with offmap.Recorder(tmp_path / "logs") as recorder:
        for seed in range(20):
            readings, commands = demonstration(seed, ROWS)
            recorder.reset(readings[0], time=0)
            for row in range(1, ROWS):
                recorder.step(commands[row], readings[row], time=row / RATE)
    assert cli("train", tmp_path / "logs", "--arch", "none", "--out", model).status == 0
    with Service(model, folder=tmp_path) as service:

        def operate(*arguments):
            return cli(*arguments, "--url", service.url)

        def reviewed(seed, change, outcome, agent=None):
            agent = agent or f"arm-{seed}"
            with offmap.connect(service.url, agent=agent, shadow=True, **PATIENT) as monitor:
                run(monitor, seed, change)
                [report] = evidence_is_kept(service, agent=agent, kind="would_halt")
            assert operate("halts", "mark", report["id"], outcome, "--reason", "seen").status == 0
            return report["id"]

        refused = operate("recalibrate", model, "--out", second)
        assert (refused.status, "no episode to fit on" in refused.err) == (2, True)
        # Its evidence ends below the false halt's peak, and only the rest of its episode passes the new limits.
        real, _ = reviewed(101, runaway, "real"), reviewed(102, bump, "false")
        result = operate("recalibrate", model, "--out", second)
        assert result.status == 0, result.err
        assert "1 of them marked false" in result.out and f"real halt {real} of arm-101: still caught" in result.out
        assert operate("models", "swap", "arm", "arm-2", "--reason", "reviewed").status == 0
        with offmap.connect(service.url, agent="live", **PATIENT) as monitor:
            assert not run(monitor, 102, bump)[0].halted
            assert run(monitor, 101, slip)[0].halted

        real = reviewed(101, slip, "real", agent="slipped")
        # A wrong mark. The peaks from before the swap still count, and the folder's name is not the served one.
        reviewed(103, shake, "false")
        before = {path.name: path.read_bytes() for path in second.iterdir()}
        refused = operate("recalibrate", second, "--out", second)
        assert (refused.status, "2 of them marked false" in refused.out) == (2, True)
        assert "its catch rate for" in refused.err and real in refused.err
        assert {path.name: path.read_bytes() for path in second.iterdir()} == before
        accepted = operate("recalibrate", second, "--out", tmp_path / "blind", "--accept-loss")
        assert (accepted.status, f"accepted: it would miss halts that were marked real ({real})" in accepted.out) == (
            0,
            True,
        )
