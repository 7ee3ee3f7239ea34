"""Speech that Whisper skips, languages that change, and awkward inputs. On the default model."""

import io
import re
import subprocess

import httpx
import numpy as np
import pytest

from slotstream import Engine, Segment, SlotstreamError, Turn
from slotstream.gateway.speech import language, transcriber
from tests.support.command import program
from tests.support.media import RATE, SPEECH, TEXT, clip_a, clip_b, noise, pcm16, silence, speech
from tests.support.speech import A, B, final_text, of_type, plain, read_samples, wav

WORD_TIMES = pytest.mark.parametrize("word_timestamps", [False, True])


@pytest.fixture(scope="module")
def base():
    with Engine("openai/whisper-base", device="cpu", compile=False) as engine:
        yield engine


@pytest.fixture
def clip(eval_data):
    return lambda name: read_samples(next(eval_data.glob(f"*/{name}.*")))


def ffmpeg(*arguments):
    subprocess.run([program("ffmpeg"), "-v", "error", *map(str, arguments)], check=True)


def live(engine, samples, **options):
    return list(engine.transcribe_live([pcm16(samples)], **options))


@WORD_TIMES
def test_speech_that_the_prompt_quotes_is_written_in_its_place(base, clip, word_timestamps):
    audio = wav(speech(), silence(0.8), clip("1688-142285-0003"))
    events = list(base.transcribe_stream(audio, prompt=TEXT, word_timestamps=word_timestamps))
    text = plain(final_text(events))
    assert text.startswith(f"{A} {B} i really")
    assert text.count("i really") == 1
    assert events[-1].warnings == []
    times = [time for each in of_type(events, Segment) for time in (each.start, each.end)]
    assert times == sorted(times)


def test_a_quoted_sentence_is_written_though_other_text_of_its_length_took_its_place(base, clip):
    quoted = (
        "Apomorphine is not allied in physiological action to morphine and may be given in cases"
        " of narcotic poisoning."
    )
    audio = wav(clip("1998-15444-0009"), silence(0.5), clip("367-130732-0004"))
    text = plain(base.transcribe(audio, prompt=quoted, language="en").text)
    assert text.count("narcotic poisoning") == text.count("about this restaurant") == 1


@pytest.mark.parametrize("committed_text", [False, True])
def test_live_speech_that_the_prompt_quotes_is_written(base, committed_text):
    samples = np.concatenate([clip_a(), silence(0.2), clip_b()])
    events = live(base, samples, prompt=TEXT, committed_text=committed_text)
    assert plain(final_text(events)) == f"{A} {B}"


@WORD_TIMES
@pytest.mark.parametrize("timestamps", [True, False])
def test_a_sentence_said_three_times_is_written_three_times(
    base, clip, word_timestamps, timestamps
):
    audio = wav(*[clip("1688-142285-0002"), silence(0.4)] * 3)
    transcript = base.transcribe(audio, word_timestamps=word_timestamps, timestamps=timestamps)
    assert plain(transcript.text).count("thought me so silly") == 3


def test_speech_that_gives_nothing_even_alone_gets_a_warning_with_its_times(
    base, clip, monkeypatch
):
    monkeypatch.setattr(transcriber.Transcriber, "_is_silent", lambda _, window, __: window.alone)
    audio = wav(speech(), silence(0.8), clip("1688-142285-0003"))
    for options in {}, {"fallback": False}:
        warnings = base.transcribe(audio, prompt=TEXT, **options).warnings
        told = [re.match(r"from (\S+) to (\S+) s there may be speech", each) for each in warnings]
        assert any(match and float(match[2]) < 9.5 for match in told), warnings


@pytest.mark.parametrize("pause", [6, 0.7])
@pytest.mark.parametrize("candidates", [["fr", "de"], []])
def test_each_stretch_is_written_in_its_own_language(base, clip, pause, candidates):
    audio = wav(clip("fleurs-fr-002"), silence(pause), clip("fleurs-de-002"))
    segments = base.transcribe(audio, language_candidates=candidates).segments
    assert list(dict.fromkeys(segment.language for segment in segments)) == ["fr", "de"]
    german = plain("".join(segment.text for segment in segments if segment.language == "de"))
    assert len({"der", "die", "das", "und", "in", "zu", "den", "ist"} & set(german.split())) >= 2


def test_live_turns_follow_the_language(base, clip):
    samples = np.concatenate([speech(), silence(1.5), clip("fleurs-fr-002"), silence(1.5)])
    turns = of_type(live(base, samples, turn_events=True, interim_results=False), Turn)
    assert (turns[0].language, turns[-1].language) == ("en", "fr")


