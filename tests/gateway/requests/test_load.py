"""A busy gateway: who goes first, what is bounded, and what the operator sees."""

import asyncio
import contextlib
import gc
import json
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import numpy as np
import pytest

from benchmarks.flood import offer
from slotstream import Client, Segment, SlotstreamError
from slotstream.gateway.speech.windows import Window
from slotstream.logs import JsonFormatter
from tests.support.media import SPEECH, audio_bytes, clip_a, pcm16, speech
from tests.support.stack import eventually

LONG = audio_bytes(np.tile(speech(), 40))
CLIP = audio_bytes(clip_a())
UPLOAD = (
    b"POST /v1/audio/transcriptions HTTP/1.1\r\nHost: x\r\nContent-Length: 99999\r\n"
    b"Content-Type: multipart/form-data; boundary=b\r\n\r\n"
    b'--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\n'
)


@pytest.fixture
def served(stack):
    with contextlib.ExitStack() as started:

        def start(**settings):
            gateway = stack.gateway(stack.models[:1], reuse=False, **settings)
            server = started.enter_context(gateway)
            return server, started.enter_context(Client(server.address, timeout=120))

        yield start


@contextlib.contextmanager
def running(server, client, count, **options):
    """So many long files, which are evicted at the end."""
    with ThreadPoolExecutor(count) as pool:
        for _ in range(count):
            pool.submit(client.transcribe, LONG, language="en", **options)
        try:
            eventually(lambda: server.stats().gateways[0].running_requests == count)
            yield
        finally:
            client.evict(all=True)
    server.wait_idle()


def connect(server):
    host, port = server.http_address.split(":")
    return socket.create_connection((host, int(port)), timeout=30)


@pytest.mark.parametrize("kind", ["clip", "live"])
def test_short_and_live_work_passes_the_windows_of_long_files(served, kind):
    server, client = served()
    with running(server, client, 8):
        before = eventually(
            lambda: (r := server.stats().replicas[0]).cache.queued_windows > 6 and r
        )
        if kind == "live":
            events = client.transcribe_live([pcm16(clip_a())], language="en", interim_results=False)
        else:
            events = client.transcribe_stream(CLIP, language="en")
        assert "morning" in "".join(e.text for e in events if isinstance(e, Segment))
        passed = server.stats().replicas[0].encoder.windows - before.encoder.windows
    assert passed < before.cache.queued_windows


def test_a_priority_can_be_asked_for(served, caplog):
    caplog.set_level(logging.INFO, "slotstream.gateway")
    _, client = served()
    for priority in "low", None, "high":
        client.transcribe(CLIP, priority=priority, max_new_tokens=1)
    ended = [record.fields for record in caplog.records if hasattr(record, "fields")]
    assert [fields["priority"] for fields in ended] == ["low", "normal", "high"]
    with pytest.raises(SlotstreamError, match="low, normal, high"):
        client.transcribe(CLIP, priority="urgent")


def test_one_clients_flood_does_not_shut_another_out(served):
    server, _ = served(max_requests=4, api_keys=["flood", "other"])
    floods = [connect(server) for _ in range(4)]
    for each in floods:
        each.sendall(UPLOAD.replace(b"Host: x", b"Host: x\r\nAuthorization: Bearer flood"))
    eventually(lambda: server.stats().gateways[0].arriving_requests == 4)
    with Client(server.address, api_key="flood") as client, pytest.raises(SlotstreamError) as full:
        client.transcribe(CLIP)
    assert full.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED
    with Client(server.address, api_key="other") as client:
        assert "morning" in client.transcribe(CLIP).text
    assert floods[-1].recv(1000).startswith(b"HTTP/1.1 429")
    for each in floods:
        each.close()


def test_uploads_that_trickle_are_seen_and_end_at_the_request_timeout(served):
    server, client = served(request_timeout=2, upload_timeout=3, max_requests=8)
    with contextlib.ExitStack() as held:
        uploads = [held.enter_context(connect(server)) for _ in range(8)]
        for each in uploads:
            each.sendall(UPLOAD)
        eventually(lambda: client.stats().gateways[0].arriving_requests == 8)
        eventually(lambda: all(u.send(b"x") for u in uploads) and not client.list_requests())
        assert {each.recv(12) for each in uploads} == {b"HTTP/1.1 504"}
        with pytest.raises(ConnectionError):
            eventually(lambda: not uploads[0].send(b"x"))
    assert client.stats().gateways[0].rejected_requests == {"DEADLINE_EXCEEDED": 8}


