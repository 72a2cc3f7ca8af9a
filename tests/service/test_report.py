"""`offmap replay --report`, and the scenes that it shares with the console."""

import json
import re

import numpy as np
import pytest
from playwright.sync_api import expect

import offmap
from offmap.protocol.halt import Halt
from offmap.protocol.messages import HISTORY_STEPS
from offmap_models.loading.open_model import open_model
from offmap_service.console.incident import explain
from offmap_service.models.served_models import Served, load
from tests.agents import PATIENT, episode, feed, post_rows
from tests.servers import wait_for

pytest_plugins = ["tests.browser"]
# As much markup as a file's name can hold.
NAME = "<!--<script><img src=x onerror=alert(1)>&amp;$data.npz"


def save(path, rows):
    path.parent.mkdir(exist_ok=True)
    np.savez(path, action=[action or 0 for action, _ in rows], state=[observation for _, observation in rows])


def data_of(report):
    return json.loads(re.search(r'id="report">(.*?)</script>', report.read_text())[1])


@pytest.mark.needs("chromium")
def test_the_report_is_one_file_that_shows_each_episode(page, cli, toy, tmp_path):
    rows = episode(12)
    rows[7][1][1] += 1e9
    save(tmp_path / "logs" / NAME, rows)
    save(tmp_path / "logs" / "one-row.npz", [(None, np.full(3, np.nan))])
    save(tmp_path / "logs" / "calm.npz", episode(12))
    assert cli("replay", toy.model, tmp_path / "logs", "--report", tmp_path / "report.html").status == 0
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.get_by_role("heading", level=1)).to_have_text("2 of 3 episodes halted")
    page.get_by_role("link", name=NAME).click()
    expect(page.get_by_role("heading", level=1)).to_contain_text(NAME)
    expect(page.locator(".features h3").first).to_have_text("1. state[1]")
    page.get_by_role("slider").press("ArrowRight")
    expect(page.locator(".slider")).to_contain_text("Step 8after the halt")
    page.go_back()
    page.get_by_role("link", name="one-row.npz").click()
    expect(page.locator(".slider")).to_contain_text("Step 0the halt")
    page.go_back()
    page.get_by_role("link", name="calm.npz").click()
    expect(page.locator("plot-area canvas")).to_have_count(2)
    assert page.locator("body img").count() == 0 and len(requested) == 1
    assert "default-src 'none'" in page.locator("meta[http-equiv]").get_attribute("content")


def test_a_long_episode_is_thinned_without_losing_its_peak(cli, toy, tmp_path):
    save(tmp_path / "long.npz", episode(1500, broken_at=1001))
    result = cli("replay", toy.model, tmp_path / "long.npz", "--json", "--report", tmp_path / "new" / "report.html")
    scored, [shown] = json.loads(result.out), data_of(tmp_path / "new" / "report.html")["episodes"]
    assert len(shown["trace"]["x"]) < 700
    assert max(shown["trace"]["cusum"]) == pytest.approx(max(scored["cusum"]), rel=1e-4)
    assert shown["scene"]["steps"][shown["scene"]["focus"]] == scored["halt_step"] == 1001


def test_a_nan_is_blamed_on_the_feature_that_holds_it(cli, toy, tmp_path):
    rows = episode(6)
    rows[4][1][2] = np.nan
    save(tmp_path / "nan.npz", rows)
    assert cli("replay", toy.model, tmp_path / "nan.npz", "--report", tmp_path / "report.html").status == 0
    [shown] = data_of(tmp_path / "report.html")["episodes"]
    worst = shown["scene"]["features"][0]
    assert (shown["cause"], worst["name"], worst["observed"][4]) == ("invalid", "state[2]", None)


def test_a_forgotten_report_name_overwrites_no_log(cli, toy, tmp_path):
    for name in ("a.npz", "b.npz"):
        save(tmp_path / name, episode(3))
    before = (tmp_path / "a.npz").read_bytes()
    result = cli("replay", toy.model, "--report", tmp_path / "a.npz", tmp_path / "b.npz")
    assert result.status == 2 and "would overwrite" in result.err and (tmp_path / "a.npz").read_bytes() == before


def test_the_live_scene_and_the_replayed_evidence_repeat_the_halt(cli, toy, service, agent, tmp_path):
    last = HISTORY_STEPS + 20
    with offmap.connect(service.url, agent=agent, **PATIENT) as monitor:
        verdicts = feed(monitor, episode(last, broken_at=last))
    path = f"/v1/halts/{verdicts[-1].halt_id}"
    wait_for(lambda: service.get(path)["evidence"])
    live = service.get(f"/console/scenes/{verdicts[-1].halt_id}")
    assert live["exact"] and live["steps"][0] > 0 and live["steps"][live["focus"]] == last
    assert live["cusum"] == pytest.approx([verdicts[step].cusum for step in live["steps"]], rel=1e-3, abs=1e-3)
    assert verdicts[-1].reason.startswith(live["channel"]) and live["features"][0]["name"] in verdicts[-1].reason

    (tmp_path / "evidence.npz").write_bytes(service.http.get(f"{path}/evidence").content)
    cli("replay", toy.model, tmp_path / "evidence.npz", "--report", tmp_path / "report.html")
    [shown] = data_of(tmp_path / "report.html")["episodes"]
    assert (shown["halt_step"], shown["reason"]) == (last, verdicts[-1].reason)
    assert shown["scene"]["steps"][-1] == last


def test_another_model_draws_the_evidence_afresh_and_says_so(toy, service, agent):
    verdicts = post_rows(service, agent, episode(5, broken_at=5))
    path = f"/v1/halts/{verdicts[-1]['halt_id']}"
    halt, evidence = Halt(**service.get(path)), service.http.get(f"{path}/evidence").content
    version = load(open_model(toy.model), "kl-bound", "cpu")
    scene = explain(halt, evidence, Served("toy", version, version))
    assert not scene["exact"] and scene["steps"] == [0, 1, 2, 3, 4, 5]


def test_the_console_is_served_under_a_policy_and_only_its_own_files(service):
    assert "default-src 'none'" in service.http.get("/").headers["content-security-policy"]
    for name in ("routes.py", "..%2Froutes.py", "%2E%2E"):
        assert service.http.get(f"/console/static/{name}").status_code == 404
    assert not re.search(r'(src|href)="(https?:)?//', service.http.get("/docs").text)
