"""Sending files and speech from the page, and the options that it offers."""

import base64
import dataclasses
import re

import numpy as np
from playwright.sync_api import expect

from tests.support.media import PHOTO, SPEECH, audio_bytes, clip_a, silence
from tests.support.page import choose, field, finished, saved

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
SPEAK = """(wav) => {
    navigator.mediaDevices.getUserMedia = async () => {
        const context = new AudioContext();
        const bytes = Uint8Array.from(atob(wav), (character) => character.charCodeAt(0));
        const buffer = await context.decodeAudioData(bytes.buffer);
        const voice = new AudioBufferSourceNode(context, { buffer, loop: true });
        voice.start();
        return voice.connect(context.createMediaStreamDestination()).stream;
    };
}"""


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
    field(page, "prompt").fill(MARKUP)
    choose(page, "no extension", PHOTO.read_bytes())
    card = finished(page)
    caption = card.locator(".final").inner_text()
    assert caption.replace(" ", "").startswith(MARKUP.replace(" ", ""))
    assert card.locator("b, img[src=x]").count() == 0
    expect(card.locator(".picture")).to_be_visible()


def test_only_the_translations_that_the_model_can_make_are_offered(visit, speech_server):
    page = visit(speech_server)
    expect(field(page, "task").locator("option")).to_have_text(["Transcribe", "Into English"])
    field(page, "language").select_option("en")
    expect(field(page, "task").locator("option")).to_have_text(["Transcribe"])

    def as_turbo(route):
        models = [model | {"target_languages": []} for model in route.fetch().json()["data"]]
        route.fulfill(json={"data": models})

    page.route("**/v1/models", as_turbo)
    visit(speech_server)
    expect(field(page, "language")).to_have_value("auto")
    expect(field(page, "task").locator("option")).to_have_text(["Transcribe"])


def test_the_controls_follow_the_abilities_of_the_chosen_model(visit, speech_server):
    page = visit(speech_server)
    expect(field(page, "prompt")).to_be_disabled()  # No caption model is served.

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
        field(page, "speech_model").select_option(name)
        for control in page.locator("#microphone"), field(page, "language"), field(page, "task"):
            expect(control).to_be_enabled(enabled=enabled)
    tasks = field(page, "task").locator("option")
    field(page, "language").select_option("en")
    expect(tasks).to_have_text(["Transcribe", "Into French", "Into German"])
    field(page, "language").select_option("de")
    expect(tasks).to_have_text(["Transcribe", "Into English"])


def test_a_tuned_model_offers_its_language_first_and_can_still_detect(visit, stack, monkeypatch):
    with stack.gateway(stack.models[:1]) as server:
        (model,) = server.gateway._registry
        monkeypatch.setattr(
            model, "spec", dataclasses.replace(model.spec, default_language="german")
        )
        page = visit(server)
        expect(field(page, "language")).to_have_value("de")
        field(page, "language").select_option(label="Detect")
        choose(page, "train.wav", audio_bytes(clip_a()))
        expect(finished(page).locator(".facts")).to_contain_text("· English ·")


def test_a_long_recording_shows_how_far_it_has_come(visit, speech_server):
    page = visit(speech_server)
    page.evaluate(
        """() => {
            window.shown = [];
            const note = ({ target, addedNodes }) =>
                target.matches(".facts") && shown.push(addedNodes[0].textContent);
            new MutationObserver((changes) => changes.forEach(note))
                .observe(document.getElementById("results"), { childList: true, subtree: true });
        }"""
    )
    samples = np.concatenate([silence(45), clip_a(), silence(173.5)])
    # No browser here reads AIFF, so the length is the server's.
    choose(page, "lecture.aiff", audio_bytes(samples, "aiff", "pcm_s16be"))
    expect(finished(page).locator(".facts")).to_contain_text("3:41 in")
    shown = page.evaluate("shown")
    assert "tiny · 0:00 of 3:41" in shown
    assert "tiny · English · 0:47 of 3:41" in shown


def test_a_translation_is_labelled_and_runs_again_with_other_options(
    visit, speech_server, eval_data
):
    page = visit(speech_server)
    field(page, "task").select_option(label="Into English")
    choose(page, "tierra.ogg", (eval_data / "multilingual/fleurs-es-003.ogg").read_bytes())
    card = finished(page)
    expect(card.locator(".facts")).to_contain_text("translated from Spanish into English")
    expect(card.locator(".final [lang]").first).to_have_attribute("lang", "en")
    assert saved(card, "SRT")[0] == "tierra.en.srt"

    card.get_by_role("button", name="Run again").click()
    expect(field(card, "task")).to_have_value("en")
    field(card, "task").select_option(label="Transcribe")
    card.get_by_role("button", name="Run", exact=True).click()
    expect(page.locator(".result")).to_have_count(2)
    again = finished(page)
    expect(again.locator(".facts")).to_contain_text("· Spanish ·")
    expect(again.locator(".final")).to_contain_text("movimiento")
    expect(field(page, "task")).to_have_value("en")


def test_speech_from_the_microphone_appears_while_it_is_spoken(visit, speech_server):
    page = visit(speech_server)
    if page.context.browser.browser_type.name == "firefox":  # Its fake microphone only hums.
        voice = audio_bytes(np.concatenate([silence(1), clip_a(), silence(2)]))
        page.evaluate(SPEAK, base64.b64encode(voice).decode())
    field(page, "language").select_option("en")
    page.click("#microphone")
    expect(page.locator(".final")).to_contain_text(re.compile("morning|train|station"))
    page.click("#microphone")
    card = finished(page)
    expect(page.locator("#microphone")).to_have_text("Speak")
    expect(card.locator(".silent")).to_contain_text("not recorded")
    assert re.search("morning|train|station", saved(card, "VTT")[1])
    speech_server.wait_idle()
