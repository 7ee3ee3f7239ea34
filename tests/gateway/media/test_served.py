"""A few awkward recordings, all the way to their transcripts."""

import grpc
import numpy as np
import pytest

from slotstream import SlotstreamError
from tests.support.media import PHOTO, Track, audio_bytes, clip_a, clip_b, mux, speech
from tests.support.speech import A, B, plain


def test_mp3_files_of_two_rates_joined_as_bytes_give_both_texts(speech_client):
    parts = [(clip_a(), 44_100), (clip_b(), 48_000)]
    data = b"".join(audio_bytes(clip, "mp3", "libmp3lame", rate) for clip, rate in parts)
    transcript = speech_client.transcribe(data, language="en")
    assert (plain(transcript.text), transcript.warnings) == (f"{A} {B}", [])


def test_a_late_second_track_in_opposite_phase_is_heard_at_its_time(speech_client):
    voice = Track(np.stack([clip_a(), -clip_a()]), "aac", 48_000, start=3604)
    data = mux("mpegts", [Track(0 * speech(), "aac", start=3600), voice], video=(3600, 3609))
    unchosen = speech_client.transcribe(data, language="en")
    assert unchosen.text == ""
    assert "track=1" in unchosen.warnings[0]
    transcript = speech_client.transcribe(data, language="en", track=1)
    assert plain(transcript.text) == A
    assert transcript.segments[0].start == pytest.approx(4, abs=0.5)


def test_a_file_that_ends_early_gives_its_text_and_a_warning(speech_client):
    data = audio_bytes(speech())
    transcript = speech_client.transcribe(data[: -2 * len(clip_b())], language="en")
    assert plain(transcript.text) == A
    assert transcript.warnings == ["the file is cut short: it ends early, at 3.0 s"]


def test_an_image_sent_as_audio_is_refused(speech_server, speech_client):
    with pytest.raises(SlotstreamError, match="the file is an image") as raised:
        speech_client.transcribe(PHOTO)
    assert raised.value.code == grpc.StatusCode.INVALID_ARGUMENT
    speech_server.wait_idle()