def test_a_connection_with_half_a_header_is_closed_and_an_idle_one_is_not(served):
    server, _ = served(upload_timeout=1)
    health = b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n"
    with connect(server) as idle, connect(server) as second, connect(server) as first:
        for each in idle, second:
            each.sendall(health)
            while not each.recv(1000).endswith(b"ok\n"):
                pass
        for each in second, first:
            each.sendall(health[:20])
        assert (first.recv(1), second.recv(1)) == (b"", b"")
        idle.sendall(health)
        assert idle.recv(1000).startswith(b"HTTP/1.1 200")


async def test_of_many_calls_at_once_the_excess_is_refused_and_few_threads_start(served):
    server, _ = served(max_requests=100)
    refusals = await offer(server.address, [SPEECH.read_bytes()], per_second=3000, seconds=0.1)
    assert len(refusals) > 150
    media = [thread for thread in threading.enumerate() if thread.name.startswith("media")]
    assert len(media) <= 32
    assert server.gateway.budgets.threads.peak == server.gateway.budgets.threads.total
    assert [each.peak for each in server.gateway.budgets.read_ahead.values()] == [24]
    await asyncio.to_thread(server.wait_idle)
    assert not any(each.used for each in server.gateway.budgets.read_ahead.values())


async def test_the_audio_of_cancelled_calls_is_freed_without_the_garbage_collector(served):
    def windows():
        return sum(type(each) is Window for each in gc.get_objects())

    server, _ = served(max_requests=100)
    gc.collect()
    before = windows()
    gc.disable()
    try:
        assert await offer(server.address, [SPEECH.read_bytes()], per_second=1500, seconds=0.1)
        await asyncio.to_thread(server.wait_idle)
        await asyncio.to_thread(eventually, lambda: windows() <= before + 2)
    finally:
        gc.enable()


def test_long_recordings_wait_for_the_budget_leave_room_and_give_it_back(served):
    server, client = served(media_memory="64MiB")
    with running(server, client, 10):
        eventually(lambda: server.stats().replicas[0].cache.queued_windows)
        assert 10e6 < client.stats().gateways[0].media_bytes <= 28 << 20
        assert sum(each.audio_seconds > 0 for each in client.list_requests()) <= 4
        assert "morning" in client.transcribe(CLIP).text
    eventually(lambda: client.stats().gateways[0].media_bytes == 0)


def test_every_call_is_logged_once_and_counted(served, caplog):
    caplog.set_level(logging.INFO, "slotstream.gateway")
    server, client = served()
    with httpx.Client(base_url=f"http://{server.http_address}", timeout=60) as http:

        def post(trace, audio=CLIP, **fields):
            path, headers = "/v1/audio/transcriptions", {"X-Request-Id": trace}
            return http.post(path, files={"file": audio}, data=fields, headers=headers).status_code

        statuses = [post("good"), post("file", b"?"), post("field", seed="x"), post("m", model="x")]
        assert [*statuses, http.get("/no%0Aroute?key=secret").status_code] == [
            200,
            400,
            400,
            404,
            404,
        ]
        metrics = http.get("/metrics").text
    records = [record for record in caplog.records if hasattr(record, "fields")]
    lines = [json.loads(JsonFormatter().format(record)) for record in records]
    assert [(line.get("x_request_id"), line["status"]) for line in lines] == [
        ("good", "OK"),
        *((trace, "INVALID_ARGUMENT") for trace in ("file", "field")),
        *((trace, "NOT_FOUND") for trace in ("m", None)),
    ]
    assert list(lines[0]["stages"]) == ["upload", "media", "queue", "encode", "decode"]
    assert " encode=" in lines[0]["message"] and "x-request-id='good'" in lines[0]["message"]
    assert "\n" not in lines[-1]["message"] and "secret" not in str(lines)
    assert client.stats().gateways[0].rejected_requests == {"INVALID_ARGUMENT": 1, "NOT_FOUND": 2}
    assert 'slotstream_requests_rejected_total{status="NOT_FOUND"} 2.0' in metrics
