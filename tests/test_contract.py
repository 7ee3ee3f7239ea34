"""What holds however the engine runs: as a library, or served on any executor."""

import functools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass

import pytest

from slotstream import Client, Done, Engine, Segment, SlotstreamError, Started, TextDelta
from tests.support.media import PHOTO, SPEECH, TEXT, TEXT_A, clip_a, pcm16, speech
from tests.support.processes import (
    MODEL,
    Server,
    assert_sound,
    eventually,
    long_recording,
    timed_tokens,
    transcribe,
)

# Keeps the decoder busy for far longer than a test takes to end the request.
ENDLESS = {"language": "en", "timestamps": False, "fallback": False, "min_new_tokens": 440}


@dataclass
class Running:
    client: Client
    admin: Client
    start_drain: Callable[[], None]

    def ended(self, status):
        return self.admin.stats().gateways[0].ended_requests.get(status, 0)


def library():
    return Engine(f"tiny={MODEL}", device="cpu", precision="float32", reuse=False, threads=1)


@functools.cache
def reference():
    with library() as engine:
        return transcribe(engine)


@pytest.fixture(scope="module", params=["library", "thread", "process", "ray"])
def running(request, tmp_path_factory):
    if request.param == "library":
        with library() as engine:
            yield Running(engine, engine, threading.Thread(target=engine.drain).start)
        return
    server = Server(tmp_path_factory.mktemp("serve") / "log", "--executor", request.param)
    try:
        yield Running(server.client, server.admin, server.process.terminate)
    finally:
        if server.process.poll() is None:
            server.process.terminate()
        server.process.wait(60)
    assert "Traceback" not in server.log(), server.log()


@pytest.fixture
def client(running):
    """After the test, every request has ended once and the engine gives what it gave before."""
    yield running.client
    assert_sound(running.client, running.admin, reference())


@contextmanager
def fails(code, words=""):
    with pytest.raises(SlotstreamError, match=words or None) as caught:
        yield
    assert caught.value.code.name == code


@contextmanager
def decoding(client, **options):
    with closing(client.transcribe_stream(long_recording(8), **ENDLESS, **options)) as events:
        next(event for event in events if isinstance(event, TextDelta))
        yield events


def test_a_stream_starts_sends_deltas_then_segments_and_ends(client):
    events = list(client.transcribe_stream(SPEECH, request_id="first", word_timestamps=True))
    kinds = [type(event) for event in events]
    assert events[0] == Started("first", "tiny")
    assert list(dict.fromkeys(kinds)) == [Started, TextDelta, Segment, Done]
    assert kinds.index(Done) == len(kinds) - 1
    assert (events[-1].language, events[-1].finish_reason) == ("en", "stop")
    segments = [event for event in events if isinstance(event, Segment)]
    text = "".join(word.word for segment in segments for word in segment.words)
    assert "".join(event.text for event in events if isinstance(event, TextDelta)) == text
    assert text.strip().replace(",", "") == TEXT.replace(",", "")


def test_live_samples_are_transcribed(client):
    events = client.transcribe_live([pcm16(clip_a())], language="en")
    assert "".join(event.text for event in events if isinstance(event, Segment)).strip() == TEXT_A


def test_threads_share_decode_steps_and_keep_their_own_tokens(running, client):
    def tokens(_):
        options = ENDLESS | {"min_new_tokens": 120, "max_new_tokens": 120}
        return timed_tokens(client.transcribe(speech(), sample_rate=16000, **options).segments)

    def counts():
        decoder = running.admin.stats().replicas[0].decoder
        return decoder.steps, decoder.rows

    before, alone, between = counts(), tokens(0), counts()
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(tokens, range(3))) == [alone] * 3
    after = counts()
    assert after[1] - between[1] == 3 * (between[1] - before[1])
    assert after[0] - between[0] < 3 * (between[0] - before[0])


def test_an_evicted_request_ends_with_aborted_and_frees_its_slots(running, client):
    with decoding(client, request_id="victim") as events:
        assert [request.request_id for request in running.admin.list_requests()] == ["victim"]
        assert {slot.request_id for slot in running.admin.list_slots()} == {"victim"}
        with fails("ALREADY_EXISTS"):
            client.transcribe(SPEECH, request_id="victim")
        evicted = running.admin.evict(request_id="victim")
        assert (evicted.request_ids, evicted.freed_bytes > 0) == (["victim"], True)
        with fails("ABORTED", "evicted"):
            list(events)


def test_leaving_a_stream_cancels_its_request(running, client):
    before = running.ended("CANCELLED")
    with decoding(client):
        pass
    eventually(lambda: running.ended("CANCELLED") == before + 1)


def test_each_error_has_its_status(client):
    with fails("DEADLINE_EXCEEDED"):
        client.transcribe(long_recording(8), timeout=0.3, **ENDLESS)
    with fails("INVALID_ARGUMENT", "cannot read"):
        client.transcribe(b"not a recording")
    with fails("INVALID_ARGUMENT", "num_beams"):
        client.transcribe(SPEECH, num_beams=99)
    with fails("NOT_FOUND", "served: tiny"):
        client.transcribe(SPEECH, model="other")
    with fails("NOT_FOUND", "no vision model"):
        client.caption(PHOTO)
    with pytest.raises(FileNotFoundError):
        client.transcribe("absent.wav")


def test_a_source_that_fails_midway_is_not_taken_for_the_whole(running, client):
    def chunks():
        yield pcm16(clip_a())
        raise OSError("the microphone went away")

    before = running.ended("OK")
    with pytest.raises(OSError, match="microphone"):
        list(client.transcribe_live(chunks()))
    eventually(lambda: not running.admin.list_requests())
    assert running.ended("OK") == before


# Last, because the engine takes no request after it.
def test_a_drain_refuses_new_requests_and_lets_running_ones_finish(running):
    def refusal():
        with pytest.raises(SlotstreamError) as caught:
            running.client.transcribe(b"")
        return caught.value.code.name

    chunks = queue.SimpleQueue()
    events = running.client.transcribe_live(iter(chunks.get, None), language="en")
    assert isinstance(next(events), Started)
    running.start_drain()
    eventually(lambda: refusal() == "UNAVAILABLE")
    chunks.put(pcm16(clip_a()))
    chunks.put(None)
    *earlier, last = events
    assert "".join(event.text for event in earlier if isinstance(event, Segment)).strip() == TEXT_A
    assert isinstance(last, Done)
