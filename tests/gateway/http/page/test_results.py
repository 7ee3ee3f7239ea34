"""What can be done with a result on the page: save it, copy it, play it, and come back to it."""

import json
import re
import subprocess

import numpy as np
import pysubs2
import pytest
from playwright.sync_api import expect

from tests.support.calls import clip
from tests.support.command import program
from tests.support.media import SPEECH, TEXT_A, audio_bytes, clip_a, image_bytes, photo, silence
from tests.support.page import HOST_NAME, choose, enter_key, field, finished, saved
from tests.support.stack import eventually


def test_a_transcript_is_saved_and_copied_over_plain_http_at_a_host_name(visit, speech_server):
    page = visit(speech_server, f"http://{HOST_NAME}")
    assert not page.evaluate("isSecureContext")
    choose(page, "my talk.v2.flac", SPEECH.read_bytes())
    card = finished(page)
    text = " ".join(card.locator(".final [dir]").all_inner_texts()).split()
    assert " ".join(text).startswith(TEXT_A)

    name, plain = saved(card, "Text")
    assert (name, plain.split()) == ("my talk.v2.txt", text)
    for format in "srt", "vtt":
        name, subtitles = saved(card, format.upper())
        cues = pysubs2.SSAFile.from_string(subtitles)
        assert (name, cues.format) == (f"my talk.v2.{format}", format)
        assert [word for cue in cues for word in cue.plaintext.split()] == text
    name, whole = saved(card, "JSON")
    whole = json.loads(whole)
    assert (name, whole["file"]) == ("my talk.v2.json", "my talk.v2.flac")
    assert [word["word"].strip() for s in whole["segments"] for word in s["words"]] == text

    card.get_by_role("button", name="Copy").click()
    expect(card.locator(".copy")).to_have_text("Copied")
    page.press("#key", "ControlOrMeta+V")
    assert page.input_value("#key").split() == text


def test_the_page_works_over_tls_and_stores_no_key(visit, stack, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN={HOST_NAME}".split()
    subprocess.run([program("openssl"), *request, "-out", cert, "-keyout", key], check=True)
    with stack.gateway(
        stack.models[:1], admin_key="sesame", api_keys=["a"], tls_cert=cert, tls_key=key
    ) as server:
        page = visit(server, f"https://{HOST_NAME}")
        enter_key(page, "sesame")
        expect(page.locator("#pool")).to_be_visible()
        choose(page, "train.wav", clip())
        card = finished(page)
        assert "morning train" in saved(card, "SRT")[1]
        stored = page.evaluate("JSON.stringify([sessionStorage, localStorage, document.cookie])")
        assert "morning" in stored
        assert "sesame" not in stored

        page.click("#microphone")
        expect(card.locator(".facts")).to_contain_text("listening")
        page.click("#microphone")
        finished(page)


def test_results_stay_over_a_reload_until_they_are_removed(visit, server):
    page = visit(server)
    field(page, "alt_text").check()
    choose(page, "cup.png", image_bytes(photo()), "image/png")
    expect(finished(page).locator(".picture")).to_be_visible()
    expect(page.locator(".final [dir]")).to_have_text(re.compile(r"^A .*coffee.*\.$"))
    choose(page, "train.wav", clip())
    subtitles = saved(finished(page), "SRT")
    shown = page.locator(".result :is(.name, .facts, .final)")
    before = shown.all_inner_texts()

    page.reload()
    expect(shown).to_have_text(before, use_inner_text=True)
    expect(page.locator(".picture").last).to_be_visible()
    card = finished(page)
    assert saved(card, "SRT") == subtitles
    expect(card.locator(".final .time")).to_be_disabled()
    expect(card.locator(".silent")).to_contain_text("Open it again")
    for content, trouble in (b"other", "That is another file. Choose train.wav."), (clip(), ""):
        file = {"name": "train.wav", "mimeType": "audio/wav", "buffer": content}
        card.locator(".chooser").set_input_files(file)
        expect(card.locator(".trouble")).to_have_text(trouble)
    expect(card.locator(".final .time")).to_be_enabled()
    expect(card.get_by_role("button", name="Run again")).to_be_visible()

    card.get_by_role("button", name="Remove").click()
    page.reload()
    expect(page.locator(".name")).to_have_text(["cup.png"])


@pytest.mark.slow
def test_a_result_that_a_reload_cut_short_says_so_and_is_saved_as_partial(visit, speech_server):
    page = visit(speech_server)
    samples = np.tile(np.concatenate([clip_a(), silence(27)]), 30)
    choose(page, "lecture.wav", audio_bytes(samples, codec="pcm_mulaw", rate=8000))
    expect(page.locator(".final")).to_contain_text("morning train")
    page.reload()
    card = finished(page, "interrupted")
    expect(card.locator(".error")).to_contain_text("reloaded")
    name, whole = saved(card, "JSON")
    assert name == "lecture.partial.json"
    assert "ended early" in json.loads(whole)["warnings"][0]
    speech_server.wait_idle()


@pytest.mark.slow
def test_a_result_for_which_storage_has_no_room_says_so(visit, speech_server):
    page = visit(speech_server)
    page.evaluate(
        """() => {
            for (let size = 1 << 22, count = 0; size > 16; count++) {
                try { sessionStorage.setItem(count, "x".repeat(size)); } catch { size >>= 1; }
            }
        }"""
    )
    choose(page, "train.wav", clip())
    expect(finished(page).locator(".trouble")).to_contain_text("no room to keep this")


def test_a_click_on_a_word_plays_from_it(visit, speech_server):
    page = visit(speech_server)
    choose(page, "train.flac", SPEECH.read_bytes(), "audio/flac")
    card = finished(page)
    words = [w for s in json.loads(saved(card, "JSON")[1])["segments"] for w in s["words"]]
    start = next(word["start"] for word in words if word["word"] == " coffee")
    card.get_by_text("coffee", exact=True).click()
    played = "audio => audio.played.length && [audio.played.start(0), audio.played.end(0)]"
    first, last = eventually(lambda: card.locator("audio").evaluate(played))
    assert first == pytest.approx(start, abs=0.1)
    assert last > first


def test_a_format_that_the_browser_cannot_play_says_so(visit, speech_server):
    page = visit(speech_server)
    choose(page, "train.aiff", audio_bytes(clip_a(), "aiff", "pcm_s16be"), "audio/aiff")
    card = finished(page)
    expect(card.locator(".silent")).to_contain_text("cannot play this format")
    expect(card.locator(".final .time")).to_be_disabled()
    expect(card.locator("audio")).to_be_hidden()


@pytest.mark.parametrize("name", ["photo.heic", "photo.tif"])
def test_a_format_that_the_browser_cannot_show_has_a_thumbnail(
    visit, speech_server, eval_data, name
):
    page = visit(speech_server)
    choose(page, name, (eval_data / "formats" / name).read_bytes())
    picture = page.locator(".picture")
    expect(picture).to_be_visible()
    size = "image => image.decode().then(() => [image.naturalWidth, image.naturalHeight])"
    assert min(picture.evaluate(size)) >= 110
