import math
import time

import grpc
import numpy as np
import pytest

from slotstream.gateway.replicas import client as replicas
from slotstream_protos.v1 import admin_pb2
from tests.support import media
from tests.support.calls import (
    ENDLESS,
    STAGES,
    Api,
    Upload,
    clip,
    fails,
    held_at,
    holding_slots,
    tokens_of,
    transcribe_request,
)
from tests.support.stack import eventually


def started(api, request_id):
    upload = Upload(api, request_id=request_id)
    next(upload.call)
    return upload


def test_a_running_request_shows_its_slots_and_eviction_reports_them(serve, check_sound):
    api = serve()
    call = api.stream(request_id="busy", **ENDLESS)
    next(event for event in call if event.HasField("delta"))
    cross, own = api.slots()
    request = api.requests()["busy"]
    preview = api.evict(request_id="busy", dry_run=True)
    assert "busy" in api.requests()
    freed = api.evict(request_id="busy")
    assert "busy" not in api.requests()

    for slot in cross, own:
        assert (slot.request_id, slot.model, slot.replica) == ("busy", "tiny", "tiny-0")
        assert (slot.state, slot.age_seconds > 0) == ("decoding", True)
    # Keys and values, for 4 layers of width 384, in float32.
    assert (cross.kind, cross.tokens, cross.bytes) == ("cross", 1500, 2 * 4 * 1500 * 384 * 4)
    assert (own.kind, 4 <= own.tokens < 448) == ("self", True)
    assert (request.kind, request.state, request.tokens > 0) == ("transcribe", "decoding", True)
    assert request.audio_seconds == pytest.approx(3)
    assert (preview.dry_run, freed.dry_run) == (True, False)
    for report in preview, freed:
        assert (report.request_ids, report.freed_bytes) == (["busy"], cross.bytes + own.bytes)
    with fails("ABORTED", "evicted"):
        list(call)
    assert check_sound(api) == {"ABORTED": 1}


@pytest.mark.parametrize("stage", STAGES)
def test_eviction_aborts_at_any_stage_and_leaves_nothing_cached(
    stage, stack, wired, serve, check_sound
):
    api = serve([wired])
    with held_at(stage, stack, wired, api, "victim") as call:
        assert api.evict(request_id="victim").request_ids == ["victim"]
        with fails("ABORTED", "evicted"):
            list(call)
    api.server.wait_idle()
    assert api.slots(include_cached=True) == []
    assert check_sound(api) == {"ABORTED": 1}


def test_evicting_a_long_file_also_drops_its_earlier_windows(serve, check_sound):
    api = serve(windows_in_flight=1)
    api.evict(idle=True)
    parts = [np.concatenate([media.clip_a() * (1 - n / 50), media.silence(30)]) for n in range(12)]
    call = api.stream(media.audio_bytes(np.concatenate(parts)), request_id="long")
    next(event for event in call if event.HasField("segment"))
    api.evict(request_id="long")
    with fails("ABORTED"):
        list(call)
    api.server.wait_idle()
    assert api.slots(include_cached=True) == []
    assert check_sound(api) == {"ABORTED": 1}


def test_eviction_racing_real_work_gives_aborted_or_a_whole_result(
    serve, check_sound, reference_tokens
):
    api = serve(reuse=False)
    began = time.monotonic()
    api.transcribe()
    usual = time.monotonic() - began
    aborted = 0
    for share in np.linspace(0, 1.1, 8):
        call = api.stream(request_id="racer")
        next(call)
        time.sleep(share * usual)
        if api.evict(request_id="racer").request_ids:
            aborted += 1
            with fails("ABORTED"):
                list(call)
        else:
            assert [token for event in call for token in event.segment.tokens] == reference_tokens
    assert check_sound(api) == {"ABORTED": aborted, "OK": 9 - aborted}


def test_selectors_narrow_each_other(stack, reference_tokens):
    with stack.gateway() as server, Api(server) as api:
        old = started(api, "old")
        time.sleep(1)
        new = started(api, "new")
        ages = [request.age_seconds for request in api.requests().values()]

        def selected(**selectors):
            return api.evict(dry_run=True, **selectors).request_ids

        assert list(api.requests(model="whisper-1")) == ["old", "new"]
        assert api.requests(model="blip") == {}
        assert selected(older_than_seconds=ages[0]) == ["old"]
        assert selected(all=True) == selected(model="tiny") == ["new", "old"]
        assert selected(older_than_seconds=0) == ["new", "old"]
        assert selected(idle=True) == selected(model="blip") == selected(request_id="other") == []
        assert selected(request_id="new", older_than_seconds=600) == []
        api.evict(request_id="new", model="tiny")
        assert old.finish(clip()) == reference_tokens
        with fails("ABORTED"):
            list(new.call)


