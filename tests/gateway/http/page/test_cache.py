"""The page's Cache panel."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.calls import Upload, clip, holding_slots
from tests.support.media import audio_bytes, speech
from tests.support.page import choose, enter_key, finished


@pytest.fixture
def two_live_requests(serve):
    api = serve()
    for request_id in "first", "second":
        Upload(api, live=True, request_id=request_id).send(bytes(3200))
        api.wait_for_state(request_id, "reading")
    return api


def test_with_the_admin_key_slots_fill_and_an_eviction_empties_them(visit, stack):
    with stack.gateway(stack.models[:1], api_keys=["sesame"], admin_key="root") as server:
        page = visit(server)
        expect(page.locator("#status")).to_have_text("Needs a valid key")
        expect(page.locator("#locked")).to_contain_text("admin key")
        enter_key(page, "root")
        expect(page.locator(".cross .slot")).to_have_count(stack.models[0].slots)

        held = page.locator(".slot[data-state=decoding][title]")
        choose(page, "lecture.wav", audio_bytes(np.tile(speech(), 60)), "audio/wav")
        expect(held.first).to_be_visible()
        page.locator("#requests li", has_not_text="upload-").get_by_role("button").click()
        assert "evicted" in finished(page, "failed").locator(".error").inner_text()
        expect(held).to_have_count(0)
        page.mouse.move(0, 0)
        expect(page.locator("#requests li")).to_have_count(0)


def test_a_double_click_on_evict_ends_one_request(visit, two_live_requests):
    api = two_live_requests
    page = visit(api.server)
    page.get_by_role("button", name="Evict first").dblclick(delay=100)
    expect(page.locator("[data-id=first]")).to_contain_text("ended")
    # However slow the second click is, the pointer is still over the same row.
    page.wait_for_timeout(2000)
    page.mouse.down()
    page.mouse.up()
    page.mouse.move(0, 0)
    expect(page.locator("#requests code")).to_have_text(["second"])
    assert list(api.requests()) == ["second"]


def test_an_eviction_that_fails_says_why_and_can_be_tried_again(visit, two_live_requests):
    api = two_live_requests
    page = visit(api.server)
    page.route("**/page/evict*", lambda route: route.fulfill(status=502, body="Bad Gateway"))
    page.get_by_role("button", name="Evict first").click()
    expect(page.locator("#eviction")).to_have_text(
        "first was not evicted. The server answered 502. "
        "Check that the server behind the proxy is running."
    )
    page.unroute("**/page/evict*")
    page.get_by_role("button", name="Evict first").click()
    expect(page.locator("[data-id=first]")).to_contain_text("ended")
    expect(page.locator("#eviction")).to_be_empty()
    assert list(api.requests()) == ["second"]


def test_seven_files_take_turns_and_the_panel_stays_true(visit, serve, stack):
    api, model = serve(), stack.models[0]
    page = visit(api.server)
    files = [{"name": f"{n}.wav", "mimeType": "audio/wav", "buffer": clip(n)} for n in range(7)]
    with holding_slots(stack, stack.replica(model), model.self_slots):
        page.set_input_files("#files", files)
        expect(page.locator(".cross-count")).to_have_text("1 of 8 leased, 3 queued")
        expect(page.locator(".self-count")).to_have_text("16 of 16 leased")
        waiting = page.locator(".result[data-state=waiting]")
        expect(waiting.locator(".name")).to_have_text(["6.wav", "5.wav", "4.wav", "3.wav"])
        for _ in range(3):
            waiting.last.get_by_role("button", name="Cancel").click()
    expect(page.locator(".result[data-state=done]")).to_have_count(4)
    expect(page.locator(".self-count")).to_have_text("0 of 16 leased")
    assert api.server.wait_idle().gateways[0].ended_requests == {"OK": 4}
