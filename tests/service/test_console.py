"""The console in Chromium, against a real service."""

from contextlib import ExitStack
from itertools import cycle
from urllib.parse import urlsplit

import numpy as np
import pytest
from playwright.sync_api import expect

import offmap
from offmap_models.drills.playing import play
from offmap_models.lab import doorkey
from offmap_models.lab.catalog import make_policy
from tests.agents import PATIENT, episode, feed, post_rows
from tests.servers import Service, wait_for

pytest_plugins = ["tests.browser"]
pytestmark = pytest.mark.needs("chromium")
MARKUP = "<img src=x onerror=alert(1)></script><b>&amp;'\""
TOKENS = {"OFFMAP_AGENT_TOKEN": "for-agents", "OFFMAP_OPERATOR_TOKEN": "for-operators"}


@pytest.fixture(scope="module")
def shared_service(toy, tmp_path_factory):
    with Service("doorkey", toy.model, folder=tmp_path_factory.mktemp("console")) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture
def service(shared_service):
    yield shared_service
    for halt in shared_service.halts(active=True):
        shared_service.clear(halt["id"])


def tab_to(page, name):
    """Presses Tab until the control whose label or text has `name` is focused."""
    label = "(e => e === document.body ? '' : e.ariaLabel ?? e.textContent)(document.activeElement)"
    for _ in range(60):
        page.keyboard.press("Tab")
        if name in page.evaluate(label):
            return
    raise AssertionError(f"the keyboard does not reach {name!r}")


def pixels(page, selector):
    """The RGB values on a canvas."""
    read = "c => [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data].filter((_, i) => i % 4 < 3)"
    return page.locator(selector).evaluate(read)


