"""Each test of the page runs in headless Chromium and, among the slow tests, in Firefox."""

import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.command import program
from tests.support.media import audio_bytes, clip_a, silence
from tests.support.page import HOST_NAME

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    f"--host-resolver-rules=MAP {HOST_NAME} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
FIREFOX_PREFERENCES = {
    "network.dns.localDomains": HOST_NAME,
    "network.proxy.type": 0,
    "media.navigator.streams.fake": True,
    "media.navigator.permission.disabled": False,
    "permissions.default.microphone": 2,  # refused
}

expect.set_options(timeout=20_000)


# Not for the session: while Playwright runs, no other event loop can in this thread.
@pytest.fixture(
    scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)]
)
def browser(request, tmp_path_factory):
    """It refuses its microphone, unless a test grants that."""
    with sync_playwright() as playwright:
        if request.param == "firefox":
            # Playwright drives an ordinary Firefox over WebDriver BiDi.
            yield playwright.firefox.launch(
                channel="moz-firefox",
                executable_path=shutil.which("firefox-esr") or program("firefox"),
                firefox_user_prefs=FIREFOX_PREFERENCES,
            )
            return
        voice = tmp_path_factory.mktemp("microphone") / "voice.wav"
        voice.write_bytes(audio_bytes(np.concatenate([silence(1), clip_a(), silence(2)])))
        microphone = [
            "--deny-permission-prompts",
            "--use-fake-device-for-media-stream",
            f"--use-file-for-fake-audio-capture={voice}",
        ]
        path = program("chromium")
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE + microphone)


@pytest.fixture
def visit(browser):
    """Also checks that no script failed, and that the page asked only its own server."""
    page = browser.new_page(ignore_https_errors=True)
    problems, urls, homes = [], [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: problems.append(dialog.message))
    page.on(
        "console",
        lambda line: (
            "-Security-Policy" in line.text.replace(" ", "-") and problems.append(line.text)
        ),
    )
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
