"""The Wyoming port, through the `wyoming` package's own client."""

import asyncio
import contextlib

import numpy as np
import pytest
from wyoming.asr import Transcribe, Transcript
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.client import AsyncTcpClient
from wyoming.error import Error
from wyoming.event import Event, async_read_event
from wyoming.info import Describe, Info
from wyoming.ping import Ping, Pong

from tests.support.media import RATE, clip_a, clip_b, noise, pcm16, raw, two_turns
from tests.support.speech import A, B, encode, plain
from tests.support.stack import eventually


@pytest.fixture(scope="module")
def served(stack):
    with stack.gateway(stack.models[:1], wyoming_port=0, api_keys=["unasked"]) as server:
        yield server


def address(server):
    host, port = server.running.wyoming_address.split(":")
    return host, int(port)


@pytest.fixture
async def client(served):
    async with AsyncTcpClient(*address(served)) as client:
        yield client
    served.wait_idle()


async def say(client, audio, rate=RATE, width=2, channels=1, **asked):
    await client.write_event(Transcribe(**asked).event())
    await client.write_event(AudioStart(rate, width, channels).event())
    for first in range(0, len(audio), 2048):
        chunk = AudioChunk(rate, width, channels, audio[first : first + 2048])
        await client.write_event(chunk.event())
    await client.write_event(AudioStop().event())
    return await client.read_event()


async def hear(client, audio, **options):
    return Transcript.from_event(await say(client, audio, **options))


async def test_it_describes_its_models_and_transcribes_turn_after_turn(client):
    await client.write_event(Describe().event())
    (program,) = Info.from_event(await client.read_event()).asr
    assert [(m.name, m.installed, "de" in m.languages) for m in program.models] == [
        ("tiny", True, True)
    ]
    await client.write_event(Event("select-program"))
    await client.write_event(Ping("there?").event())
    assert Pong.from_event(await client.read_event()).text == "there?"
    first = await hear(client, pcm16(clip_a()), language="en")
    second = await hear(client, pcm16(clip_b()), name="tiny")
    assert [(plain(t.text), t.language) for t in (first, second)] == [(A, "en"), (B, "en")]
    assert plain((await hear(client, pcm16(two_turns()))).text) == f"{A} {B}"


async def test_silence_and_no_audio_get_an_empty_transcript(client):
    assert (await hear(client, pcm16(noise(2)))).text == ""
    assert (await hear(client, b"")).text == ""


async def test_other_rates_widths_and_channels_give_the_same_words(client):
    mono = np.frombuffer(raw(clip_a() / 2, rate=44_100), "<i2").astype("<i4") << 16
    heard = await hear(client, np.repeat(mono, 2).tobytes(), rate=44_100, width=4, channels=2)
    assert plain(heard.text) == A


async def test_the_first_names_prompt_the_model_even_if_there_are_too_many(client, prompts):
    terms = [f"the lamp in bedroom number {number}" for number in range(500)]
    asked = {"transcript_names": ["Morning Train"], "transcript_terms": terms}
    assert plain((await hear(client, pcm16(clip_a()), language="en", **asked)).text) == A
    first = encode(" Morning Train, the lamp in bedroom number 0, the lamp")
    assert prompts[-1][1 : 1 + len(first)] == first


async def test_an_error_comes_and_then_the_connection_closes(client):
    error = Error.from_event(await say(client, pcm16(clip_a()), language="klingon"))
    assert (error.code, "klingon" in error.text) == ("invalid_argument", True)
    assert await client.read_event() is None


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"GET / HTTP/1.1", "not a Wyoming event"),
        (b"[1]", "not a Wyoming event"),
        (b'{"data": {}}', "not a Wyoming event"),
        (b'{"type": "transcribe", "data": 1}', "not a Wyoming event"),
        (b"a" * 100_000, "not a Wyoming event"),
        (b'{"type": "audio-chunk", "payload_length": 99999999999}', "limit"),
        (b'{"type": "audio-start", "data": {"rate": 16000}}', "width"),
        (b'{"type": "audio-start", "data": {"rate": 1, "width": 2, "channels": 1}}', "rate"),
    ],
    ids=range(8),
)
async def test_bad_input_is_refused_with_its_cause(served, line, cause):
    reader, writer = await asyncio.open_connection(*address(served))
    with contextlib.closing(writer):
        writer.write(line + b"\n")
        assert cause in Error.from_event(await async_read_event(reader)).text


async def test_a_client_that_leaves_in_mid_turn_ends_its_request(served):
    async with AsyncTcpClient(*address(served)) as client:
        await client.write_event(AudioChunk(RATE, 2, 1, pcm16(clip_a())).event())
        await asyncio.to_thread(eventually, lambda: served.stats().gateways[0].running_requests)
    assert served.wait_idle().gateways[0].ended_requests["CANCELLED"] == 1


def test_it_is_off_by_default_and_warns_when_on(stack, speech_server, caplog):
    assert not hasattr(speech_server.running, "wyoming_address")
    with stack.gateway(stack.models[:1], wyoming_port=0) as server:
        assert f"{server.running.wyoming_address}. It has no keys" in caplog.text
