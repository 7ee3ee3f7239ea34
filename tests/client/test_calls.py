"""Both clients against a real server."""

import asyncio
import io
import os
import subprocess
import threading

import numpy as np
import pytest
from grpc import StatusCode

from slotstream import AsyncClient, Client, Done, Segment, SlotstreamError, Started, TextDelta
from slotstream.client import connection
from tests.support.command import program
from tests.support.media import PHOTO, SPEECH, audio_bytes, clip_a, pcm16, silence, speech
from tests.support.stack import eventually
from tests.support.wire import Wire

PADDING = bytes(40 << 20)  # More than a server takes in one message.


class FailingFile(io.RawIOBase):
    """Gives a whole, valid recording, and then fails in place of ending."""

    def __init__(self, admitted):
        self._content = io.BytesIO(SPEECH.read_bytes())
        self._admitted = admitted

    def read(self, size):
        if chunk := self._content.read(size):
            return chunk
        self._admitted.wait(30)
        raise OSError("the disk went away")


def final_text(events):
    return "".join(event.text for event in events if isinstance(event, Segment)).strip()


def ended(server):
    return dict(server.wait_idle().gateways[0].ended_requests)


@pytest.fixture
def fresh(stack):
    """A gateway whose counters start at zero."""
    with stack.gateway(stack.models[:1]) as server:
        yield server


@pytest.fixture(scope="module")
def transcript(speech_client):
    return speech_client.transcribe(SPEECH, request_id="reference", word_timestamps=True)


def test_a_transcript_has_its_text_language_and_times(transcript):
    assert "morning train" in transcript.text and "beautiful" in transcript.text
    assert (transcript.language, transcript.finish_reason) == ("en", "stop")
    assert (transcript.request_id, transcript.model) == ("reference", "tiny")
    assert 0.5 < transcript.language_probability <= 1
    assert "".join(word.word for word in transcript.words).strip() == transcript.text
    assert 0 <= transcript.segments[0].start < transcript.segments[-1].end <= transcript.duration


def test_media_is_a_path_bytes_a_file_or_a_pipe(speech_client, transcript):
    content = SPEECH.read_bytes()
    midway = io.BytesIO(b"before" + content)
    midway.seek(len(b"before"))
    with subprocess.Popen(["cat", SPEECH], stdout=subprocess.PIPE) as piped:
        for media in (os.fspath(SPEECH), content, bytearray(content), midway, piped.stdout):
            assert speech_client.transcribe(media).text == transcript.text


def test_a_stream_adds_up_to_the_transcript(speech_client, transcript):
    events = list(speech_client.transcribe_stream(SPEECH, language="en"))
    assert (type(events[0]), type(events[1]), type(events[-1])) == (Started, TextDelta, Done)
    assert events[-1].language_probability is None
    assert final_text(events) == transcript.text


def test_an_image_of_any_size_gets_a_caption_for_each_prompt(client):
    prompts = ["a photograph of", "this is"]
    caption = client.caption(PHOTO.read_bytes() + PADDING, prompt=prompts, max_new_tokens=4)
    texts = [segment.text for segment in caption.captions]
    assert [text[: len(prompt)] for text, prompt in zip(texts, prompts, strict=True)] == prompts
    assert (caption.text, caption.finish_reason) == (texts[0], "length")


def test_a_missing_file_raises_as_open_would(speech_client, tmp_path):
    with pytest.raises(FileNotFoundError):
        speech_client.transcribe(tmp_path / "absent.wav")


def test_a_read_error_cancels_the_call_and_never_passes_for_the_end(fresh):
    admitted = threading.Event()
    with Client(fresh.address) as client, pytest.raises(OSError, match="went away"):
        for _ in client.transcribe_stream(FailingFile(admitted)):
            admitted.set()
    assert ended(fresh) == {"CANCELLED": 1}


async def test_an_error_in_an_async_source_cancels_the_call(fresh):
    admitted = asyncio.Event()

    async def microphone():
        yield pcm16(silence(0.1))
        await admitted.wait()
        raise OSError("unplugged")

    async with AsyncClient(fresh.address) as client:
        with pytest.raises(OSError, match="unplugged"):
            async for _ in client.transcribe_live(microphone()):
                admitted.set()
    assert ended(fresh) == {"CANCELLED": 1}