def fits_width(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def fill_form(page, reason):
    page.get_by_label("Your name").fill("ana")
    page.get_by_label("Reason").fill(reason)
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_have_count(0)


def test_a_novelty_is_seen_explained_and_cleared_by_keyboard_alone(page, service):
    hosts = set()
    page.on("request", lambda request: hosts.add(urlsplit(request.url).netloc))
    page.goto(service.url)
    expect(page.get_by_role("heading", level=1)).to_be_focused()
    with offmap.Monitored(doorkey.make("BrokenDoor"), service.url, agent="arm-3", model="doorkey", **PATIENT) as env:
        seen = [observation for _, observation, _ in play(env, make_policy("shortest-path", env, 3), 3)]
        expect(page.get_by_text("arm-3 halted on a novelty")).to_be_visible()
        with pytest.raises(offmap.Halted) as halted:
            env.reset()

        tab_to(page, "arm-3 halted")
        page.keyboard.press("Enter")
        expect(page.locator(".lead")).to_contain_text(halted.value.verdict.reason)
        wait_for(lambda: pixels(page, "canvas.seen") == seen[-1].ravel().tolist())
        wait_for(lambda: any(pixels(page, "canvas.expected")))
        assert np.abs(pixels(page, "canvas.expected") - seen[-1].ravel()).max() > 64
        tab_to(page, "Step")
        page.keyboard.press("Home")
        assert pixels(page, "canvas.seen") == seen[0].ravel().tolist()

        tab_to(page, "Clear this halt")
        page.keyboard.press("Enter")
        for text in ("ana", "door mended"):
            page.keyboard.type(text)
            page.keyboard.press("Tab")
        page.keyboard.press("Space")
        page.keyboard.press("Enter")
        assert env.wait_until_cleared(30)
        env.reset()
    expect(page.locator(".summary")).to_contain_text("Cleared: real change")
    [halt] = service.halts("arm-3")
    assert (halt["cleared_by"], halt["cleared_reason"], halt["outcome"]) == ("ana", "door mended", "real")
    assert hosts - {""} == {urlsplit(service.url).netloc}


def test_forty_halts_are_one_incident_and_a_later_one_is_not_cleared_with_them(page, service):
    for number in range(40):
        post_rows(service, f"cart-{number}", episode(2, number, broken_at=2), model="toy")
    page.goto(service.url)
    expect(page.locator(".incident h3")).to_have_text(["40 agents halted on a novelty"])
    page.locator(".incident").click()
    expect(page.locator(".features h3").first).to_contain_text("1. state[")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download evidence").click()
    with np.load(download.value.path()) as evidence:
        assert len(evidence["action"]) == 3
    page.get_by_role("button", name="Clear all 40").click()
    post_rows(service, "latecomer", episode(2, broken_at=2), model="toy")
    expect(page.get_by_text("Clear all 41")).to_be_attached()
    fill_form(page, "a gust")
    assert [halt["agent"] for halt in service.halts(active=True)] == ["latecomer"]


def test_the_fleet_is_filtered_sorted_and_halted(page, service):
    with ExitStack() as stack:
        monitors = {}
        for number, site in ((2, "north"), (10, "north"), (3, "south")):
            connecting = offmap.connect(
                service.url, agent=f"arm-{number}", model="toy", labels={"site": site}, **PATIENT
            )
            monitors[number] = stack.enter_context(connecting)
            feed(monitors[number], episode(number))
        page.goto(service.url)
        page.get_by_role("searchbox").fill("ARM site=north")
        expect(page.locator("td a")).to_have_text(["arm-2", "arm-10"])
        page.get_by_role("button", name="Step", exact=True).click()
        expect(page.locator("td a")).to_have_text(["arm-10", "arm-2"])

        page.get_by_role("link", name="arm-2").click()
        kl = feed(monitors[2], episode(5, seed=7))[-1].kl
        wait_for(lambda: page.locator("plot-area").last.evaluate("area => area.data[1].at(-1)") == kl)
        page.get_by_role("button", name="Halt this agent").click()
        fill_form(page, "looks odd")
        wait_for(lambda: monitors[2].halted)
        assert not monitors[3].halted
        page.get_by_role("button", name="Halt all").click()
        fill_form(page, "fire drill")
        wait_for(lambda: monitors[3].halted and monitors[10].halted)


def test_the_agents_of_replicas_that_answer_in_turn_are_all_shown(page, service):
    post_rows(service, "rover", episode(1), model="toy")
    answer = service.get("/console/fleet")
    [rover] = (agent for agent in answer["agents"] if agent["id"] == "rover")
    answers = cycle(answer | {"replica": name, "agents": [rover | {"id": f"on-{name}"}]} for name in "ab")
    page.route("**/console/fleet", lambda route: route.fulfill(json=next(answers)))
    page.goto(service.url)
    expect(page.locator("td a")).to_have_text(["on-a", "on-b"])
    expect(page.get_by_text("Live, 2 replicas")).to_be_visible()


def test_markup_stays_text_and_fits_a_phone(page, service):
    agent = f"{MARKUP}/?#%"
    page.set_viewport_size({"width": 360, "height": 700})
    with offmap.connect(
        service.url, agent=agent, model="toy", labels={MARKUP: MARKUP}, on_halt=id, **PATIENT
    ) as monitor:
        feed(monitor, episode(3))
        halt = service.halt(agent, MARKUP + "x" * 500)
        page.goto(service.url)
        for click, shown in (
            ("td a >> text=onerror", "plot-area canvas"),
            (".incident", ".features"),
            ("nav a >> nth=1", "h2"),
        ):
            expect(page.locator("main")).to_contain_text(halt["reason"])
            expect(page.locator("main")).to_contain_text(agent)
            assert page.locator("body img").count() == 0 and fits_width(page)
            page.locator(click).click()
            expect(page.locator(shown).first).to_be_visible()
        expect(page.locator("main")).to_contain_text(agent)
    with pytest.raises(Exception, match="TrustedHTML"):
        page.context.new_page().goto(service.url).frame.evaluate("document.body.innerHTML = '<i>'")


def test_sign_in_then_an_outage_and_its_end(page, toy, tmp_path):
    with Service(toy.model, folder=tmp_path, env=TOKENS) as guarded:
        for path in ("/console/fleet", "/console/scenes/abc"):
            assert guarded.http.get(path, headers={"Authorization": "Bearer for-agents"}).status_code == 403
        page.goto(guarded.url)
        for token, said in (("guess", "the token is wrong"), ("for-agents", "not the agent token")):
            page.get_by_label("Operator token").fill(token)
            page.keyboard.press("Enter")
            expect(page.get_by_text(said)).to_be_visible()
        page.get_by_label("Operator token").fill("for-operators")
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", level=1)).to_have_text("No agents are connected")

        guarded.kill()
        expect(page.get_by_text("This page shows the fleet as it was")).to_be_visible()
        guarded.start()
        guarded.halt("*")
        expect(page.get_by_role("heading", level=1)).to_have_text("The whole fleet is halted")
        expect(page.get_by_text("Disconnected")).to_have_count(0)
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Operator token")).to_be_focused()
