"""What one request may take from the others: memory, threads and the event loop. No model runs."""

import asyncio
import struct
import threading
import zlib

import pytest
from PIL import Image

from slotstream.errors import SlotstreamError, invalid
from slotstream.gateway.auth import Caller
from slotstream.gateway.core import Gateway
from slotstream.gateway.media import image
from slotstream.gateway.models import ModelRegistry
from slotstream.gateway.speech.file import Recording
from slotstream.gateway.text import sampling_params
from slotstream.settings import Settings
from slotstream_protos.v1.speech_pb2 import TranscribeOptions
from slotstream_protos.v1.vision_pb2 import CaptionOptions
from tests.support.media import image_bytes
from tests.support.stack import BLIP, TINY


@pytest.fixture(scope="module")
def registry():
    registry = ModelRegistry(Settings(models=[TINY, BLIP]))
    for model in registry:
        model.max_sequences = 4
    return registry


@pytest.fixture
def gateway(registry):
    return Gateway(Settings(models=[TINY, BLIP]), registry, "token", "gateway")


class Gate:
    """Stands in for a blocking call: counts those that have entered, and holds them."""

    def __init__(self):
        self.entered = threading.Semaphore(0)
        self.opened = threading.Event()

    def __call__(self, *_):
        self.entered.release()
        self.opened.wait(60)
        raise invalid("let through")

    async def lets_in(self, seconds=30):
        return await asyncio.to_thread(self.entered.acquire, timeout=seconds)


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.opened.set()


@pytest.fixture
async def start():
    """Sends a file to one of the gateway's calls, in a task."""
    tasks = []

    async def send(call, options, data):
        async def chunks():
            yield data

        return [event async for event in call(Caller(), options, chunks())]

    def start(*arguments):
        tasks.append(asyncio.create_task(send(*arguments)))
        return tasks[-1]

    yield start
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def png_header(side):
    data = bytearray(image_bytes(Image.new("RGBA", (1, 1))))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = zlib.crc32(data[12:29]).to_bytes(4)
    return bytes(data)


def wav_of(channels):
    samples = bytes(2 * channels * 160_000)
    shape = struct.pack("<IHHIIHH", 16, 1, channels, 16_000, 32_000 * channels, 2 * channels, 16)
    body = b"WAVEfmt " + shape + b"data" + struct.pack("<I", len(samples)) + samples
    return b"RIFF" + struct.pack("<I", len(body)) + body


async def test_large_images_are_decoded_in_turn_and_hold_up_no_small_one(
    gateway, gate, start, monkeypatch
):
    monkeypatch.setattr(image, "_decode", gate)
    # More than any default executor has threads.
    large = [start(gateway.caption, CaptionOptions(), png_header(8_000)) for _ in range(40)]
    assert await gate.lets_in()
    assert not await gate.lets_in(1)
    start(gateway.caption, CaptionOptions(), png_header(1_000))
    assert await gate.lets_in()
    assert not any(task.done() for task in large)


async def test_a_cancelled_image_keeps_its_memory_until_its_thread_has_ended(
    gateway, gate, start, monkeypatch
):
    monkeypatch.setattr(image, "_decode", gate)
    first = start(gateway.caption, CaptionOptions(), png_header(8_000))
    assert await gate.lets_in()
    start(gateway.caption, CaptionOptions(), png_header(8_000))
    first.cancel()
    assert not await gate.lets_in(1)
    gate.opened.set()
    assert await gate.lets_in()


async def test_recordings_of_many_channels_wait_for_memory_and_mixed_ones_do_not(
    gateway, gate, start, monkeypatch
):
    monkeypatch.setattr(Recording, "_read_head", gate)
    for _ in range(3):
        start(gateway.transcribe, TranscribeOptions(split_channels=True), wav_of(64))
    assert [await gate.lets_in(), await gate.lets_in(), await gate.lets_in(1)] == [1, 1, 0]
    start(gateway.transcribe, TranscribeOptions(), wav_of(2))
    assert await gate.lets_in()


async def test_long_options_are_tokenised_off_the_event_loop_and_each_word_once(
    gateway, start, monkeypatch
):
    threads, encode = [], sampling_params.encode_text

    def spy(*arguments):
        threads.append(threading.current_thread())
        return encode(*arguments)

    monkeypatch.setattr(sampling_params, "encode_text", spy)
    options = TranscribeOptions(decoding={"suppress_words": ["the"] * 10_000})
    with pytest.raises(SlotstreamError, match="cannot read the audio"):
        await start(gateway.transcribe, options, b"")
    assert len(threads) == 4
    assert threading.current_thread() not in threads
