"""Which replica gets a window, and what happens when one is lost."""

import contextlib
import dataclasses

import pytest

from encoder_svc.batcher import Batcher
from slotstream.gateway.cluster.directory import ReplicaRecord
from slotstream.gateway.replicas.client import ReplicaClient, ReplicaLost
from slotstream.gateway.replicas.lease import ReplicaLease
from tests.support.calls import (
    Wired,
    clip,
    fails,
    held_at,
    holding_slots,
    tokens_of,
    transcribe_request,
)
from tests.support.stack import eventually


def encoded(api):
    return [replica.encoder.windows for replica in api.stats().replicas]


def replicas_ready(api, count):
    eventually(lambda: api.server.gateway.list_models().models[0].ready_replicas == count)


@pytest.fixture
def pair(stack):
    return [stack.replica(stack.models[0], number) for number in (0, 1)]


@pytest.mark.parametrize(("reuse", "passes"), [(True, 1), (False, 2)])
def test_repeated_media_skips_the_encoder_unless_reuse_is_off(serve, reuse, passes):
    api = serve(reuse=reuse)
    api.evict(idle=True)
    (before,) = encoded(api)
    assert tokens_of(api.transcribe()) == tokens_of(api.transcribe())
    assert encoded(api) == [before + passes]


def test_windows_spread_by_load_and_return_to_their_cached_media(stack, pair, serve, check_sound):
    api = serve(pair)
    replicas_ready(api, 2)
    api.evict(idle=True)
    before = encoded(api)
    requests = [transcribe_request(clip(variant)) for variant in range(4)]
    with contextlib.ExitStack() as held:
        for replica in pair:
            held.enter_context(holding_slots(stack, replica, 16))
        calls = [api.speech.Transcribe.future(request) for request in requests]
        eventually(lambda: [r.cache.queued_windows for r in api.stats().replicas] == [2, 2])
    first = [tokens_of(call.result()) for call in calls]
    assert [tokens_of(api.speech.Transcribe(request)) for request in requests] == first
    assert encoded(api) == [count + 2 for count in before]
    assert check_sound(api) == {"OK": 8}


@pytest.mark.parametrize("stage", ["queued", "encoding", "decoding"])
def test_a_window_moves_on_when_its_replica_dies(
    stage, stack, wired, serve, check_sound, reference_tokens
):
    api = serve([wired])
    with Wired(stack, "spare") as spare:
        with held_at(stage, stack, wired, api, "survivor") as call:
            api.server.publish([wired.record, spare.record])
            replicas_ready(api, 2)
            wired.cut()
        assert [token for event in call for token in event.segment.tokens] == reference_tokens
        assert api.stats().gateways[0].retries == 1
        api.server.publish([spare.record])
        eventually(lambda: len(api.stats().replicas) == 1)
        assert check_sound(api) == {"OK": 1}


def test_a_window_on_a_hung_replica_waits_for_its_replacement(
    stack, wired, serve, check_sound, reference_tokens
):
    api = serve([wired])
    with held_at("decoding", stack, wired, api, "survivor") as call:
        api.server.publish([ReplicaRecord("tiny-0", "tiny", restarts=1)])
        api.wait_for_state("survivor", "queued")
        (replica,) = api.stats().replicas
        assert (replica.ready, replica.restarts) == (False, 1)
        api.server.publish([dataclasses.replace(wired.replica.record, restarts=1)])
        assert [token for event in call for token in event.segment.tokens] == reference_tokens
    assert check_sound(api) == {"OK": 1}


def test_text_sent_before_a_failure_is_retracted(wired, serve):
    api = serve([wired])
    options = {"timestamps": False, "fallback": False, "decoding": {"min_new_tokens": 100}}
    options["decoding"]["max_new_tokens"] = 100
    call = api.stream(**options)
    next(event for event in call if event.HasField("delta"))
    wired.decoder.reset()
    assert next(event for event in call if event.HasField("retract")).retract.reason == "revised"
    tokens = [token for event in call for token in event.segment.tokens]
    assert tokens == tokens_of(api.transcribe(**options))


def test_a_replica_that_was_just_dropped_counts_as_unreachable(stack, pair):
    async def ask_after_closing():
        replica = ReplicaClient(pair[0].record, stack.token, on_change=lambda: None)
        assert (await replica.read_stats(60)).ready
        await replica.close()
        return await replica.read_stats()

    assert not stack.run(ask_after_closing()).ready


def test_a_window_that_breaks_every_replica_is_not_run_for_ever(serve, check_sound, monkeypatch):
    async def fail(lease):
        raise ReplicaLost("tiny-0")

    api = serve()
    with monkeypatch.context() as patch, fails("UNAVAILABLE", "tiny-0 failed"):
        patch.setattr(ReplicaLease, "encode", fail)
        api.transcribe()
    assert api.stats().gateways[0].retries == 3
    assert check_sound(api) == {"UNAVAILABLE": 1}


def test_a_request_gives_up_when_no_replica_comes_back(stack, wired, serve):
    api = serve([wired], replica_timeout=0.3)
    with held_at("encoding", stack, wired, api, "doomed") as call:
        wired.cut()
        with fails("UNAVAILABLE", "no replica left"):
            list(call)
    assert api.stats().gateways[0].ended_requests == {"UNAVAILABLE": 1}


@pytest.mark.parametrize("bug", [ValueError, KeyError])
def test_a_bug_in_a_service_is_logged_and_neither_retried_nor_blamed_on_the_client(
    bug, serve, check_sound, monkeypatch, caplog
):
    async def fail(*_):
        raise bug("planted")

    api = serve(reuse=False)
    with monkeypatch.context() as patch, fails("INTERNAL", "whose log has the cause"):
        patch.setattr(Batcher, "encode", fail)
        api.transcribe()
    assert 'raise bug("planted")' in caplog.text
    assert "Encode failed on replica tiny-0: DATA_LOSS" in caplog.text
    assert api.stats().gateways[0].retries == 0
    assert check_sound(api) == {"INTERNAL": 1}


def test_a_failed_health_check_is_logged_and_the_replica_connected_anew(
    serve, check_sound, monkeypatch, caplog
):
    async def fail(*_):
        raise KeyError("planted")

    api = serve()
    with monkeypatch.context() as patch:
        patch.setattr(ReplicaClient, "read_stats", fail)
        replicas_ready(api, 0)
    assert 'raise KeyError("planted")' in caplog.text
    replicas_ready(api, 1)
    assert check_sound(api) == {}