def test_idle_frees_cached_slots_and_ends_no_request(serve, reference_tokens):
    api = serve()
    api.evict(all=True)
    api.transcribe()
    api.server.wait_idle()
    upload = started(api, "bystander")
    (cached,) = api.slots(include_cached=True)
    assert (cached.state, api.slots()) == ("cached", [])
    assert api.evict(idle=True, older_than_seconds=600).freed_bytes == 0
    assert api.evict(idle=True, dry_run=True).freed_bytes == cached.bytes
    freed = api.evict(idle=True)
    assert (freed.request_ids, freed.freed_bytes) == ([], cached.bytes)
    assert api.slots(include_cached=True) == []
    assert upload.finish(clip()) == reference_tokens


def test_slots_that_no_gateway_answers_for_can_be_evicted(stack, serve, check_sound):
    api = serve()
    with holding_slots(stack, stack.replica(stack.models[0]), 2, "orphan") as lease:
        assert api.evict(all=True).request_ids == ["orphan"]
        assert lease.code() == grpc.StatusCode.ABORTED
    assert check_sound(api) == {}


def test_a_request_evicted_at_the_daemon_by_another_gateway_is_not_retried(serve, check_sound):
    api, stranger = serve(), serve()
    call = api.stream(request_id="far", **ENDLESS)
    next(event for event in call if event.HasField("delta"))
    assert stranger.evict(request_id="far").request_ids == ["far"]
    with fails("ABORTED", "evicted"):
        list(call)
    assert check_sound(api) == {"ABORTED": 1}


def test_unclear_selectors_are_refused(serve):
    api = serve()
    for selectors in {}, {"dry_run": True}:
        with fails("INVALID_ARGUMENT", "say what to evict"):
            api.evict(**selectors)
    for age in -1, math.nan:
        with fails("INVALID_ARGUMENT", "age"):
            api.evict(older_than_seconds=age)
    with fails("INVALID_ARGUMENT", "idle"):
        api.evict(idle=True, request_id="a")
    with fails("NOT_FOUND", "models or loadable: tiny"):
        api.evict(model="huge")


def test_a_hung_replica_is_named_and_hangs_no_call(
    wired, serve, check_sound, reference_tokens, monkeypatch
):
    api = serve([wired])
    with monkeypatch.context() as patch:
        patch.setattr(replicas, "ANSWER_SECONDS", 0.5)
        wired.cache.pause()
        victim = api.stream(request_id="victim")
        survivor = api.speech.Transcribe.future(transcribe_request())
        eventually(lambda: [r.state for r in api.requests().values()] == ["queued"] * 2)
        assert api.admin.ListSlots(admin_pb2.ListSlotsRequest()).unreachable == ["tiny-0"]
        freed = api.evict(request_id="victim")
        assert (freed.request_ids, freed.unreachable) == (["victim"], ["tiny-0"])
        stats = api.stats()
        assert (stats.unreachable, stats.replicas[0].ready) == (["tiny-0"], False)
        assert stats.replicas[0].decoder.mode == "eager"
    with fails("ABORTED"):
        list(victim)
    wired.cache.resume()
    assert tokens_of(survivor.result()) == reference_tokens
    assert check_sound(api) == {"ABORTED": 1, "OK": 1}


def test_evicting_a_request_that_has_ended_frees_the_slots_that_it_left_cached(serve):
    api = serve()
    api.evict(idle=True)
    api.transcribe(clip(1), request_id="ended")
    api.transcribe(clip(2), request_id="other")
    api.server.wait_idle()
    assert api.evict(request_id="ended", older_than_seconds=600).freed_bytes == 0
    assert len(api.evict(request_id="ended", dry_run=True).slots) == 1
    freed = api.evict(request_id="ended")
    (kept,) = api.slots(include_cached=True)
    assert (freed.request_ids, freed.freed_bytes) == ([], kept.bytes)
    assert [slot.index for slot in api.evict(request_id="other").slots] == [kept.index]
