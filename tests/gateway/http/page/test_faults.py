"""Whatever goes wrong, the page gives the cause and says what to do."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.calls import clip
from tests.support.page import HOST_NAME, choose, enter_key, finished, saved
from tests.support.wire import Wire


def says(page, status, advice):
    expect(page.locator("#status")).to_have_text(status)
    expect(page.locator("#advice")).to_have_text(re.compile(advice))
    return page.locator("#advice").inner_text()


def error(page):
    return finished(page, "failed").locator(".error").inner_text()


def test_a_file_that_is_not_media_shows_the_cause(visit, speech_server):
    page = visit(speech_server)
    choose(page, "empty.mp3", b"", "audio/mpeg")
    assert "empty" in error(page)


def test_a_key_with_a_curly_quote_is_named_as_the_cause(visit, serve):
    page = visit(serve(api_keys=["it's"]).server)
    says(page, "Needs a valid key", "needs a key. Enter")
    enter_key(page, "it’s")
    advice = says(page, "Check the key", r"contains ’ \(U\+2019\).*type it again")
    choose(page, "train.wav", clip())
    assert error(page) == advice
    enter_key(page, "its")
    says(page, "Needs a valid key", "does not know this key")
    enter_key(page, "it's")
    says(page, "Ready", "^$")


@pytest.mark.slow
def test_a_stalled_server_is_told_from_one_that_is_gone(visit, stack, speech_server):
    with Wire(stack, speech_server.http_address) as wire:
        page = visit(wire)
        choose(page, "train.wav", clip())
        card = finished(page)
        wire.pause()
        advice = says(page, "Not answering", "not answered for 5 s.*look at its log")
        expect(page.locator("#locked")).to_have_text(advice)
        expect(page.locator("#pool")).to_be_hidden()
        wire.resume()
        says(page, "Ready", "^$")
    advice = says(page, "No connection", "Check the network")
    card.get_by_role("button", name="SRT").click()
    expect(card.locator(".trouble")).to_have_text(f"Not saved. {advice}")
    assert "morning train" in saved(card, "Text")[1]


def test_a_drain_is_told_from_warming_up(visit, serve):
    server = serve(replicas=[]).server
    page = visit(server)
    says(page, "Warming up", "Not ready yet: tiny. Wait")
    server.run(server.running.drain())
    says(page, "Shutting down", "takes no new ones.*started again")
    choose(page, "train.wav", clip())
    assert error(page) == "The server is shutting down. Try again once the page says Ready."


@pytest.mark.parametrize("microphone", ["refused"])
def test_a_refused_microphone_says_where_to_allow_it(visit, speech_server):
    page = visit(speech_server)
    page.click("#microphone")
    assert "Allow it beside the address bar" in error(page)
    expect(page.locator("#microphone")).to_have_text("Speak")


def test_on_plain_http_the_microphone_asks_for_https(visit, speech_server):
    page = visit(speech_server, f"http://{HOST_NAME}")
    page.click("#microphone")
    assert "HTTPS or on localhost" in error(page)
