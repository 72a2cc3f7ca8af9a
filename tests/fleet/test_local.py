import json
import os
import pickle
import threading

import numpy as np
import pytest

import offmap
from offmap_models import LocalMonitor
from offmap_models.monitoring.agent_state import Incident
from offmap_models.monitoring.detector import Detector
from tests.agents import PATIENT, episode, feed, in_forked_child
from tests.servers import copy_model, wait_for

WHY = {"by": "ana", "reason": "the floor is dry again"}


def test_it_gives_the_services_verdicts(toy, service, agent):
    rows = episode(15)
    with offmap.connect(service.url, agent=agent, **PATIENT) as remote, LocalMonitor(toy.model, timeout=30) as local:
        assert feed(local, rows) == feed(remote, rows)


def test_a_halt_holds_through_resets_and_restarts_until_it_is_cleared(toy, tmp_path):
    stops, store = [], tmp_path / "halts.json"
    with LocalMonitor(toy.model, on_halt=stops.append, store=store, timeout=30) as monitor:
        verdicts = feed(monitor, episode(4, broken_at=3)) + feed(monitor, episode(0))
        assert [verdict.halted for verdict in verdicts] == [False] * 3 + [True] * 3
        assert [(stop.step, stop.cause) for stop in stops] == [(3, "novelty")]
    with LocalMonitor(toy.model, store=store, timeout=30) as monitor:
        assert feed(monitor, episode(0))[0].halt_id == stops[0].halt_id
        with pytest.raises(offmap.InputError, match="no halt 'other'"):
            monitor.clear("other", **WHY)
        monitor.clear(stops[0].halt_id, **WHY)
        assert monitor.wait_until_cleared(0) and monitor.step(*episode(1)[1]).halted
        assert not any(verdict.halted for verdict in feed(monitor, episode(3)))

        newer = feed(monitor, episode(1, broken_at=1))[-1]
        monitor.clear(stops[0].halt_id, **WHY)
        assert feed(monitor, episode(0))[0].halt_id == newer.halt_id
    kept = json.loads(store.read_text())["halts"]
    assert [(halt["active"], halt["cleared_by"]) for halt in kept] == [(False, "ana"), (True, None)]


def test_shadow_spares_novelty_but_not_a_nan(toy):
    with LocalMonitor(toy.model, shadow=True, timeout=30) as monitor:
        spared = feed(monitor, episode(1, broken_at=1))[-1]
        assert spared.would_halt and not spared.halted
        assert monitor.step(0, np.full(3, np.nan)).cause == "invalid"


@pytest.mark.parametrize("device", ["cpu", "cpu:0"], ids=["in the loop's thread", "on a device"])
def test_a_stuck_scorer_halts_the_agent(toy, monkeypatch, device):
    freed = threading.Event()
    on_halt = (lambda _: freed.set()) if device == "cpu" else None
    with LocalMonitor(toy.model, timeout=0.05, device=device, on_halt=on_halt) as monitor:
        step = Detector.step
        monkeypatch.setattr(Detector, "step", lambda *arguments: freed.wait() and step(*arguments))
        verdict = feed(monitor, episode(0))[0]
        freed.set()
    assert verdict.cause == "unreachable" and "too slow" in verdict.reason


def test_a_step_that_ctrl_c_interrupts_is_still_scored(toy, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    rows = episode(1, broken_at=1)
    with LocalMonitor(toy.model, timeout=30) as monitor:
        feed(monitor, rows[:1])
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Detector, "step", interrupt)
            feed(monitor, rows[1:])
        assert monitor.check().cause == "novelty"


def test_the_watchdog_stops_a_loop_that_hangs(toy):
    stops = []
    with LocalMonitor(toy.model, on_halt=stops.append, max_gap=0.05, timeout=30) as monitor:
        feed(monitor, episode(0))
        assert "sent no step" in wait_for(lambda: stops)[0].reason


