"""Arrays and PIL images must reach the model as their files would."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from slotstream import AsyncClient, Client, SlotstreamError
from slotstream.client.arrays import image_file_of, pcm_of, wav_of
from slotstream.gateway.media.audio import AudioReader
from slotstream.gateway.media.image import ImageReader
from tests.support.media import SPEECH, image_bytes, photo

TONE = (0.5 * np.sin(np.arange(8000) / 9)).astype(np.float32)


def heard(audio, rate=16000):
    file = io.BytesIO(wav_of(audio, rate))
    with AudioReader(file, track=None, split_channels=True, max_seconds=10) as reader:
        samples = np.concatenate(list(reader.blocks()), axis=1)
        assert reader.warnings == []
    return samples


def seen(content):
    return ImageReader(io.BytesIO(content), 64, Image.Resampling.BICUBIC, 10**8).read()


@pytest.mark.parametrize(
    ("audio", "tolerance"),
    [
        (TONE, 0),
        (TONE.astype(">f8"), 0),
        (np.repeat(TONE, 2)[::2], 0),
        ((TONE * 2**15).astype(np.int16), 2**-15),
        ((TONE * 2**31).astype(np.int32), 1e-7),
        ((TONE * 128 + 128).astype(np.uint8), 2**-7),
        (torch.tensor(TONE, requires_grad=True)[None], 0),
        (torch.tensor(TONE).bfloat16(), 2**-9),
    ],
)
def test_samples_of_any_type_arrive_as_they_are(audio, tolerance):
    np.testing.assert_allclose(heard(audio), TONE[None], atol=tolerance, rtol=0)


def test_channels_may_be_on_either_axis_and_the_rate_is_heeded():
    stereo = np.stack([TONE, -TONE / 2])
    np.testing.assert_array_equal(heard(stereo), stereo)
    np.testing.assert_array_equal(heard(stereo.T), stereo)
    assert heard(TONE, 8000).shape == (1, 16000)


@pytest.mark.parametrize(
    ("audio", "rate", "words"),
    [
        (TONE, None, "needs its rate"),
        (TONE, 16.5, "whole number"),
        (TONE.astype(np.int64), 16000, "not int64"),
        (TONE.reshape(80, 100), 16000, r"shape is \[80, 100\]"),
        (TONE[:0], 16000, "no samples"),
        (TONE * 2**15, 16000, "from -1 to 1, and these reach 16384"),
        (np.append(TONE, np.nan), 16000, "these reach nan"),
        (np.append(TONE, -np.inf), 16000, "these reach inf"),
        (SPEECH, 16000, "a file states its own"),
        ([0.0, 0.5], 16000, "not for list"),
    ],
)
def test_what_cannot_be_audio_is_refused(speech_server, audio, rate, words):
    with Client(speech_server.address) as client, pytest.raises(SlotstreamError, match=words):
        client.transcribe(audio, sample_rate=rate)


def test_floats_may_overshoot():
    np.testing.assert_array_equal(heard(3 * TONE), 3 * TONE[None])


def test_live_chunks_may_be_arrays_or_tensors_of_their_encoding():
    assert pcm_of(TONE[:, None], "pcm_f32le") == TONE.tobytes()
    assert pcm_of(torch.tensor(TONE), "pcm_f32le") == TONE.tobytes()
    assert pcm_of(TONE.view(np.int16), "pcm_s16le") == TONE.tobytes()
    assert pcm_of(bytearray(TONE.tobytes()), "pcm_f32le") == TONE.tobytes()


@pytest.mark.parametrize(
    ("chunk", "encoding", "words"),
    [
        (TONE, "pcm_s16le", "not pcm_s16le"),
        (TONE.astype(np.float64), "pcm_f32le", "not pcm_f32le"),
        (TONE.astype(">f4"), "pcm_f32le", "not pcm_f32le"),
        (TONE.reshape(-1, 2), "pcm_f32le", "one channel"),
    ],
)
async def test_live_chunks_that_would_be_heard_as_noise_are_refused(
    speech_server, chunk, encoding, words
):
    async def microphone():
        yield chunk

    async with AsyncClient(speech_server.address) as client:
        for chunks in ([chunk], microphone()):
            with pytest.raises(SlotstreamError, match=words):
                async for _ in client.transcribe_live(chunks, encoding=encoding):
                    pass


def test_a_text_file_or_one_lone_live_chunk_is_a_type_error(speech_client):
    with SPEECH.open() as file, pytest.raises(TypeError, match='open it with "rb"'):
        speech_client.transcribe(file)
    with pytest.raises(TypeError, match="iterable of bytes or arrays, not of int"):
        list(speech_client.transcribe_live(bytes(3200)))


def test_an_array_in_place_of_an_image_is_a_type_error(speech_client):
    with pytest.raises(TypeError, match="or a PIL image"):
        speech_client.caption(np.zeros((8, 8, 3), np.uint8))


@pytest.mark.parametrize(
    ("mode", "format"),
    [("RGB", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG"), ("P", "PNG"), ("F", "TIFF")],
)
def test_an_opened_image_looks_as_its_file_does(mode, format):
    picture, exif = photo().resize((90, 60)).convert(mode), Image.Exif()
    exif[0x0112] = 6  # on its side
    if mode == "RGBA":
        picture.putalpha(Image.linear_gradient("L").resize(picture.size))
    options = {"transparency": picture.getpixel((0, 0))} if mode == "P" else {}
    content = image_bytes(picture, format, exif=exif, **options)
    sent = image_file_of(Image.open(io.BytesIO(content)))
    np.testing.assert_array_equal(seen(sent), seen(content))
