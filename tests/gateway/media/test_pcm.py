import numpy as np
import pytest

from slotstream.errors import SlotstreamError
from slotstream.gateway.media.samples import PcmDecoder
from slotstream_protos.v1.speech_pb2 import (
    ENCODING_MULAW,
    ENCODING_PCM_F32LE,
    ENCODING_PCM_S16LE,
    ENCODING_UNSPECIFIED,
)
from tests.support.hearing import assert_heard
from tests.support.media import RATE, audio_bytes, clip_a, pcm16


def decode(data, rate, encoding, cuts=()):
    decoder = PcmDecoder(rate, encoding)
    chunks = [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]
    return np.concatenate([*map(decoder.feed, chunks), decoder.flush()])


def test_16_bit_samples_at_16_khz_are_the_default_and_pass_unchanged():
    assert np.array_equal(decode(pcm16(clip_a()), RATE, ENCODING_UNSPECIFIED), clip_a())


@pytest.mark.parametrize(
    ("format", "encoding", "rate"),
    [
        ("s16le", ENCODING_PCM_S16LE, 44_100),
        ("f32le", ENCODING_PCM_F32LE, 48_000),
        ("mulaw", ENCODING_MULAW, 8_000),
    ],
)
def test_chunks_may_end_anywhere(format, encoding, rate):
    data = audio_bytes(clip_a(), format, f"pcm_{format}", rate)
    whole = decode(data, rate, encoding)
    assert len(whole) == pytest.approx(len(clip_a()), abs=2)
    assert_heard(clip_a(), whole, at=0, within=0)
    cuts = sorted([0, 1, 1, 2, 5, *np.random.default_rng(0).integers(len(data), size=200)])
    np.testing.assert_allclose(decode(data, rate, encoding, cuts), whole, atol=1e-5)


def test_floats_that_are_not_numbers_become_silence():
    data = np.array([0.5, np.nan, -np.inf, -0.5], "<f4").tobytes()
    assert decode(data, RATE, ENCODING_PCM_F32LE).tolist() == [0.5, 0, 0, -0.5]


def test_no_input_gives_no_samples():
    assert len(decode(b"", 8_000, ENCODING_MULAW)) == 0


@pytest.mark.parametrize(
    ("rate", "encoding", "cause"), [(0, 1, "sample_rate"), (10**9, 1, "192000"), (RATE, 9, "MULAW")]
)
def test_a_bad_rate_or_encoding_is_refused(rate, encoding, cause):
    with pytest.raises(SlotstreamError, match=cause):
        PcmDecoder(rate, encoding)