@pytest.mark.parametrize(("content", "message"), [("{", "damaged"), ('{"format_version": 2}', "format 2")])
def test_a_store_that_cannot_be_read_is_refused_and_kept(toy, tmp_path, content, message):
    (tmp_path / "halts.json").write_text(content)
    with pytest.raises(offmap.InputError, match=message):
        LocalMonitor(toy.model, store=tmp_path / "halts.json")
    assert (tmp_path / "halts.json").read_text() == content


def test_an_uncalibrated_model_is_only_for_shadow_mode(toy, tmp_path):
    model = copy_model(toy.model, tmp_path / "uncalibrated")
    with pytest.raises(offmap.InputError, match="not calibrated"):
        LocalMonitor(model)
    with LocalMonitor(model, shadow=True, timeout=30) as monitor:
        assert feed(monitor, episode(1))[-1].kl is not None


def test_halts_are_kept_by_default_and_for_each_agent(toy):
    with LocalMonitor(toy.model, timeout=30) as monitor:
        halted = feed(monitor, episode(1, broken_at=1))[-1]
    for options, expected in [({}, halted.halt_id), ({"agent": "other"}, None), ({"store": False}, None)]:
        with LocalMonitor(toy.model, timeout=30, **options) as monitor:
            assert feed(monitor, episode(0))[0].halt_id == expected


@pytest.mark.parametrize(("end", "cause"), [("kill", "unreachable"), ("on_halt", "novelty"), ("rest", None)])
def test_a_process_that_dies_in_mid_episode_does_not_restart_free(toy, end, cause):
    def child():
        monitor = LocalMonitor(toy.model, on_halt=lambda _: os._exit(0), timeout=30)
        feed(monitor, episode(2, broken_at=2 if end == "on_halt" else None))
        if end == "rest":
            monitor.idle()
        os._exit(0)

    LocalMonitor(toy.model).close()
    in_forked_child(child)
    with LocalMonitor(toy.model, timeout=30) as monitor:
        verdict = feed(monitor, episode(0))[0]
        assert verdict.cause == cause
        if cause:
            monitor.clear(verdict.halt_id, **WHY)
    with LocalMonitor(toy.model, timeout=30) as monitor:
        assert not feed(monitor, episode(0))[0].halted


@pytest.mark.parametrize("reads", [False, True])
def test_on_halt_waits_for_the_explanation_only_if_it_reads_it(toy, monkeypatch, reads):
    events, stops, explain = [], [], Incident.explain

    def stop(verdict):
        stops.append(verdict)
        events.append(verdict.reason if reads else verdict.cause)

    monkeypatch.setattr(Incident, "explain", lambda *arguments: events.append("explain") or explain(*arguments))
    with LocalMonitor(toy.model, on_halt=stop, timeout=30) as monitor:
        verdict = feed(monitor, episode(1, broken_at=1))[-1]
    assert events == (["explain", verdict.reason] if reads else ["novelty", "explain"])
    assert "halting rule" not in verdict.reason and verdict.finding.key == "state"
    assert stops[0].as_dict() == verdict.as_dict() and stops[0] == verdict == pickle.loads(pickle.dumps(stops[0]))


def test_on_warning_is_called_each_time_the_level_is_crossed(toy):
    warnings = []
    with LocalMonitor(toy.model, shadow=True, on_warning=warnings.append, timeout=30) as monitor:
        verdicts = feed(monitor, episode(4, broken_at=2) + episode(2) + episode(1, broken_at=1))
    assert verdicts[3].warning and warnings == [verdicts[2], verdicts[-1]]


def test_every_verdict_that_fires_has_a_finding(toy, service, agent):
    remote = offmap.connect(service.url, agent=agent, shadow=True, **PATIENT)
    with remote, LocalMonitor(toy.model, shadow=True, timeout=30) as local:
        for monitor in (local, remote):
            verdicts = feed(monitor, episode(4, broken_at=2))
            assert [each.would_halt for each in verdicts] == [False] * 2 + [True] * 3
            assert all(bool(each.finding and each.reason) == each.would_halt for each in verdicts)