async def test_leaving_a_stream_or_cancelling_a_task_ends_the_request(fresh):
    long = audio_bytes(np.tile(speech(), 60))
    with Client(fresh.address) as client:
        for event in client.transcribe_stream(long):
            if isinstance(event, TextDelta):
                break
        assert ended(fresh) == {"CANCELLED": 1}
    async with AsyncClient(fresh.address) as client:
        async for _ in client.transcribe_stream(long):
            break
        task = asyncio.create_task(client.transcribe(long, request_id="task"))
        while "task" not in [request.request_id for request in await client.list_requests()]:
            await asyncio.sleep(0.01)
        task.cancel()
        assert await asyncio.to_thread(ended, fresh) == {"CANCELLED": 3}


async def test_the_async_client_gives_the_same_results(server, client, transcript):
    async def microphone():
        for chunk in np.array_split(clip_a(), 30):
            yield pcm16(chunk)

    async with AsyncClient(server.address) as other:
        heard, seen = await asyncio.gather(other.transcribe(SPEECH), other.caption(PHOTO))
        live = [event async for event in other.transcribe_live(microphone(), language="en")]
        assert await other.list_models() == client.list_models()
        assert await other.list_slots() == []
        assert len((await other.stats()).replicas) == 2
    assert heard.text == transcript.text
    assert "coffee" in seen.text
    assert "morning train" in final_text(live)


async def test_a_refusal_in_the_middle_of_an_upload_keeps_its_status(speech_server):
    async with AsyncClient(speech_server.address) as client:
        calls = [client.transcribe(PADDING, model="absent") for _ in range(20)]
        errors = await asyncio.gather(*calls, return_exceptions=True)
    assert {error.code for error in errors} == {StatusCode.NOT_FOUND}


def test_eviction_ends_a_live_call(speech_client):
    stop = threading.Event()
    events = speech_client.transcribe_live(iter(stop.wait, True), request_id="victim")
    next(events)
    assert [request.kind for request in speech_client.list_requests()] == ["live"]
    assert speech_client.evict(request_id="victim").request_ids == ["victim"]
    with pytest.raises(SlotstreamError) as evicted:
        next(events)
    stop.set()
    assert evicted.value.code is StatusCode.ABORTED


def test_a_calls_timeout_replaces_the_clients(speech_server):
    stop = threading.Event()
    with Client(speech_server.address, timeout=600) as client:
        with pytest.raises(SlotstreamError) as late:
            list(client.transcribe_live(iter(stop.wait, True), timeout=0.2))
        stop.set()
        assert late.value.code is StatusCode.DEADLINE_EXCEEDED
        eventually(lambda: client.list_requests() == [])


def test_a_key_and_a_private_certificate_open_a_secured_server(stack, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([program("openssl"), *request.split(), "-out", cert, "-keyout", key], check=True)

    def models(**options):
        with Client(server.address, **options) as client:
            try:
                return [model.name for model in client.list_models()]
            except SlotstreamError as error:
                return error.code

    with stack.gateway(stack.models[:1], api_keys=["sesame"], tls_cert=cert, tls_key=key) as server:
        assert models(tls=cert, api_key="sesame\n") == ["tiny"]
        assert models(tls=cert) is StatusCode.UNAUTHENTICATED
        assert models(tls=True, api_key="sesame") is StatusCode.UNAVAILABLE


def test_a_call_fails_when_its_server_vanishes(stack, speech_server, monkeypatch):
    monkeypatch.setattr(connection, "_KEEPALIVE_MS", 1500)
    closed = threading.Event()
    with Wire(stack, speech_server.address) as wire, Client(wire.address) as client:
        events = client.transcribe_live(iter(closed.wait, True), timeout=30)
        assert isinstance(next(events), Started)
        wire.pause()
        with pytest.raises(SlotstreamError) as failure:
            list(events)
        closed.set()
    assert failure.value.code == StatusCode.UNAVAILABLE
    speech_server.wait_idle()
