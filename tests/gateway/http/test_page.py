"""The page, in headless Chromium."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.command import program
from tests.support.media import PHOTO, SPEECH, audio_bytes, clip_a, silence, speech

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]

expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    voice = tmp_path_factory.mktemp("microphone") / "voice.wav"
    voice.write_bytes(audio_bytes(np.concatenate([silence(1), clip_a(), silence(2)])))
    microphone = [
        "--use-fake-ui-for-media-stream",
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={voice}",
    ]
    path = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE + microphone)


@pytest.fixture
def visit(browser):
    """Also checks that no script failed, and that the page asked only its own server."""
    page = browser.new_page()
    problems, urls = [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: problems.append(dialog.message))
    page.on("console", lambda line: "Content Security" in line.text and problems.append(line.text))
    page.on("request", lambda request: urls.append(request.url.removeprefix("blob:")))

    def visit(server):
        page.goto(f"http://{server.http_address}/")
        expect(page.locator("#status")).not_to_have_text("Connecting")
        return page

    yield visit
    home = page.url
    page.close()
    assert problems == []
    assert [url for url in urls if not url.startswith(home)] == []


def choose(page, name, content, mime="application/octet-stream"):
    page.set_input_files("#files", {"name": name, "mimeType": mime, "buffer": content})


def finished(page, state="done"):
    card = page.locator(".result").first
    expect(card).not_to_have_attribute("data-state", "running")
    assert card.get_attribute("data-state") == state, card.inner_text()
    return card


def test_a_dropped_recording_is_transcribed_and_its_name_stays_text(visit, speech_server):
    page = visit(speech_server)
    page.evaluate(
        """([name, bytes]) => {
            window.drafts = new Set();
            // By each change, since a busy browser reports several at once.
            const note = ({ target, addedNodes }) =>
                target.closest(".draft") && drafts.add(addedNodes[0]?.textContent);
            new MutationObserver((changes) => changes.forEach(note))
                .observe(document.getElementById("results"), { childList: true, subtree: true });
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
            document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
        }""",
        [MARKUP, list(SPEECH.read_bytes())],
    )
    card = finished(page)
    assert "morning train" in card.locator(".final").inner_text()
    assert "English" in card.locator(".facts").inner_text()
    assert page.evaluate("[...drafts].filter(Boolean).length") > 1, "no text arrived bit by bit"
    assert card.locator(".name").inner_text() == MARKUP
    assert card.locator("b, img[src=x]").count() == 0


def test_a_photograph_is_captioned_and_its_prompt_stays_text(visit, server):
    page = visit(server)
    page.fill("#prompt", MARKUP)
    choose(page, "no extension", PHOTO.read_bytes())
    card = finished(page)
    caption = card.locator(".final").inner_text()
    assert caption.replace(" ", "").startswith(MARKUP.replace(" ", ""))
    assert card.locator("b, img[src=x]").count() == 0
    expect(card.locator(".picture")).to_be_visible()


def test_only_the_translations_that_the_model_can_make_are_offered(visit, speech_server):
    page = visit(speech_server)
    expect(page.locator("#task option")).to_have_text(["Transcribe", "Into English"])
    page.select_option("#language", "en")
    expect(page.locator("#task option")).to_have_text(["Transcribe"])

    def as_turbo(route):
        models = [model | {"target_languages": []} for model in route.fetch().json()["data"]]
        route.fulfill(json={"data": models})

    page.route("**/v1/models", as_turbo)
    visit(speech_server)
    expect(page.locator("#language")).to_have_value("")
    expect(page.locator("#task option")).to_have_text(["Transcribe"])


def test_the_controls_follow_the_abilities_of_the_chosen_model(visit, speech_server):
    page = visit(speech_server)
    expect(page.locator("#prompt")).to_be_disabled()  # No caption model is served.

    def with_two_more(route):
        model = next(each for each in route.fetch().json()["data"] if each["id"] == each["root"])
        plain = {"abilities": ["transcribe"], "languages": ["en"], "target_languages": []}
        several = {"languages": ["en", "de", "fr"], "target_languages": ["en", "de", "fr"]}
        others = {"plain": plain, "several": several}
        more = [model | fields | {"id": name, "root": name} for name, fields in others.items()]
        route.fulfill(json={"data": [model, *more]})

    page.route("**/v1/models", with_two_more)
    visit(speech_server)
    for name, enabled in ("plain", False), ("several", True):
        page.select_option("#speech-model", name)
        for control in "#microphone", "#language", "#task":
            expect(page.locator(control)).to_be_enabled(enabled=enabled)
    tasks = page.locator("#task option")
    page.select_option("#language", "en")
    expect(tasks).to_have_text(["Transcribe", "Into French", "Into German"])
    page.select_option("#language", "de")
    expect(tasks).to_have_text(["Transcribe", "Into English"])


def test_a_file_that_is_not_media_shows_the_cause(visit, speech_server):
    page = visit(speech_server)
    choose(page, "empty.mp3", b"", "audio/mpeg")
    assert "empty" in finished(page, "failed").locator(".error").inner_text()


def test_speech_from_the_microphone_appears_while_it_is_spoken(visit, speech_server):
    page = visit(speech_server)
    page.select_option("#language", "en")
    page.click("#microphone")
    expect(page.locator(".final")).to_contain_text(re.compile("morning|train|station"))
    page.click("#microphone")
    finished(page)
    expect(page.locator("#microphone")).to_have_text("Speak")
    speech_server.wait_idle()


def test_with_the_admin_key_slots_fill_and_an_eviction_empties_them(visit, stack):
    with stack.gateway(stack.models[:1], api_keys=["sesame"], admin_key="root") as server:
        page = visit(server)
        expect(page.locator("#status")).to_have_text("Needs a valid key")
        expect(page.locator("#locked")).to_contain_text("admin key")
        page.fill("#key", "root")
        page.press("#key", "Enter")
        expect(page.locator(".cross .slot")).to_have_count(stack.models[0].slots)

        held = page.locator(".slot[data-state=decoding][title]")
        choose(page, "lecture.wav", audio_bytes(np.tile(speech(), 60)), "audio/wav")
        expect(held.first).to_be_visible()
        page.get_by_role("button", name="Evict").click()
        assert "evicted" in finished(page, "failed").locator(".error").inner_text()
        expect(held).to_have_count(0)
        expect(page.locator("#requests li")).to_have_count(0)