@pytest.mark.parametrize("pause", [0.5, 6])
def test_a_second_of_another_language_does_not_change_it(base, clip, pause):
    name = clip("fleurs-fr-002")[2 * RATE : 3 * RATE]
    transcript = base.transcribe(wav(speech(), silence(pause), name, silence(pause), clip_b()))
    assert {segment.language for segment in transcript.segments} == {"en"}


def test_a_language_that_is_given_is_kept(base, clip):
    audio = wav(speech(), silence(6), clip("fleurs-de-002"))
    assert {segment.language for segment in base.transcribe(audio, language="en").segments} == {
        "en"
    }


@pytest.mark.parametrize(
    ("language", "has", "lacks"), [("zh-CN", "该项", "該項"), ("zh_Hant", "該項", "该项")]
)
def test_chinese_is_written_in_the_script_of_its_region(base, clip, language, has, lacks):
    text = base.transcribe(wav(clip("fleurs-zh-1883")), language=language).text
    assert has in text and not set(lacks) & set(text)


@pytest.mark.parametrize("container", ["mkv", "mp4", "ts", "flv", "nut"])
def test_sound_that_starts_after_reordered_video_keeps_its_time(base, container, tmp_path):
    video = "-f", "lavfi", "-i", "testsrc=d=14:s=64x48", "-itsoffset", 4, "-i", SPEECH
    ffmpeg(*video, "-c:v", "libx264", "-c:a", "aac", late := tmp_path / f"late.{container}")
    assert base.transcribe(late).segments[0].start == pytest.approx(4.2, abs=0.3)


@pytest.mark.parametrize(
    ("gain", "offset"), [(2**15, 0), (2**23, 0), (2**31, 0), (1, 0.3), (0.002, 0), (0.05, 0.3)]
)
def test_the_level_does_not_change_the_text(base, gain, offset):
    transcript = base.transcribe(wav(silence(3) + offset, speech() * gain + offset))
    assert (plain(transcript.text), transcript.warnings) == (f"{A} {B}", [])


def test_a_bang_past_full_scale_does_not_silence_a_recording_of_floats(base):
    samples = np.concatenate([clip_a(), 6 * np.sin(np.arange(RATE // 5) / 5), silence(1), clip_b()])
    chunks = np.array_split(samples.astype("f4"), 100)
    assert plain(final_text(list(base.transcribe_live(chunks, encoding="pcm_f32le")))).endswith(B)


def test_live_floats_in_the_range_of_integers_are_heard(base):
    events = base.transcribe_live([speech() * 2**15], encoding="pcm_f32le")
    assert plain(final_text(list(events))) == f"{A} {B}"


def test_float_arrays_are_not_taken_for_integers(base):
    with pytest.raises(SlotstreamError, match="pcm_f32le"):
        list(base.transcribe_live([speech()]))


def test_a_headerless_gsm_file_is_heard(base, tmp_path):
    ffmpeg("-i", SPEECH, "-ar", 8000, path := tmp_path / "voicemail.gsm")
    assert "left the station in heavy rain" in base.transcribe(path.read_bytes()).text


@pytest.mark.parametrize("afterwards", [1, 0.2])
def test_clipping_gets_one_warning(base, afterwards):
    clipped = np.clip(np.tile(speech(), 5) * 30, -1, 1) * afterwards
    assert sum("is clipped" in each for each in base.transcribe(wav(clipped)).warnings) == 1
    assert base.transcribe(wav(speech() / np.abs(speech()).max())).warnings == []


def test_without_the_vad_a_segment_does_not_run_on_through_noise(base):
    audio = wav(speech(), noise(35, level=10 ** (-50 / 20)))
    transcript = base.transcribe(audio, vad=False, hotwords=["Zorblat", "Quenwick", "Vandermolen"])
    assert plain(transcript.text) == f"{A} {B}"
    assert transcript.segments[-1].end == pytest.approx(8.6, abs=0.4)


def test_a_file_part_needs_no_file_name(speech_server):
    url = f"http://{speech_server.http_address}/v1/audio/transcriptions"
    files = {"file": (None, io.BytesIO(SPEECH.read_bytes()))}
    assert "morning train" in httpx.post(url, files=files, timeout=60).json()["text"]


def test_the_language_of_a_long_stream_is_kept_in_bounded_memory(base, monkeypatch):
    monkeypatch.setattr(language, "_REMEMBERED_WINDOWS", 1)
    events = live(base, np.concatenate([clip_a(), silence(1.5)] * 3), interim_results=False)
    assert [segment.language for segment in of_type(events, Segment)] == ["en"] * 3
