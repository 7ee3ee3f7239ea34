"""Live audio through gRPC, on whisper-tiny. Input waits for events, and not for the clock."""

import asyncio

import grpc
import numpy as np
import pytest

from slotstream import Client, Retract, Segment, SlotstreamError, TextDelta
from slotstream_protos.v1.speech_pb2 import LiveMode, TranscribeOptions
from tests.support.media import RATE, clip_a, clip_b, noise, pcm16, silence, speech
from tests.support.speech import A, B, Microphone, final_text, of_type, plain
from tests.support.stack import eventually


def test_text_comes_during_speech_and_is_final_at_pauses(speech_client, speech_server):
    microphone = Microphone(speech_client)
    microphone.say(clip_a()[: 2 * RATE], until=TextDelta)
    assert plain(microphone.events[-1].text).startswith("the morning train")

    microphone.say(np.concatenate([clip_a()[2 * RATE :], silence(1.5)]), until=Segment)
    assert plain(final_text(microphone.events)) == A
    eventually(lambda: not speech_client.list_slots())

    microphone.say(clip_b())
    microphone.close()
    assert plain(final_text(microphone.events)) == f"{A} {B}"
    assert {retract.reason for retract in of_type(microphone.events, Retract)} <= {"revised"}
    second = of_type(microphone.events, Segment)[1]
    assert second.start == pytest.approx(len(clip_a()) / RATE + 1.5, abs=0.5)
    assert microphone.events[-1].language == "en"
    speech_server.wait_idle()


def test_provisional_text_grows_and_leaves_nothing_in_the_cache(speech_client):
    speech_client.evict(idle=True)
    microphone = Microphone(speech_client, language="en")
    for piece in np.array_split(clip_b(), 4):
        microphone.say(piece, until=TextDelta)
    standing = []
    for event in microphone.events[1:]:
        standing = [*standing, event.text] if isinstance(event, TextDelta) else []
    assert plain("".join(standing)).endswith("the view was beautiful")
    eventually(lambda: not speech_client.list_slots(include_cached=True))
    microphone.close()
    assert plain(final_text(microphone.events)) == B


def test_silence_takes_no_slot(speech_client, counted):
    events = list(speech_client.transcribe_live([pcm16(noise(1, seed=n)) for n in range(40)]))
    assert final_text(events) == ""
    assert events[-1].duration == 40
    assert counted() == (0, 0)


def test_input_faster_than_real_time_skips_provisional_passes(speech_client, counted):
    audio = pcm16(np.concatenate([speech(), silence(1.5)] * 3))
    events = list(speech_client.transcribe_live([audio], language="en"))
    assert plain(final_text(events)) == " ".join([A, B] * 3)
    windows = of_type(events, Segment)[-1].window + 1
    assert counted()[0] <= windows + 2


def test_input_that_the_model_cannot_keep_up_with_is_left_unread(speech_server):
    sent = 0

    async def endless():
        nonlocal sent
        while True:
            sent += 1
            yield pcm16(np.concatenate([clip_a(), silence(1.5)]))
            await asyncio.sleep(0)

    async def read_three_segments(gateway):
        options = TranscribeOptions(language="en")
        events = gateway.transcribe_live(gateway.authenticate(None), options, LiveMode(), endless())
        async for event in events:
            if event.segment.id == 2:
                return await events.aclose()
        raise AssertionError

    speech_server.run(read_three_segments(speech_server.gateway))
    assert 3 <= sent <= 7
    speech_server.wait_idle()


@pytest.mark.parametrize("options", [{"split_channels": True}, {"track": 0}, {"sample_rate": 0}])
def test_what_live_audio_cannot_have_is_refused_before_started(speech_client, options):
    with pytest.raises(SlotstreamError, match=next(iter(options))) as refusal:
        next(speech_client.transcribe_live([b""], **options))
    assert refusal.value.code == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("vad", [True, False])
def test_a_stall_makes_the_words_so_far_final_and_the_stream_goes_on(speech_client, vad):
    microphone = Microphone(speech_client, language="en", vad=vad)
    microphone.say(clip_a()[:-100])
    microphone.say(clip_a()[-100:], until=Segment)
    microphone.say(clip_b())
    microphone.close()
    assert plain(final_text(microphone.events)) == f"{A} {B}"
    second = of_type(microphone.events, Segment)[1]
    assert second.start == pytest.approx(len(clip_a()) / RATE, abs=0.6)


def test_the_last_words_come_before_the_timeout_ends_the_call(stack):
    with (
        stack.gateway(stack.models[:1], upload_timeout=1) as server,
        Client(server.address) as client,
    ):
        microphone = Microphone(client, language="en")
        microphone.say(clip_a(), until=Segment)
        with pytest.raises(SlotstreamError, match="stalled"):
            microphone.close()
    assert plain(final_text(microphone.events)) == A
