"""`start_seconds` and `end_seconds`."""

import grpc
import numpy as np
import pytest

from slotstream import SlotstreamError
from slotstream.gateway.media.excerpt import Excerpt
from tests.support.media import RATE, audio_bytes, clip_a, clip_b, pcm16, silence


@pytest.mark.parametrize(("start", "end"), [(0, 1), (0.5, 2.25), (1, 2), (2.5, 9), (0, np.inf)])
def test_exactly_the_samples_between_the_times_are_taken(start, end):
    samples = np.arange(3 * RATE, dtype=np.float32)[None]
    blocks = iter(np.split(samples, 3, axis=1))
    taken = np.concatenate(list(Excerpt(start, end).of(blocks)), axis=1)
    assert np.array_equal(taken, samples[:, int(start * RATE) : int(min(end, 3) * RATE)])
    assert len(list(blocks)) == 3 - np.ceil(min(end, 3))


@pytest.mark.parametrize("options", [{}, {"word_timestamps": True}, {"vad": False}])
def test_a_part_is_transcribed_on_the_files_clock(speech_client, options):
    before = np.concatenate([clip_b(), silence(20)])
    start, length = len(before) / RATE, len(clip_a()) / RATE
    audio = audio_bytes(np.concatenate([before, clip_a(), clip_b()]), "flac", "flac")
    part = speech_client.transcribe(
        audio, start_seconds=start, end_seconds=start + length, language="en", **options
    )
    assert part.text.startswith("The morning train") and "coffee" not in part.text
    assert start - 0.001 <= part.segments[0].start < start + 1
    assert part.segments[-1].end <= start + length + 0.001
    assert part.duration == pytest.approx(length, abs=0.001)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"start_seconds": -1}, "from 0 on"),
        ({"start_seconds": float("nan")}, "from 0 on"),
        ({"start_seconds": 2, "end_seconds": 2}, "after the start"),
        ({"end_seconds": 0}, "after the start"),
        ({"start_seconds": 60}, r"60 s, is past the end, at 1\.0 s"),
    ],
)
def test_a_part_that_cannot_exist_is_refused(speech_client, options, cause):
    with pytest.raises(SlotstreamError, match=cause) as refused:
        speech_client.transcribe(audio_bytes(silence(1)), **options)
    assert refused.value.code is grpc.StatusCode.INVALID_ARGUMENT


def test_live_audio_has_no_parts(speech_client):
    with pytest.raises(SlotstreamError, match="unset start_seconds"):
        list(speech_client.transcribe_live([pcm16(silence(1))], end_seconds=5))
