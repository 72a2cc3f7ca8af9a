"""The system's Chromium, or with BROWSER=firefox its Firefox."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.servers import wait_for

expect.set_options(timeout=30_000)
FIREFOX = os.environ.get("BROWSER") == "firefox"


def launch(playwright, downloads=None):
    if FIREFOX:
        # This channel drives an unpatched Firefox. Debian's needs playwright 1.58: 1.66 sends a command that it lacks.
        folder = {"browser.download.folderList": 2, "browser.download.dir": str(downloads)} if downloads else {}
        return playwright.firefox.launch(
            channel="moz-firefox", executable_path=shutil.which("firefox"), firefox_user_prefs=folder
        )
    return playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])


# Not for the whole session: while Playwright runs, its event loop keeps other tests from starting theirs.
@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with sync_playwright() as playwright:
        yield launch(playwright, tmp_path_factory.getbasetemp())


@pytest.fixture
def page(browser):
    """Fails the test on a script error, an alert, or a breach of the content security policy."""
    problems = []

    def note(message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            problems.append(message.text)

    with browser.new_context(has_touch=True) as context:
        page = context.new_page()
        page.on("console", note)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: problems.append(dialog))
        yield page
    assert problems == []


def heading(page):
    return page.get_by_role("heading", level=1)


def press(page, name):
    page.get_by_role("button", name=name).click()


def tap(locator):
    """In Firefox, Playwright's `tap` does nothing."""
    locator.click() if FIREFOX else locator.tap()


def download(page, button, tmp_path_factory):
    """The .npz file that `button` saves. In Firefox, Playwright does not report it."""
    if FIREFOX:
        press(page, button)
        return wait_for(lambda: [each for each in tmp_path_factory.getbasetemp().glob("*.npz") if each.stat().st_size])[
            0
        ]
    with page.expect_download() as started:
        press(page, button)
    return started.value.path()


def send_form(page, by="ana", reason="checked", outcome=None):
    page.get_by_label("Your name").fill(by)
    if outcome:
        page.get_by_role("dialog").get_by_label(outcome).check()
    page.get_by_label("Reason").fill(reason)
    page.keyboard.press("Enter")


def complete_form(page, **fields):
    send_form(page, **fields)
    expect(page.get_by_role("dialog")).to_have_count(0)


def cut_or_overflowing(page):
    """The text of each name and tag that is cut short, and of the page if it scrolls sideways."""
    return page.evaluate(
        """[document.documentElement, ...document.querySelectorAll("td, .tag, .who, .top *, dialog")]
        .filter((each) => each.clientWidth && each.scrollWidth > each.clientWidth + 1 && !each.matches(".brand, .pick"))
        .map((each) => each.textContent.slice(0, 60))"""
    )
