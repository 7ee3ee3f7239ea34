"""Turns, committed text and containers in live audio, through gRPC on whisper-tiny."""

import itertools
import queue
import threading
import time

import numpy as np
import pytest

from slotstream import (
    Clear,
    Commit,
    Committed,
    Retract,
    Segment,
    SlotstreamError,
    SpeechStarted,
    SpeechStopped,
    TextDelta,
    Turn,
)
from slotstream.gateway.requests.request import Request
from slotstream.gateway.speech import interim
from tests.support.calls import Api, Upload
from tests.support.media import RATE, audio_bytes, clip_a, clip_b, pcm16, silence, speech, two_turns
from tests.support.speech import A, B, Microphone, final_text, of_type, plain
from tests.support.stack import eventually

CONTAINERS = {
    "webm": {"codec": "libopus", "rate": 48_000, "options": {"cluster_time_limit": "500"}},
    "ogg": {"codec": "libopus", "rate": 48_000},
    "mp4": {"codec": "aac", "options": {"movflags": "empty_moov", "frag_duration": "500000"}},
}


def turns(client, *inputs, **options):
    events = list(client.transcribe_live(inputs, turn_events=True, language="en", **options))
    final_text(events)
    return [(turn.id, plain(turn.text), turn.cleared) for turn in of_type(events, Turn)]


def recording(format):
    return audio_bytes(two_turns(), format, piped=True, **CONTAINERS[format])


def test_each_turn_has_its_events_in_order_and_on_the_audios_clock(speech_client):
    events = list(speech_client.transcribe_live([pcm16(two_turns())], turn_events=True))
    spans = (0.5, 3.5), (5.0, 5.0 + len(clip_b()) / RATE)
    for turn, text, (start, end) in zip(of_type(events, Turn), (A, B), spans, strict=True):
        started, stopped, committed = (e for e in events if getattr(e, "turn", None) == turn.id)
        assert (type(started), type(stopped)) == (SpeechStarted, SpeechStopped)
        assert committed == Committed(turn.id, cleared=False)
        assert (started.time, stopped.time) == pytest.approx((start, end), abs=0.5)
        assert (turn.start, turn.end) == (started.time, stopped.time)
        assert (plain(turn.text), turn.language) == (text, "en")


def test_a_request_that_asks_for_no_turn_events_gets_none(speech_client):
    events = speech_client.transcribe_live([pcm16(two_turns()), Commit(), Clear()])
    assert not {type(event) for event in events} & {SpeechStarted, SpeechStopped, Committed, Turn}


def test_the_request_sets_what_ends_a_turn(speech_client):
    audio = pcm16(np.concatenate([two_turns(), silence(2)]))
    assert turns(speech_client, audio, silence_seconds=3) == [(0, f"{A} {B}", False)]
    assert turns(speech_client, audio, manual_turns=True) == [(0, f"{A} {B}", False)]
    quick = pcm16(np.concatenate([clip_a(), silence(0.1), clip_b()]))
    assert len(turns(speech_client, quick)) == 1
    assert [text for _, text, _ in turns(speech_client, quick, silence_seconds=0.3)] == [A, B]


@pytest.mark.parametrize("vad", [True, False])
def test_a_commit_keeps_a_turn_and_a_clear_discards_one(speech_client, vad):
    a, b = pcm16(clip_a()), pcm16(clip_b())
    heard = turns(speech_client, a, Commit(), b, Clear(), Commit(), b, vad=vad)
    assert heard == [(0, A, False), (1, "", True), (2, "", False), (3, B, False)]


@pytest.mark.parametrize("manual", [False, True])
def test_the_final_pass_runs_during_the_pause(speech_client, counted, manual):
    options = {"interim_results": False, "turn_events": True, "manual_turns": manual}
    microphone = Microphone(speech_client, language="en", **options)

    def leases():
        return speech_client.stats().replicas[0].cache.leases

    before = leases()
    microphone.say(np.concatenate([clip_a(), silence(0.4)]))
    eventually(lambda: leases() > before and not speech_client.list_slots())
    microphone.send(Commit() if manual else pcm16(silence(1)), until=Turn)
    microphone.close()
    assert plain(final_text(microphone.events)) == A
    assert counted() == (1, 0)


def test_speech_that_goes_on_after_a_short_pause_is_heard_whole(speech_client):
    microphone = Microphone(speech_client, language="en", turn_events=True, manual_turns=True)
    microphone.say(np.concatenate([clip_a(), silence(0.1)]), until=TextDelta)
    microphone.say(clip_b())
    microphone.send(Commit(), until=Turn)
    assert plain(microphone.events[-1].text) == f"{A} {B}"
    microphone.close()


