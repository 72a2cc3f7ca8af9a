import io
import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import offmap
from offmap.protocol import messages
from tests.agents import PATIENT, episode, feed, post_rows, post_step
from tests.servers import wait_for

SCORES = ("kl", "kl_bound", "pp_mare", "cusum")


def replayed(cli, model, path):
    return json.loads(cli("replay", model, path, "--json").out)


def test_websocket_http_and_replay_agree(service, agent, toy, cli, tmp_path):
    rows = episode(12, broken_at=12)
    with offmap.Recorder(tmp_path) as recorder, offmap.connect(service.url, agent=agent, **PATIENT) as monitor:
        feed(recorder, rows)
        streamed = [verdict.as_dict() for verdict in feed(monitor, rows)]
    offline = replayed(cli, toy.model, tmp_path)
    for live in (streamed, post_rows(service, f"{agent}-http", rows)):
        assert [verdict["halted"] for verdict in live].index(True) == offline["halt_step"] == 12
        for name in SCORES:
            assert [verdict[name] for verdict in live] == pytest.approx(offline[name], rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("transport", ["websocket", "http"])
def test_evidence_replays_to_the_same_halt(service, agent, toy, cli, tmp_path, transport):
    rows = episode(90, broken_at=90)
    if transport == "http":
        verdict = post_rows(service, agent, rows)[-1]
    else:
        with offmap.connect(service.url, agent=agent, **PATIENT) as monitor:
            verdict = feed(monitor, rows)[-1].as_dict()
    wait_for(lambda: service.halts(agent)[0]["evidence"])
    data = service.http.get(f"/v1/halts/{verdict['halt_id']}/evidence").raise_for_status().content
    (tmp_path / "halt.npz").write_bytes(data)
    offline, arrays = replayed(cli, toy.model, tmp_path / "halt.npz"), np.load(io.BytesIO(data))
    assert offline["halt_step"] == 90 and offline["cusum"][-1] == pytest.approx(verdict["cusum"])
    assert offline["kl"] == pytest.approx(arrays["offmap_scores"][:, 0].tolist(), abs=1e-4)
    np.testing.assert_array_equal(arrays["state"], [observation for _, observation in rows[-63:]])
    assert (np.diff(arrays["time"]) > 0).all()


def test_an_operators_halt_keeps_the_episode_that_it_ended(service, agent):
    post_rows(service, agent, episode(5))
    halt = service.halt(agent)
    post_rows(service, agent, episode(0))
    wait_for(lambda: service.halts(agent)[0]["evidence"])
    assert len(np.load(io.BytesIO(service.http.get(f"/v1/halts/{halt['id']}/evidence").content))["state"]) == 6


def test_a_retry_is_not_scored_twice_and_a_gap_halts(service, agent):
    rows = episode(4)
    expected = post_rows(service, f"{agent}-plain", rows)
    before = service.metric("offmap_steps_total")
    with ThreadPoolExecutor(3) as pool:
        for seq, row in enumerate(rows[:3]):
            copies = [pool.submit(post_rows, service, agent, [row], seq=seq) for _ in range(3)]
            assert [copy.result()[0] for copy in copies] == [expected[seq]] * 3
    assert service.metric("offmap_steps_total") == before + 3
    late = post_step(service, agent, *rows[1], seq=1)
    assert late.status_code == 409 and not late.json()["halted"]
    gap = post_step(service, agent, *rows[4], seq=4)
    assert gap.status_code == 409 and gap.json()["halted"] and "seq 3 is next" in service.halts(agent)[0]["reason"]


BAD_BODIES = [
    ('{"observation": [0, 0], "action": 0}', 422, "is 2, but model toy takes 3"),
    ('{"observation": [0, "a", 0], "action": 0}', 422, "must hold numbers"),
    ('{"observation": [0, [0], 0], "action": 0}', 422, "not a regular array"),
    ('{"observation": [0, 0, 0], "action": 3}', 422, "out of range"),
    ('{"observation": [0, 0, 0]}', 422, "action is missing"),
    ('{"observation": [0, 0, 0], "action": 0, "h": [0]}', 422, "in every step"),
    ('{"observation": [0, 0, 0], "action": 0, "model": "nope"}', 404, "unknown model"),
    ('{"action": 0}', 422, "observation"),
    ('{"observation": [0, 0', 422, "not valid JSON"),
    ("[" * 5000, 422, "recursion"),
    ("0" * 400_000, 413, "too large"),
]


@pytest.mark.parametrize(("body", "status", "said"), BAD_BODIES, ids=[said for *_, said in BAD_BODIES])
def test_a_refused_step_is_named_halts_its_agent_and_corrupts_nothing(service, agent, body, status, said):
    rows = episode(2)
    post_rows(service, f"{agent}-other", rows[:2])
    post_rows(service, agent, rows[:2])
    refused = service.http.post(f"/v1/agents/{agent}/steps", content=body)
    assert refused.status_code == status and said in refused.json()["detail"]
    [expected], [after] = post_rows(service, f"{agent}-other", rows[2:]), post_rows(service, agent, rows[2:])
    assert (after["cause"], after["halt_id"]) == ("invalid", refused.json()["halt_id"])
    assert after["scores"] == expected["scores"] and not expected["halted"]


def test_mistakes_outside_an_episode_halt_nobody(service, agent):
    early = post_step(service, agent, *episode(1)[1])
    assert early.status_code == 409 and "step before reset" in early.json()["detail"]
    assert post_step(service, agent, None, np.zeros(5)).status_code == 422
    assert post_step(service, agent, None, np.zeros(3), model="nope").status_code == 404
    assert service.halts(agent) == [] and agent not in [each["agent"] for each in service.get("/v1/agents")]


def test_nan_halts_and_clearing_only_permits_a_reset(service, agent):
    rows = episode(1)
    post_rows(service, agent, rows)
    verdict = service.http.post(f"/v1/agents/{agent}/steps", content='{"observation":[0,NaN,0],"action":0}').json()
    assert verdict["halted"] and verdict["cause"] == "invalid" and verdict["kl"] is None
    assert not service.halts(agent)[0]["confirmed"]
    assert service.http.post(f"/v1/halts/{verdict['halt_id']}/confirm").json()["confirmed"]
    service.clear(verdict["halt_id"])
    assert [each["halted"] for each in post_rows(service, agent, [rows[1], *rows])] == [True, False, False]

    newer = service.halt(agent)
    assert service.clear(verdict["halt_id"])["cleared_by"] == "tester"
    assert post_rows(service, agent, rows[:1])[0]["halt_id"] == newer["id"]


def test_agents_and_their_traces_are_listed_with_any_printable_id(service, agent):
    name = f'{agent}/<img src="x">\\ é?#%2F'
    with offmap.connect(service.url, agent=name, labels={"site": "a"}, **PATIENT) as monitor:
        verdicts = feed(monitor, episode(320))
        [listed] = [each for each in service.get("/v1/agents") if each["agent"] == name]
        assert (listed["status"], listed["step"], listed["labels"]) == ("ok", 320, {"site": "a"})
        trace = service.get(f"/v1/agents/{quote(name, safe='')}/trace")
        assert trace["step"] == list(range(121, 321)) and trace["kl"] == [each.kl for each in verdicts[-200:]]
        assert service.metric("offmap_agent_kl", agent=name) == pytest.approx(verdicts[-1].kl)


HELLO = messages.encode(messages.Hello(messages.VERSION, "test"))
ZEROS = bytes(16)


def restore(detector, state):
    return messages.Restore(messages.Excerpt("model", detector, 5, 5, state, [], [], []), 5)


def last_words(socket):
    with pytest.raises(ConnectionClosed) as closed:
        while True:
            socket.recv(30)
    return closed.value.rcvd


@pytest.mark.parametrize(
    ("frames", "said", "halts"),
    [
        (lambda _: [messages.Step(1, "model", ZEROS)], "step before reset", 0),
        (lambda _: [messages.Step(0, "model", b"abc")], "has 3 bytes", 0),
        (lambda _: [messages.Step(0, "agent", ZEROS)], "no calibration", 0),
        (lambda _: [messages.Step(0, "model", ZEROS), messages.Step(2, "model", ZEROS)], "step 1 is next", 1),
        (lambda _: [messages.Step(0, "model", ZEROS), b"\xc1"], "malformed", 1),
        (lambda detector: [restore(detector, b"abcd")], "the state has 4 bytes", 0),
    ],
)
def test_a_bad_frame_is_the_close_reason(service, agent, frames, said, halts):
    with connect(f"ws{service.url[4:]}/v1/agents/{agent}/stream", proxy=None) as socket:
        socket.send(HELLO)
        detector = messages.decode_from_service(socket.recv(30)).terms["model"].judge
        for message in frames(detector):
            socket.send(message if isinstance(message, bytes) else messages.encode(message))
        close = last_words(socket)
    assert close.code == 1008 and said in close.reason and len(service.halts(agent)) == halts


@pytest.mark.parametrize(("hello", "said"), [('{"version": 2}', "protocol version 2"), (b"\x00", "must be a hello")])
def test_a_bad_hello_is_the_close_reason(service, agent, hello, said):
    with connect(f"ws{service.url[4:]}/v1/agents/{agent}/stream", proxy=None) as socket:
        socket.send(hello)
        assert said in last_words(socket).reason
