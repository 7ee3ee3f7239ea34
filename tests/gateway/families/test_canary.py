"""Canary through the gateway: its rules on a random model, and its text on the real one."""

import contextlib

import grpc
import httpx
import numpy as np
import pytest

from benchmarks import random_models
from model_runtime.checkpoint import open_checkpoint
from slotstream import Client, Retract, Segment, SlotstreamError, to_srt
from slotstream.gateway.families.canary import CanaryAdapter, split_at_punctuation
from slotstream.gateway.replicas.lease import ReplicaLease
from slotstream.gateway.speech.segments import TimedWord, TokenSegment
from slotstream.settings import ModelEntry
from slotstream_protos.internal.decoder_pb2 import SamplingParams
from tests.support import media
from tests.support.speech import A, B, final_text, of_type, plain, wav
from tests.support.stack import Stack
from tests.support.subtitles import broken_limits, read_back

# A random model's text is a guess, and it never ends by itself.
BRIEF = {"max_new_tokens": 12, "fallback": False, "logprob_threshold": -100}


@contextlib.contextmanager
def serving(source, **settings):
    model = ModelEntry(name="canary", source=str(source), slots=4, self_slots=8)
    with Stack(model, **settings) as stack, stack.gateway() as server:
        server.source = model.source
        with Client(server.address) as server.client:
            yield server
        server.wait_idle()


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    with serving(random_models.canary_toy(tmp_path_factory.mktemp("toy"))) as server:
        yield server


@pytest.fixture(scope="module")
def real():
    with serving("nvidia/canary-1b-v2", precision="int8") as server:
        yield server.client


def test_a_translation_has_word_times_for_its_subtitles(toy):
    asked = {"language": "en", "target_language": "de", "word_timestamps": True, **BRIEF}
    transcript = toy.client.transcribe(media.SPEECH, **asked)
    cues = read_back(to_srt(transcript.segments))
    assert transcript.words and cues and not broken_limits(cues)


def test_its_abilities_are_listed(toy):
    (model,) = toy.client.list_models()
    assert {"translate", "detect_language", "word_timestamps", "live"} < set(model.abilities)
    assert "prompt" not in model.abilities
    assert model.target_languages == model.languages
    assert len(model.languages) == 25


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt": "Earlier."}, "unset prompt"),
        ({"hotwords": ["Quenya"]}, "unset hotwords"),
        ({"condition_on_previous_text": True}, "unset condition_on_previous_text"),
        ({"no_speech_threshold": 0.5}, "unset no_speech_threshold"),
        ({"language": "japanese"}, "does not know the language 'japanese', only bg, cs"),
        ({"target_language": "ja"}, "cannot translate into 'ja'"),
        ({"language": "de", "target_language": "fr"}, "only from or into English"),
        ({"task": "transcribe", "target_language": "de"}, "asks for a translation"),
        ({"max_new_tokens": 440}, "at most 438"),
    ],
)
def test_what_it_cannot_honour_is_refused_with_its_cause(toy, options, cause):
    with pytest.raises(SlotstreamError, match=cause) as refusal:
        toy.client.transcribe(media.SPEECH, **options)
    assert refusal.value.code == grpc.StatusCode.INVALID_ARGUMENT


def test_the_target_language_reaches_the_model_by_grpc_and_http(toy):
    def score(**options):
        transcript = toy.client.transcribe(media.SPEECH, language="en", **BRIEF, **options)
        return pytest.approx(transcript.segments[0].avg_logprob, abs=1e-5)

    german = score(target_language="German")
    assert score() == score(task="translate").expected != german
    answer = httpx.post(
        f"http://{toy.http_address}/v1/audio/translations",
        files={"file": media.SPEECH.read_bytes()},
        data=BRIEF | {"language": "en", "target_language": "de", "response_format": "verbose_json"},
        timeout=60,
    ).json()
    assert (answer["task"], answer["language"]) == ("translate", "german")
    assert answer["segments"][0]["avg_logprob"] == german


def test_a_detected_language_that_it_cannot_translate_gets_a_warning(toy):
    options = {"language_candidates": ["de", "pl"], "target_language": "fr"}
    transcript = toy.client.transcribe(media.SPEECH, **options, **BRIEF)
    assert transcript.language in ("de", "pl")
    assert f"not from {transcript.language} into fr" in transcript.warnings[0]


def test_windows_join_with_a_space_and_their_words_lie_in_their_speech(toy):
    audio = wav(media.clip_a(), media.silence(6), media.clip_b())
    options = BRIEF | {"language": "en", "word_timestamps": True}
    text = final_text(list(toy.client.transcribe_stream(audio, **options)))
    transcript = toy.client.transcribe(audio, **options)
    assert "".join(word.word for word in transcript.words) == text
    assert {segment.window for segment in transcript.segments} == {0, 1}
    for segment in transcript.segments:
        begin, end = [(0, 3.5), (8.5, transcript.duration)][segment.window]
        assert all(begin <= word.start <= word.end <= end for word in segment.words)
    pieces = open_checkpoint(toy.source).tokenizer.id_to_token
    spelt = "".join(pieces(token) for segment in transcript.segments for token in segment.tokens)
    assert text == spelt.replace("▁", " ")


def test_a_few_words_for_silence_are_dropped_even_without_the_vad(toy):
    options = BRIEF | {"vad": False, "max_new_tokens": 4}
    assert toy.client.transcribe(wav(media.silence(1)), **options).text == ""
    assert toy.client.transcribe(wav(media.clip_a()), **options).text != ""


