"""Overload, misbehaving clients and shutdown."""

import asyncio
import contextlib
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from slotstream.gateway.auth import Caller
from slotstream.gateway.requests import run as runs
from slotstream_protos.v1.speech_pb2 import Transcript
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

UPLOADER = """
import sys, time, grpc
from slotstream_protos.v1 import speech_pb2, speech_pb2_grpc

def messages():
    yield speech_pb2.StreamingTranscribeRequest(config={"file": {}})
    yield speech_pb2.StreamingTranscribeRequest(chunk=sys.stdin.buffer.read())
    time.sleep(60)

list(speech_pb2_grpc.SpeechStub(grpc.insecure_channel(sys.argv[1])).StreamingTranscribe(messages()))
"""
ON_DISK = bytes(2 << 20)  # A smaller upload stays in memory.


@pytest.fixture
def spooled(tmp_path, monkeypatch):
    """Gives the sizes of the uploads that this process has open."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def sizes():
        assert not list(tmp_path.iterdir())
        found = []
        for link in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if link.readlink().parent == tmp_path:
                    found.append(link.stat().st_size)
        return found

    return sizes


def test_ten_times_the_capacity_is_refused_while_health_and_admin_answer(
    stack, serve, check_sound, reference_tokens
):
    api = serve(max_requests=4)
    with holding_slots(stack, stack.replica(stack.models[0]), 16):
        calls = [api.speech.Transcribe.future(transcribe_request()) for _ in range(40)]
        # No slot is free, so nothing that ends here has waited for one.
        eventually(lambda: sum(call.done() for call in calls) == 36)
        assert {call.code() for call in calls if call.done()} == {
            grpc.StatusCode.RESOURCE_EXHAUSTED
        }
        eventually(lambda: [r.state for r in api.requests().values()] == ["queued"] * 4)
        health = health_pb2_grpc.HealthStub(api.channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.SERVING
        assert api.stats().gateways[0].refused_requests == 36
        admitted = [call for call in calls if not call.done()]
    assert [tokens_of(call.result()) for call in admitted] == [reference_tokens] * 4
    assert check_sound(api) == {"OK": 4}


def test_a_burst_of_thousands_is_refused_with_the_same_status(serve):
    api = serve(max_requests=1)
    upload = Upload(api)
    next(upload.call)
    # While the gateway is busy, the calls pile up inside gRPC.
    busy = threading.Event()
    api.server.loop.call_soon_threadsafe(busy.wait, 60)
    calls = [api.stream(b"") for _ in range(2560)]
    busy.set()
    assert {call.code() for call in calls} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
    upload.call.cancel()


def test_a_full_queue_refuses_before_the_message_is_sent(serve):
    api = serve(max_requests=1)
    upload, never = Upload(api), threading.Event()
    next(upload.call)
    transcribe = api.channel.stream_unary("/slotstream.v1.Speech/Transcribe")
    with fails("RESOURCE_EXHAUSTED", "queue is full"):
        transcribe(iter(never.wait, True))
    never.set()
    upload.call.cancel()


def test_an_id_is_refused_while_it_runs_and_free_once_it_is_done(serve, reference_tokens):
    api = serve()
    upload = Upload(api, request_id="lecture-1")
    next(upload.call)
    with fails("ALREADY_EXISTS", "lecture-1"):
        api.transcribe(request_id="lecture-1")
    assert upload.finish(clip()) == reference_tokens
    assert api.transcribe(request_id="lecture-1").request_id == "lecture-1"


@pytest.mark.parametrize("stage", STAGES)
def test_cancelling_harms_no_other_request(
    stage, stack, wired, serve, check_sound, reference_tokens
):
    api = serve([wired])
    with held_at(stage, stack, wired, api, "victim") as call:
        other = api.speech.Transcribe.future(transcribe_request())
        call.cancel()
        eventually(lambda: "victim" not in api.requests())
    assert tokens_of(other.result()) == reference_tokens
    assert check_sound(api) == {"CANCELLED": 1, "OK": 1}


def test_cancelling_between_two_tokens_frees_the_slots(serve, check_sound):
    api = serve()
    call = api.stream(**ENDLESS)
    next(event for event in call if event.HasField("delta"))
    assert api.slots()
    call.cancel()
    assert check_sound(api) == {"CANCELLED": 1}


@pytest.mark.parametrize("limit", [{"timeout": 1}, {"request_timeout": 1}])
def test_a_deadline_ends_a_queued_request(limit, stack, serve):
    api = serve(request_timeout=limit.get("request_timeout"))
    with holding_slots(stack, stack.replica(stack.models[0]), 16), fails("DEADLINE_EXCEEDED"):
        list(api.stream(timeout=limit.get("timeout")))
    assert api.server.wait_idle().gateways[0].ended_requests == {"DEADLINE_EXCEEDED": 1}


@pytest.mark.parametrize("live", [False, True])
def test_a_stalled_upload_is_ended(serve, check_sound, live):
    api = serve(upload_timeout=0.5)
    upload = Upload(api, live=live)
    upload.send(bytes(1000))
    with fails("DEADLINE_EXCEEDED", "nothing arrived for 0.5 s"):
        list(upload.call)
    assert check_sound(api) == {"DEADLINE_EXCEEDED": 1}


def test_an_upload_past_the_limit_is_refused_before_it_ends(serve, check_sound, spooled):
    api = serve(max_upload_bytes=len(ON_DISK))
    with fails("INVALID_ARGUMENT", "max_upload_bytes"):
        next(Upload(api, size=len(ON_DISK) + 1).call)
    upload = Upload(api)
    upload.send(ON_DISK)
    upload.send(b"x")
    with fails("INVALID_ARGUMENT", "max_upload_bytes"):
        list(upload.call)
    assert spooled() == []
    assert check_sound(api) == {"INVALID_ARGUMENT": 1}


def test_a_full_disk_is_named(serve, check_sound, monkeypatch):
    api = serve()
    full = Path("/dev/full")
    with monkeypatch.context() as patch, fails("RESOURCE_EXHAUSTED", "No space left"):
        patch.setattr(tempfile, "TemporaryFile", lambda **_: full.open("r+b"))
        api.transcribe(ON_DISK)
    assert check_sound(api) == {"RESOURCE_EXHAUSTED": 1}


def test_a_client_killed_mid_upload_leaves_nothing(serve, check_sound, spooled):
    api = serve()
    command = [sys.executable, "-c", UPLOADER, api.server.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as uploader:
        uploader.stdin.write(ON_DISK)
        uploader.stdin.close()
        eventually(lambda: any(spooled()))
        uploader.send_signal(signal.SIGKILL)
    assert check_sound(api) == {"CANCELLED": 1}
    assert spooled() == []


def test_a_client_that_never_reads_is_ended_and_told_why(serve, check_sound, monkeypatch):
    monkeypatch.setattr(runs, "UNREAD_EVENTS", 4)
    api = serve(reader_timeout=0.3)
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 64)]
    with Api(api.server, small_window) as deaf:
        call = deaf.stream(**ENDLESS)
        next(call)
        assert check_sound(api) == {"RESOURCE_EXHAUSTED": 1}
        with fails("RESOURCE_EXHAUSTED", "read nothing"):
            list(call)


def test_a_slow_reader_holds_back_a_long_file_and_no_slot(serve, monkeypatch):
    monkeypatch.setattr(runs, "UNREAD_EVENTS", 1)
    api = serve(windows_in_flight=1)
    request = transcribe_request(
        media.audio_bytes(np.concatenate([media.clip_a(), media.silence(57)] * 10))
    )

    async def chunks():
        yield request.audio

    async def ask(coroutine):
        return await coroutine

    events = api.server.gateway.transcribe(Caller(), request.options, chunks())
    request_id = api.server.run(ask(anext(events))).started.request_id
    eventually(lambda: api.requests()[request_id].tokens and not api.slots())
    api.server.run(asyncio.sleep(0.5))
    assert api.slots() == []
    assert api.requests()[request_id].audio_seconds < 200

    async def rest():
        return [event.segment.text.strip() async for event in events if event.HasField("segment")]

    assert api.server.run(rest()) == [media.TEXT_A] * 10


def test_draining_finishes_running_requests_and_takes_no_more(serve, reference_tokens):
    api = serve()
    upload = Upload(api)
    next(upload.call)
    with ThreadPoolExecutor(1) as thread:
        drained = thread.submit(api.server.run, api.server.running.drain())
        eventually(lambda: not api.server.gateway.ready)
        with fails("UNAVAILABLE", "shutting down"):
            api.transcribe()
        assert not drained.done()
        assert upload.finish(clip()) == reference_tokens
        drained.result()


def test_draining_ends_what_does_not_finish_in_time(serve):
    api = serve(drain_timeout=0.1)
    upload = Upload(api)
    next(upload.call)
    api.server.run(api.server.running.drain())
    with fails("UNAVAILABLE", "shut down"):
        list(upload.call)
    assert api.server.wait_idle().gateways[0].ended_requests == {"UNAVAILABLE": 1}


@contextlib.contextmanager
def arriving(api):
    """A one-message call, and a function that sends its message."""
    messages = queue.SimpleQueue()
    method = api.channel.stream_unary("/slotstream.v1.Speech/Transcribe")
    call = method.future(iter(messages.get, None), timeout=120)
    try:
        eventually(api.requests)
        yield call, lambda: messages.put(transcribe_request().SerializeToString())
    finally:
        messages.put(None)


def test_draining_waits_for_a_message_that_is_still_arriving(serve, reference_tokens):
    api = serve()
    with arriving(api) as (call, send), ThreadPoolExecutor(1) as thread:
        drained = thread.submit(api.server.run, api.server.running.drain())
        eventually(lambda: not api.server.gateway.ready)
        assert not drained.done()
        send()
        drained.result()
        assert api.stats().gateways[0].ended_requests == {"OK": 1}
    assert tokens_of(Transcript.FromString(call.result())) == reference_tokens


def test_draining_ends_a_message_that_does_not_arrive_in_time(serve):
    api = serve(drain_timeout=0.1)
    with arriving(api) as (call, _), fails("UNAVAILABLE", "shut down"):
        api.server.run(api.server.running.drain())
        call.result()


def test_a_message_that_is_still_arriving_is_listed_and_can_be_evicted(serve, check_sound):
    api = serve(max_requests=1)
    with arriving(api) as (call, _):
        (listed,) = api.requests().values()
        assert (listed.kind, listed.state, listed.model) == ("transcribe", "uploading", "")
        assert api.evict(all=True, dry_run=True).request_ids == [listed.request_id]
        assert api.evict(request_id=listed.request_id).request_ids == [listed.request_id]
        with fails("ABORTED", "evicted"):
            call.result()
    assert check_sound(api) == {}
