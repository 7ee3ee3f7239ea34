import io
import wave

import numpy as np
import pytest

from slotstream.gateway.media.audio import AudioReader
from slotstream.gateway.media.wav import PlainWavReader
from tests.support.media import RATE, audio_bytes, clip_a, pcm16, speech


def bare_wav(samples):
    """With no tag between its format and its data, where FFmpeg puts one."""
    file = io.BytesIO()
    with wave.open(file, "wb") as wav:
        wav.setparams((1, 2, RATE, 0, "NONE", ""))
        wav.writeframes(pcm16(samples))
    return file.getvalue()


@pytest.mark.parametrize("write", [bare_wav, audio_bytes])
@pytest.mark.parametrize("length", [1, 10 * RATE, 25 * RATE + 1])
def test_the_blocks_are_those_that_ffmpeg_reads(write, length):
    samples = np.resize(speech(), length)
    blocks = list(PlainWavReader.open(io.BytesIO(write(samples)), 60).blocks())
    with AudioReader(io.BytesIO(write(samples)), max_seconds=60) as reader:
        for ours, ffmpegs in zip(blocks, reader.blocks(), strict=True):
            np.testing.assert_array_equal(ours, ffmpegs, strict=True)
    np.testing.assert_array_equal(np.hstack(blocks)[0], samples, strict=True)


OTHER_FILES = {
    "empty": lambda: b"",
    "no samples": lambda: bare_wav(clip_a()[:0]),
    "cut short": lambda: bare_wav(clip_a())[:-2],
    "joined": lambda: bare_wav(clip_a()) * 2,
    "too long": lambda: bare_wav(np.resize(speech(), 60 * RATE + 1)),
    "piped": lambda: audio_bytes(clip_a(), piped=True),
    "stereo": lambda: audio_bytes(np.stack([clip_a()] * 2)),
    "8 kHz": lambda: audio_bytes(clip_a(), rate=8_000),
    "floats": lambda: audio_bytes(clip_a(), codec="pcm_f32le"),
}


@pytest.mark.parametrize("kind", OTHER_FILES)
def test_every_other_file_is_left_to_ffmpeg(kind):
    assert PlainWavReader.open(io.BytesIO(OTHER_FILES[kind]()), 60) is None
