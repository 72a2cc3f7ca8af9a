import pytest

import offmap
from tests.agents import PATIENT, episode, feed, post_rows, post_step
from tests.servers import Service, wait_for


def test_silence_halts_and_the_halt_is_registered_afterwards(service, agent):
    stops, rows = [], episode(2)
    with offmap.connect(service.url, agent=agent, on_halt=stops.append, timeout=1, connect_timeout=30) as monitor:
        feed(monitor, rows[:1])
        with service.frozen():
            first, second = feed(monitor, rows[1:])
        assert first.cause == "unreachable" and second.halt_id == first.halt_id and len(stops) == 1
        [halt] = wait_for(lambda: [halt for halt in service.halts(agent) if halt["confirmed"]])
        assert (halt["id"], halt["cause"]) == (first.halt_id, "unreachable")
        service.clear(halt["id"])
        assert monitor.wait_until_cleared(30)


def test_closing_at_once_still_registers_the_halt(service, agent, monkeypatch):
    monkeypatch.setattr("offmap.client.websocket.CLOSE_SECONDS", 30)
    with offmap.connect(service.url, agent=agent, timeout=0.2, connect_timeout=30) as monitor, service.frozen():
        verdict = feed(monitor, episode(0))[0]
    assert wait_for(lambda: service.halts(agent))[0]["id"] == verdict.halt_id


def test_an_agent_that_continues_is_judged_for_what_it_did_meanwhile(service, agent):
    rows = episode(6, broken_at=3)
    with offmap.connect(service.url, agent=agent, on_unreachable="continue", connect_timeout=30) as monitor:
        feed(monitor, rows[:2])
        with service.frozen():
            unscored = feed(monitor, rows[2:5])
        assert all(not verdict.halted and verdict.kl is None for verdict in unscored)
        wait_for(lambda: monitor._transport.reachable and feed(monitor, rows[5:6])[0].halted)
    [halt] = service.halts(agent)
    assert (halt["cause"], halt["step"]) == ("novelty", 3)


def test_kill_9_loses_no_halt_and_no_state(toy, tmp_path):
    rows = episode(100)
    with (
        Service(toy.model, folder=tmp_path) as service,
        offmap.connect(service.url, agent="undisturbed", **PATIENT) as undisturbed,
        offmap.connect(service.url, agent="healthy", **PATIENT) as healthy,
    ):
        expected = feed(undisturbed, rows)
        verdicts = feed(healthy, rows[:80])
        halted = post_rows(service, "http", episode(1, broken_at=1))[-1]
        service.kill()
        service.start(wait=False)

        verdicts += feed(healthy, rows[80:])
        assert verdicts == expected
        assert service.metric("offmap_steps_total") == 21
        assert post_step(service, "http", *rows[1]).json()["halt_id"] == halted["halt_id"]
        assert post_rows(service, "http", rows[:1])[0]["halt_id"] == halted["halt_id"]


@pytest.mark.parametrize("whom", ["arm", "*"])
def test_the_client_reasserts_a_halt_that_the_store_lost(toy, tmp_path, whom):
    with (
        Service(toy.model, folder=tmp_path / "old") as old,
        offmap.connect(old.url, agent="arm", **PATIENT) as monitor,
    ):
        old.halt(whom, "spill in aisle 3")
        wait_for(lambda: monitor.halted)
        old.kill()
        with Service(toy.model, folder=tmp_path / "new", port=old.port) as new:
            [halt] = wait_for(new.halts)
            assert (halt["agent"], halt["reason"]) == (whom, "spill in aisle 3")
            assert feed(monitor, episode(0))[0].halt_id == halt["id"]
            new.clear(halt["id"])
            assert monitor.wait_until_cleared(30)
