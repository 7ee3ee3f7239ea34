"""Recordings through gRPC, on whisper-tiny."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from slotstream import Client, Retract, Segment, SlotstreamError, TextDelta
from slotstream.gateway.families import whisper
from slotstream.gateway.speech.vad import SileroVad
from slotstream.settings import ModelEntry
from tests.support.media import RATE, SPEECH, clip_a, clip_b, noise, silence, speech
from tests.support.speech import A, B, encode, final_text, of_type, plain, tiny, wav
from tests.support.stack import TINY

A_SECONDS = len(clip_a()) / RATE


def spaced(repeats):
    """A and B in turn, so far apart that each is a window."""
    return wav(*[clip_a(), silence(6), clip_b(), silence(6)] * repeats)


def word_at(start):
    return wav(speech()[round(start * RATE) :][: round(0.6 * RATE)])


def assert_times_are_sound(transcript):
    for parts in transcript.segments, transcript.words:
        times = [0, *(t for part in parts for t in (part.start, part.end)), transcript.duration]
        assert times == sorted(times)


def test_a_clip_is_detected_transcribed_and_aligned_on_one_lease(speech_client, counted):
    events = list(speech_client.transcribe_stream(SPEECH, word_timestamps=True))
    assert plain(final_text(events)) == f"{A} {B}"
    assert len(of_type(events, TextDelta)) > 5
    for segment in of_type(events, Segment):
        assert "".join(word.word for word in segment.words) == segment.text
        assert all(0 < word.probability <= 1 for word in segment.words)
    done = events[-1]
    assert (done.language, done.finish_reason, done.warnings) == ("en", "stop", [])
    assert done.language_probability > 0.9
    assert done.duration == len(speech()) / RATE
    assert counted() == (1, 0)


@pytest.mark.parametrize("samples", [silence(40), noise(40), noise(5, 0.2), silence(0.01)])
def test_silence_and_noise_give_no_text_and_take_no_slot(speech_client, counted, samples):
    transcript = speech_client.transcribe(wav(samples))
    assert (transcript.text, transcript.language, transcript.warnings) == ("", "", [])
    assert transcript.duration == len(samples) / RATE
    assert counted() == (0, 0)


@pytest.mark.parametrize("samples", [silence(8), noise(8)])
def test_without_the_detector_text_made_of_silence_is_retracted(speech_client, samples):
    events = list(speech_client.transcribe_stream(wav(samples), vad=False, language="en"))
    assert final_text(events) == ""
    assert [retract.reason for retract in of_type(events, Retract)] == ["no_speech"]


@pytest.mark.parametrize("pause", [2.5, 4, 30])
def test_no_cue_spans_a_long_pause(speech_client, pause):
    transcript = speech_client.transcribe(wav(clip_a(), silence(pause), clip_b()))
    assert plain(transcript.text) == f"{A} {B}"
    first, second, *_ = transcript.segments
    assert plain(first.text) == A
    assert first.end == pytest.approx(A_SECONDS, abs=0.5)
    assert second.start == pytest.approx(A_SECONDS + pause, abs=0.5)


def test_a_pause_in_the_middle_of_a_sentence_splits_its_cue(speech_client):
    cut = round(speech_client.transcribe(SPEECH, word_timestamps=True).words[3].start * RATE)
    transcript = speech_client.transcribe(wav(clip_a()[:cut], noise(2.6), clip_a()[cut:]))
    texts = [plain(segment.text) for segment in transcript.segments]
    assert texts == ["the morning train", "left the station in heavy rain"]
    assert transcript.segments[1].start - transcript.segments[0].end > 2


def test_the_first_word_after_a_pause_starts_with_its_sound(speech_client):
    audio = wav(noise(1.5), clip_a(), noise(1.5), clip_b())
    words = speech_client.transcribe(audio, word_timestamps=True).words
    onsets = [np.argmax(np.abs(clip) > 0.02) / RATE for clip in (clip_a(), clip_b())]
    assert words[0].start == pytest.approx(1.5 + onsets[0], abs=0.15)
    assert words[9].start == pytest.approx(3 + A_SECONDS + onsets[1], abs=0.15)


def test_one_word_is_heard_once(speech_client):
    transcript = speech_client.transcribe(word_at(8.07), language="en", word_timestamps=True)
    assert plain(transcript.text) == "beautiful"
    assert_times_are_sound(transcript)


def test_a_clear_word_that_the_model_takes_for_silence_is_kept(speech_client):
    options = {"language": "en", "fallback": False}
    kept = speech_client.transcribe(word_at(3.41), **options)
    assert plain(kept.text).startswith("nobody")
    assert kept.segments[0].no_speech_prob > 0.6
    assert len(kept.warnings) == 1
    assert speech_client.transcribe(word_at(3.41), no_speech_threshold=0.6, **options).text == ""


@pytest.mark.parametrize("options", [{"word_timestamps": True}, {"vad": False}])
def test_speech_that_crosses_30_seconds_has_every_word_once(speech_client, options):
    # The gaps are too short to end a window, and the sentence at 30 s begins near 28 s.
    gap = silence(1.6)
    audio = wav(*[clip_a(), gap, clip_b(), gap] * 3)
    transcript = speech_client.transcribe(audio, **options)
    assert transcript.duration > 32
    assert plain(transcript.text) == " ".join([A, B] * 3)
    assert_times_are_sound(transcript)


@pytest.mark.parametrize("limit", [12, 18])
def test_a_window_that_reaches_the_token_limit_goes_on(speech_client, limit):
    events = list(speech_client.transcribe_stream(SPEECH, max_new_tokens=limit))
    assert plain(final_text(events)) == f"{A} {B}"
    assert of_type(events, Segment)[-1].window > 0
    assert events[-1].finish_reason == "stop"


@pytest.mark.parametrize("timestamps", [True, False])
def test_text_that_a_limit_does_cut_short_says_so(speech_client, timestamps):
    transcript = speech_client.transcribe(SPEECH, max_new_tokens=4, timestamps=timestamps)
    assert transcript.text and A.startswith(plain(transcript.text))
    assert transcript.finish_reason == "length"
    assert "token limit" in transcript.warnings[0]


def test_hotwords_invent_nothing_in_silence(speech_client):
    audio = wav(clip_a(), silence(35))
    transcript = speech_client.transcribe(audio, hotwords=["Zorblat", "Quenvik", "Marisandre"])
    assert plain(transcript.text) == A


@pytest.mark.parametrize("conditioned", [False, True])
def test_hotwords_and_prompt_reach_every_window(speech_client, prompts, conditioned):
    transcript = speech_client.transcribe(
        spaced(1),
        language="en",
        hotwords=["Zorblat"],
        prompt="A story.",
        condition_on_previous_text=conditioned,
    )
    assert plain(transcript.text) == f"{A} {B}"
    given = [tiny().spec.previous_token, *encode(" Zorblat. A story.")]
    earlier = transcript.segments[0].tokens if conditioned else []
    assert [prompt[:-3] for prompt in prompts] == [given, given + earlier]


def test_channels_are_transcribed_apart_and_ordered_by_time(speech_client):
    left = np.concatenate([clip_a(), silence(1.5), clip_b()])
    right = np.concatenate([silence(1), clip_a(), silence(20)])[: len(left)]
    audio = wav(np.stack([left, right]))
    events = list(speech_client.transcribe_stream(audio, split_channels=True))
    assert plain(final_text(events)) == f"{A} {A} {B}"
    assert [segment.channel for segment in of_type(events, Segment)][:3] == [0, 1, 0]


def test_speech_on_either_channel_is_heard(speech_client):
    left = np.concatenate([clip_a(), 0 * clip_b()])
    transcript = speech_client.transcribe(wav(np.stack([left, speech() - left])))
    assert plain(transcript.text) == f"{A} {B}"


def test_an_english_only_model_takes_english_and_nothing_else(stack, tmp_path, prompts):
    folder = shutil.copytree(tiny().folder.path, tmp_path / "en", copy_function=os.symlink)
    generation = json.loads((folder / "generation_config.json").read_text())
    (folder / "generation_config.json").unlink()
    (folder / "generation_config.json").write_text(
        json.dumps(generation | {"is_multilingual": False})
    )
    model = ModelEntry(name="english", source=str(folder), slots=2, self_slots=2)
    with stack.gateway([model]) as server, Client(server.address) as client:
        for typed in "", "en-US":
            transcript = client.transcribe(SPEECH, language=typed, fallback=False)
            assert (transcript.language, transcript.language_probability) == ("en", None)
            assert prompts.pop(0) == [tiny().spec.decoder_start_token_id]
            prompts.clear()
        with pytest.raises(SlotstreamError, match="only English") as refusal:
            client.transcribe(SPEECH, language="de")
        assert refusal.value.code == grpc.StatusCode.INVALID_ARGUMENT
    stack.replica(model).stop()


def test_a_short_request_does_not_wait_for_a_long_file(stack):
    with stack.gateway([TINY], reuse=False) as server, Client(server.address) as client:
        long = client.transcribe_stream(spaced(40), language="en", request_id="long")
        next(event for event in long if isinstance(event, Segment))
        with ThreadPoolExecutor() as pool:
            segments = []
            reading = pool.submit(lambda: segments.extend(e for e in long if type(e) is Segment))
            assert plain(client.transcribe(wav(clip_a()), language="en").text) == A
            client.evict(request_id="long")
            assert reading.exception().code == grpc.StatusCode.ABORTED
        assert len(segments) < 20  # of 80
        server.wait_idle()


def test_losing_a_replica_loses_and_repeats_no_segment(stack):
    doomed = stack.replica(TINY, number=1)
    with stack.gateway([TINY], replicas=[doomed]) as server, Client(server.address) as client:
        stream = client.transcribe_stream(spaced(3), language="en")
        events = []
        while not of_type(events, Segment):
            events.append(next(stream))
        server.publish([stack.replica(TINY).record])
        doomed.stop()
        events += stream
        assert plain(final_text(events)) == " ".join([A, B] * 3)
        assert server.wait_idle().gateways[0].retries > 0


def test_a_clip_that_passed_at_a_glance_and_gave_no_text_is_warned_of(speech_client, monkeypatch):
    monkeypatch.setattr(whisper, "decode_text", lambda *_: "")
    assert SileroVad().speaks_throughout(clip_a())
    transcript = speech_client.transcribe(wav(clip_a()), language="en")
    assert transcript.text == ""
    assert ["gave no text" in warning for warning in transcript.warnings] == [True]
