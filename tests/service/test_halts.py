"""What operators are told about halts: clears, outcomes, searches and rates."""

import io
import json
import shutil

import numpy as np
import pytest

from offmap.protocol.episode_file import CLOCK
from offmap.protocol.messages import Claim
from tests.agents import episode, post_rows
from tests.servers import RawAgent, Service, fill_store, wait_for

WHY = {"by": "ana", "reason": "checked"}


@pytest.fixture(scope="module")
def filled(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("filled")
    fill_store(folder / "halts.db", 4100, active=30)
    # Also a model with a rate and feature names.
    model = shutil.copytree(toy.model, folder / "toy", ignore=shutil.ignore_patterns("calibration*"))
    described = json.loads((model / "model.json").read_text())
    described["spaces"]["rate"], described["spaces"]["observations"]["state"]["names"] = 10, ["x", "y", "z"]
    (model / "model.json").write_text(json.dumps(described))
    with Service(model, "--evidence-mb", 0.005, folder=folder) as running:
        yield running
        assert "Traceback" not in running.log


def test_a_clear_with_another_outcome_is_refused_and_a_correction_keeps_history(service, agent, cli):
    one, other = service.halt(agent)["id"], service.halt(agent)["id"]

    def post(path, **body):
        return service.http.post(f"/v1/halts/{path}", json=WHY | body)

    assert post(f"{one}/outcome", outcome="real").status_code == 409
    assert post(f"{one}/clear", outcome="real").is_success and post(f"{one}/clear", outcome="real").is_success
    assert post(f"{one}/clear", by="bob").json()["cleared_by"] == "ana"
    for refused in post(f"{one}/clear", by="bob", outcome="false"), post("clear", ids=[other, one], outcome="false"):
        assert refused.status_code == 409 and "cleared by ana" in refused.json()["detail"]
    assert service.get(f"/v1/halts/{other}")["active"]
    assert f"the halt of {agent}" in refused.json()["detail"] and "None of the halts" in refused.json()["detail"]
    assert [(each["id"], each["cleared_by"]) for each in refused.json()["halts"]] == [(one, "ana")]

    assert cli("halts", "mark", one, "false", "--by", "bob", "--reason", "a fly", "--url", service.url).status == 0
    halt = post(f"{one}/outcome", outcome=None).json()
    history = [(each["by"], each["previous"], each["outcome"]) for each in halt["corrections"]]
    assert history == [("bob", "real", "false"), ("ana", "false", None)] and halt["cleared_by"] == "ana"
    assert [each["id"] for each in service.halts(agent, outcome="none")] == [one]
    assert [event["kind"] for event in service.get("/v1/audit", limit=2)] == ["corrected"] * 2


def test_a_clear_says_what_still_holds_the_agent(filled, agent, cli):
    one, two, fleet = (filled.halt(name, name)["id"] for name in (agent, agent, "*"))
    assert [each["id"] for each in filled.clear(one)["held_by"]] == [fleet, two]
    said = cli("halts", "clear", two, "--reason", "checked", "--by", "ana", "--url", filled.url).out
    assert f"halt {fleet} (*) still holds the fleet" in said
    assert filled.clear(fleet)["held_by_count"] == 30 and filled.clear(two)["held_by"] == []
    history = filled.get("/v1/halts/search", agent=agent, with_fleet=True)["halts"]
    assert [(each["id"], each["cleared_by"]) for each in history] == [(fleet, "tester"), (two, "ana"), (one, "tester")]


def test_halting_a_mistyped_name_says_that_nothing_was_stopped(service, agent, cli):
    post_rows(service, agent, episode(1))
    typo = cli("halts", "raise", agent[:-1], "--reason", "smoke", "--by", "ana", "--url", service.url)
    assert "has stopped nothing" in typo.out and f"did you mean {agent}" in typo.err
    assert "not connected" in cli("halts", "list", "--agent", agent[:-1], "--url", service.url).out
    assert service.halt(agent)["presence"] == "connected"


def test_pages_cover_every_match_once(filled):
    query, found = {"model": "toy", "label": "site=north", "limit": 500}, []
    while (page := filled.get("/v1/halts/search", **query))["next"]:
        found, query["cursor"] = found + page["halts"], page["next"]
    found += page["halts"]
    assert [halt["reason"].split()[-1] for halt in found] == [f"{n}." for n in range(4098, -1, -2)]
    assert page["total"] == 2050
    for query, total in [
        ({"q": found[-1]["id"].upper()}, 1),
        ({"q": "JOINT case 4093."}, 1),
        ({"q": "%"}, 0),
        ({"q": "' OR 1 --"}, 0),
        ({"agent": "agent-7"}, 3),
        ({"active": True}, 30),
        ({"outcome": "false"}, 1357),
        ({"since": found[10]["time"], "until": found[0]["time"]}, 20),
    ]:
        assert filled.get("/v1/halts/search", model="toy", **query)["total"] == total, query


def test_the_command_lists_thousands_and_says_where_it_stops(filled, cli):
    listed = cli("halts", "list", "--all", "--model", "toy", "--cause", "novelty", "--limit", 3000, "--url", filled.url)
    assert len(listed.out.splitlines()) == 1 + 30 + 3000 and "last 3000 cleared halts" in listed.err
    groups = cli("halts", "list", "--model", "toy", "--group-by", "label:site", "--json", "--url", filled.url)
    assert {each["key"]["label:site"]: each["count"] for each in json.loads(groups.out)} == {"north": 15, "south": 15}


def test_a_filter_lifts_another_operators_halt_only_when_told_to(service, agent, cli):
    novel = post_rows(service, agent, episode(1, broken_at=1), labels={"run": agent})[-1]["halt_id"]
    theirs = service.halt(agent, "person in the cell")["id"]

    def clear(*flags):
        return cli("halts", "clear", "--label", f"run={agent}", *flags, "--reason", "r", "--url", service.url).out

    said = clear("--model", "toy", "--by", "bob")
    assert f"{novel} of {agent} is cleared" in said and "tester ordered it (person in the cell)" in said
    assert [halt["id"] for halt in service.halts(agent, active=True)] == [theirs]
    clear("--cause", "operator", "--by", "bob")
    service.halt(agent)
    clear("--by", "tester")
    assert service.halts(agent, active=True) == []


def test_the_false_halt_rate_counts_marks_and_monitored_steps(service, agent):
    [before] = service.get("/v1/false-halts")
    post_rows(service, f"{agent}-shadow", episode(5), shadow=True)
    for outcome in ("false", "false", "real", None):
        service.clear(post_rows(service, agent, episode(2, broken_at=2))[-1]["halt_id"], outcome=outcome)
    post_rows(service, agent, episode(2, broken_at=2))  # One in force cannot have a mark yet.
    expected = {"steps": 15, "episodes": 5, "false_halts": 2, "real_halts": 1, "unmarked_halts": 1}
    wait_for(lambda: {name: service.get("/v1/false-halts")[0][name] - before[name] for name in expected} == expected)
    [after] = service.get("/v1/false-halts")
    assert after["over_budget"] and after["allowed"] == after["steps"] / 5e4 and "false halts in" in after["measured"]


def test_nearness_keeps_its_peak(service, agent):
    post_rows(service, agent, episode(2, broken_at=2), shadow=True)
    post_rows(service, agent, episode(2), shadow=True)
    seen = service.agent(agent)
    assert 0 <= seen["nearness"] < 1 == seen["nearness_peak"] == service.get(f"/v1/agents/{agent}/trace")["nearness"][2]


def test_a_finding_reaches_verdicts_the_store_events_and_the_command(service, agent, cli):
    rows = episode(2, broken_at=2)
    spared, halted = post_rows(service, agent, rows, shadow=True)[-1], post_rows(service, agent, rows)[-1]
    finding = halted["finding"]
    assert finding["key"] == "state" and spared["finding"] == finding == service.halts(agent)[0]["finding"]
    assert finding in [event["halt"]["finding"] for event in service.get("/v1/audit", limit=3) if event["halt"]]
    assert finding["kind"] in cli("halts", "list", "--agent", agent, "--url", service.url).out
    [group] = service.get("/v1/halts/groups", agent=agent, by="finding")
    assert group["key"]["finding"].startswith(f"{finding['kind']}:state")


def test_evidence_keeps_the_clock_names_and_rate_and_is_not_offered_once_deleted(filled, agent):
    def halt_with_evidence(name):
        for step, row in enumerate(episode(3)):
            halt_id = filled.halt(name)["id"] if step == 3 else None
            post_rows(filled, name, [row], time=50 + step / 10, shadow=True, last=step == 3)
        wait_for(lambda: filled.get(f"/v1/halts/{halt_id}")["evidence"])
        return filled.clear(halt_id)["id"]

    first = halt_with_evidence(agent)
    arrays = np.load(io.BytesIO(filled.http.get(f"/v1/halts/{first}/evidence").content))
    metadata = json.loads(str(arrays["metadata"]))
    assert arrays[CLOCK].tolist() == [50, 50.1, 50.2, 50.3]
    assert (metadata["rate"], metadata["names"]["state"]) == (10, ["x", "y", "z"])
    halt_with_evidence(f"{agent}-2"), halt_with_evidence(f"{agent}-3")
    [shown] = filled.halts(agent)
    assert (shown["evidence"], shown["evidence_deleted"]) == (False, True)


def test_evidence_is_downloaded_by_outcome_and_replaces_no_file(service, agent, cli, tmp_path):
    ids = [post_rows(service, f"{agent}{n}", episode(2, broken_at=2))[-1]["halt_id"] for n in range(2)]
    wait_for(lambda: all(service.get(f"/v1/halts/{each}")["evidence"] for each in ids))
    service.clear(ids[0], outcome="false")
    (tmp_path / "notes.txt").write_text("mine")
    refused = cli("halts", "evidence", ids[0], "--out", tmp_path / "notes.txt", "--url", service.url)
    assert refused.status == 2 and (tmp_path / "notes.txt").read_text() == "mine"
    for _ in range(2):
        assert cli("halts", "download", tmp_path, "--outcome", "false", "--url", service.url).status == 0
    assert (tmp_path / f"halt-{ids[0]}.npz").stat().st_mode & 0o077 == 0
    assert not (tmp_path / f"halt-{ids[1]}.npz").exists()


def test_a_mark_for_several_halts_skips_another_operators_whose_release_is_named(service, agent, cli):
    novel = post_rows(service, agent, episode(1, broken_at=1))[-1]["halt_id"]
    theirs = service.halt(agent, "person in the cell")["id"]
    signed = "--by", "bob", "--reason", "a fly", "--url", service.url
    said = cli("halts", "clear", novel, theirs, "--outcome", "false", *signed).out
    assert "tester ordered it, so it is not marked: person in the cell" in said
    assert {halt["id"]: halt["outcome"] for halt in service.halts(agent)} == {novel: "false", theirs: None}
    assert cli("halts", "mark", theirs, novel, "real", *signed).status == 0
    assert {halt["outcome"] for halt in service.halts(agent)} == {"real"}


def test_a_swap_to_another_rate_is_refused_whatever_is_accepted(filled, cli):
    faster = shutil.copytree(filled.folder / "toy", filled.folder / "faster") / "model.json"
    described = json.loads(faster.read_text())
    described["spaces"]["rate"] = 30
    faster.write_text(json.dumps(described))
    refused = cli("models", "swap", "toy", "faster", "--accept-loss", "--reason", "r", "--by", "a", "--url", filled.url)
    assert refused.status == 2 and "is for 30 Hz, but model toy is for 10 Hz" in refused.err


def test_search_finds_what_the_list_shows(service, agent):
    def found(**query):
        return [
            each["id"] for each in service.get("/v1/halts/search", agent_contains=agent[3:].upper(), **query)["halts"]
        ]

    with RawAgent(
        service, agent, halts=[Claim(lost := f"c{agent}", "unreachable", "no verdict", 1_700_000_000)]
    ) as raw:
        raw.socket.close()
    ordered = service.halt(agent)["id"]
    assert found(q="Stop not confirmed") == [ordered, lost]
    service.http.post(f"/v1/halts/{ordered}/confirm").raise_for_status()
    service.clear(lost, outcome="false")
    assert found(q="lost contact") == found(q="False alarm") == found(q="cleared") == [lost]
    assert found(q="halted by tester") == found(q="stopped") == [ordered]
    assert found(q="2023-11-14 22:13") == found(q="2023-11-15 00:13:20", utc_offset=120) == [lost]
    assert found(q="2023-11-14", utc_offset=120) == []


def test_search_finds_a_halt_for_failed_attempts_by_its_cause(service, agent):
    with RawAgent(service, agent, halts=[Claim(f"c{agent}", "task", "the attempt failed", 1_700_000_000)]) as raw:
        raw.socket.close()
    assert service.get("/v1/halts/search", agent=agent, q="task")["total"] == 1
