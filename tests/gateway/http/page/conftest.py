"""Each test of the page runs in headless Chromium and, among the slow tests, in Firefox."""

import functools
import re
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.command import program
from tests.support.media import audio_bytes, clip_a, silence
from tests.support.page import HOST_NAME

POLICY = re.compile("Content.Security.Policy")
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    f"--host-resolver-rules=MAP {HOST_NAME} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

expect.set_options(timeout=90_000)


def chromium(playwright, folder, microphone):
    voice = folder / "voice.wav"
    voice.write_bytes(audio_bytes(np.concatenate([silence(1), clip_a(), silence(2)])))
    flags = [
        "--use-fake-ui-for-media-stream"
        if microphone == "allowed"
        else "--deny-permission-prompts",
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={voice}",
    ]
    return playwright.chromium.launch(executable_path=program("chromium"), args=OFFLINE + flags)


def firefox(playwright, folder, microphone):
    """An ordinary Firefox, which Playwright drives over WebDriver BiDi."""
    preferences = {
        "network.dns.localDomains": HOST_NAME,
        "network.proxy.type": 0,
        "media.cubeb.force_mock_context": True,  # Without a sound card, its audio clock stands.
        "media.navigator.streams.fake": True,
        "media.navigator.permission.disabled": microphone == "allowed",
        "permissions.default.microphone": 1 if microphone == "allowed" else 2,
    }
    browser = playwright.firefox.launch(
        channel="moz-firefox",
        executable_path=shutil.which("firefox-esr") or program("firefox"),
        firefox_user_prefs=preferences,
        downloads_path=folder,
    )
    browser.downloads = folder
    return browser


# Not for the session: while Playwright runs, no other event loop can in this thread.
@pytest.fixture(scope="module", params=[chromium, pytest.param(firefox, marks=pytest.mark.slow)])
def launch(request, tmp_path_factory):
    @functools.cache
    def launch(microphone):
        return request.param(playwright, tmp_path_factory.mktemp("browser"), microphone)

    with sync_playwright() as playwright:
        yield launch


@pytest.fixture
def microphone():
    """A test may parametrize it as "refused"."""
    return "allowed"


@pytest.fixture
def visit(launch, microphone):
    """Also checks that no script failed, and that the page asked only its own server."""
    page = launch(microphone).new_page(ignore_https_errors=True)
    problems, urls, homes = [], [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: problems.append(dialog.message))
    page.on("console", lambda line: POLICY.search(line.text) and problems.append(line.text))
    page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))

    def visit(server, origin="http://127.0.0.1"):
        """`server` may be a wire in front of one."""
        address = getattr(server, "http_address", server.address)
        homes.append(f"{origin}:{address.rpartition(':')[2]}/")
        page.goto(homes[-1])
        expect(page.locator("#status")).not_to_have_text("Connecting")
        return page

    yield visit
    page.close()
    assert problems == []
    assert [url for url in urls if not url.startswith(tuple(homes))] == []