def test_a_loop_is_bounded_by_the_length_of_its_window_and_reported(toy):
    options = {"language": "en", "fallback": False, "min_new_tokens": 1, "logprob_threshold": -100}
    transcript = toy.client.transcribe(wav(media.clip_a()), repetition_penalty=0.01, **options)
    assert sum(len(segment.tokens) for segment in transcript.segments) <= 64
    assert transcript.finish_reason == "length"
    assert transcript.warnings


def test_digits_are_text_although_they_lie_among_the_control_tokens(toy, monkeypatch):
    tokenizer = open_checkpoint(toy.source).tokenizer
    decode = ReplicaLease.decode

    def once_each(lease, prompt, _, **keywords):
        allowed = map(tokenizer.token_to_id, ("7", "<|nopnc|>", "<|uk|>"))
        params = SamplingParams(max_new_tokens=3, no_repeat_ngram_size=1, allowed_tokens=allowed)
        return decode(lease, prompt, params, **keywords)

    monkeypatch.setattr(ReplicaLease, "decode", once_each)
    assert toy.client.transcribe(wav(media.clip_a()), language="en", **BRIEF).text == "7"


def test_a_long_window_with_bad_text_is_transcribed_in_halves_cut_at_its_pause(toy, monkeypatch):
    usual = CanaryAdapter.sampling_params

    def looping_if_long(adapter, window, prompt):
        params = usual(adapter, window, prompt)
        if window.seconds > 8:
            params.allowed_tokens.append(101)
            params.max_new_tokens = 40
        return params

    monkeypatch.setattr(CanaryAdapter, "sampling_params", looping_if_long)
    audio = wav(media.clip_b(), media.silence(0.5), media.clip_b())
    options = BRIEF | {"language": "en", "fallback": True}
    events = list(toy.client.transcribe_stream(audio, **options))
    segments = of_type(events, Segment)
    assert final_text(events) == "".join(segment.text for segment in segments)
    assert of_type(events, Retract)[0].reason == "fallback"
    first, second = sorted({segment.seek / 100 for segment in segments})
    assert (first, second) == (0, pytest.approx(len(media.clip_b()) / media.RATE + 0.25, abs=0.6))
    assert all(segment.compression_ratio < 2.4 for segment in segments)


def split(text, seconds=0.4, pause_after=None):
    words, now = [], 0.0
    for word in text.split():
        words.append(TimedWord(f" {word}", 2, now, now + seconds))
        now += seconds + (word == pause_after)
    tokens = list(range(2 * len(words)))
    parts = list(split_at_punctuation(TokenSegment(0, now, tokens, tokens, words=tuple(words))))
    assert [token for part in parts for token in part.tokens] == tokens
    assert all(len(part.tokens) == 2 * len(part.words) for part in parts)
    return ["".join(word.text for word in part.words).strip() for part in parts]


@pytest.mark.parametrize(
    "sentences",
    [
        ['Mr. J. Hale said "go."', "Did Mrs. Hale?", "Она ушла!", "Then"],
        ["I don't.", "It is John's.", "No.", "Am I?", "Oh!", "Ja.", "In 1990.", "Then"],
        ["Am 3. Oktober kam z. B. Dr. Hale.", "Это Ж. Верн.", "The U.S. Navy"],
        ['"Go!" he said.', "Pens, ink etc. are here."],
    ],
)
def test_segments_end_with_sentences_and_not_with_abbreviations(sentences):
    assert split(" ".join(sentences)) == sentences


def test_a_long_sentence_is_cut_at_a_comma_or_a_pause_or_else_in_the_middle():
    assert split("a b c d, e f g h i j k l", seconds=1) == ["a b c d,", "e f g h i j k l"]
    assert split("a b c d e f g h i j k l", 1, pause_after="h") == ["a b c d e f g h", "i j k l"]
    assert split("a, b c d e f g h i j k l", seconds=1) == ["a, b c d e f", "g h i j k l"]


@pytest.mark.slow
def test_real_speech_is_detected_transcribed_and_timed(real):
    transcript = real.transcribe(media.SPEECH, word_timestamps=True)
    assert (transcript.language, transcript.warnings) == ("en", [])
    assert [plain(segment.text) for segment in transcript.segments] == [A, B]
    first, second = transcript.segments
    assert first.end < len(media.clip_a()) / media.RATE < second.start


@pytest.mark.slow
def test_real_speech_is_translated(real):
    assert "Kaffee" in real.transcribe(media.SPEECH, target_language="de", num_beams=3).text


@pytest.mark.slow
@pytest.mark.parametrize("vad", [True, False])
def test_real_silence_gives_no_text(real, vad):
    for quiet in (media.silence(1), media.noise(1, 0.01), media.noise(6)):
        assert real.transcribe(wav(quiet), vad=vad).text == ""


@pytest.mark.slow
def test_real_live_audio_gives_the_text_of_the_file(real):
    samples = np.concatenate([media.clip_a(), media.silence(1.5), media.clip_b()])
    chunks = map(media.pcm16, np.array_split(samples, 20))
    assert plain(final_text(list(real.transcribe_live(chunks)))) == f"{A} {B}"


@pytest.mark.slow
def test_real_speech_that_it_skips_is_decoded_again_alone(real):
    said = [media.clip_a(), media.silence(0.4)] * 4
    transcript = real.transcribe(wav(*said), language="en")
    assert plain(transcript.text) == " ".join([A] * 4)
    assert transcript.warnings == []