def test_committed_text_comes_during_speech_and_is_never_retracted(speech_client):
    microphone = Microphone(speech_client, committed_text=True)
    audio = np.tile(speech(), 4)  # longer than a window
    for piece in np.array_split(audio, len(audio) // (RATE * 7 // 10)):
        microphone.say(piece)
        eventually(lambda: speech_client.list_requests()[0].state == "reading")
    microphone.close()
    assert not of_type(microphone.events, Retract)
    assert plain(final_text(microphone.events)) == " ".join([A, B] * 4)
    assert len(of_type(microphone.events, TextDelta)) > 3 * len(of_type(microphone.events, Segment))


def test_a_busy_machine_reads_only_recent_audio_and_shows_the_same_words(
    speech_client, monkeypatch
):
    read, lease = [], Request.lease

    def spy(request, samples, **options):
        read.append(len(samples) / 4 / RATE)
        return lease(request, samples, **options)

    monkeypatch.setattr(Request, "lease", spy)
    monkeypatch.setattr(interim, "_SLOW_PASS", 0)
    audio = np.concatenate([clip_a()[: -RATE // 4], clip_b()[RATE // 4 :]])
    microphone = Microphone(speech_client, language="en")
    for piece in np.array_split(audio, len(audio) // (RATE * 9 // 10)):
        passes = len(read)
        microphone.say(piece)
        eventually(lambda passes=passes: len(read) > passes)
        eventually(lambda: speech_client.list_requests()[0].state == "reading")
    microphone.close()
    assert plain(final_text(microphone.events)) == f"{A} {B}"
    assert any(later < earlier for earlier, later in itertools.pairwise(read[:-1]))
    shown, on_show = "", []
    for event in itertools.takewhile(lambda e: not isinstance(e, Segment), microphone.events):
        shown = "" if isinstance(event, Retract) else shown + getattr(event, "text", "")
        on_show.append(plain(shown).split())
    # The last words of each are guesses, and the very last text is the final pass's.
    longest = max(on_show[:-1], key=len)[:-2]
    assert len(longest) > len(A.split()) + 5
    assert longest == f"{A} {B}".split()[: len(longest)]


@pytest.mark.parametrize("format", CONTAINERS)
def test_a_container_gives_text_before_it_ends(speech_client, format):
    data, microphone = recording(format), Microphone(speech_client, language="en")
    cut = len(data) * 2 // 3
    for first in range(0, cut, 997):
        microphone.send(data[first : min(first + 997, cut)])
    microphone.send(b"", until=Segment)
    assert plain(final_text(microphone.events)) == A
    microphone.send(data[cut:])
    microphone.close()
    assert plain(final_text(microphone.events)) == f"{A} {B}"


def test_a_recording_that_is_sent_as_a_file_gives_text_as_it_goes(speech_server):
    data = recording("webm")
    with Api(speech_server) as api:
        upload = Upload(api)
        upload.send(data[: len(data) * 2 // 3])
        first = next(event.segment.text for event in upload.call if event.HasField("segment"))
        upload.send(data[len(data) * 2 // 3 :])
        upload.close()
        rest = "".join(event.segment.text for event in upload.call)
    assert (plain(first), plain(rest)) == (A, B)


def test_a_slow_upload_of_an_mp4_with_its_index_last_is_a_file(speech_server):
    data = audio_bytes(clip_a(), "mp4", codec="aac")
    with Api(speech_server) as api:
        upload = Upload(api)
        upload.send(data[: len(data) // 2])
        time.sleep(2)
        upload.send(data[len(data) // 2 :])
        upload.close()
        assert plain("".join(event.segment.text for event in upload.call)) == A


def test_a_container_that_is_broken_or_left_leaves_no_thread(speech_client, speech_server):
    with pytest.raises(SlotstreamError, match="container is damaged"):
        list(speech_client.transcribe_live([recording("webm")[:8] + b"nonsense" * 1000]))
    chunks = queue.SimpleQueue()
    chunks.put(recording("webm")[:-2000])
    events = speech_client.transcribe_live(iter(chunks.get, None))
    next(event for event in events if isinstance(event, TextDelta))
    events.close()
    chunks.put(None)
    speech_server.wait_idle()
    eventually(lambda: "live-media" not in {thread.name for thread in threading.enumerate()})


@pytest.mark.parametrize(
    "options",
    [
        {"silence_seconds": 0},
        {"silence_seconds": float("nan")},
        {"silence_seconds": 1, "vad": False},
        {"vad_threshold": 1},
        {"committed_text": True, "interim_results": False},
    ],
)
def test_endpointing_that_cannot_work_is_refused(speech_client, options):
    with pytest.raises(SlotstreamError, match=next(iter(options))):
        next(speech_client.transcribe_live([b""], **options))
