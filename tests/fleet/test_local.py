import json
import threading

import numpy as np
import pytest

import offmap
from offmap_models import LocalMonitor
from offmap_models.monitoring.detector import Detector
from tests.agents import PATIENT, episode, feed
from tests.servers import wait_for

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


def test_a_stuck_scorer_halts_the_agent(toy, monkeypatch):
    freed = threading.Event()
    with LocalMonitor(toy.model, timeout=0.05) as monitor:
        step = Detector.step
        monkeypatch.setattr(Detector, "step", lambda *arguments: freed.wait() and step(*arguments))
        verdict = feed(monitor, episode(0))[0]
        freed.set()
    assert verdict.cause == "unreachable" and "too slow" in verdict.reason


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
