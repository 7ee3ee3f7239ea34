"""Recordings of people, through gRPC on whisper-tiny in float32."""

import statistics
from concurrent.futures import ThreadPoolExecutor

import jiwer
import numpy as np
import pytest
import torch

from slotstream import TextDelta
from tests.support.media import RATE, noise, speech
from tests.support.speech import final_text, manifest, of_type, plain, read_samples, tiny, wav

EXACT = {"vad": False, "timestamps": False, "fallback": False, "language": "en"}


@pytest.fixture(scope="module")
def oracle():
    from transformers import pipeline

    return pipeline("automatic-speech-recognition", str(tiny().folder.path), device="cpu")


@pytest.fixture(scope="module")
def clips(eval_data):
    entries = manifest(eval_data / "speech")[::13]
    return [read_samples(eval_data / "speech" / entry["file"]) for entry in entries]


def generate(oracle, samples, **options):
    features = oracle.feature_extractor(samples, sampling_rate=RATE, return_tensors="pt")
    options = {"language": "en", "task": "transcribe", "num_beams": 1} | options
    tokens = oracle.model.generate(features.input_features, **options)[0].tolist()
    return [token for token in tokens if token < tiny().spec.eos_token_id]


def tokens_of(transcript):
    return [token for segment in transcript.segments for token in segment.tokens]


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}])
def test_tokens_of_the_sample_equal_transformers(speech_client, oracle, options):
    transcript = speech_client.transcribe(wav(speech()), **EXACT, **options)
    assert tokens_of(transcript) == generate(oracle, speech(), **options)


def test_tokens_equal_transformers_among_other_requests(speech_client, oracle, clips):
    with ThreadPoolExecutor(len(clips)) as pool:
        transcripts = list(pool.map(lambda c: speech_client.transcribe(wav(c), **EXACT), clips))
    assert [tokens_of(t) for t in transcripts] == [generate(oracle, clip) for clip in clips]


def test_word_times_agree_with_transformers(speech_client, oracle, clips):
    errors = []
    for clip in clips:
        ours = speech_client.transcribe(wav(clip), language="en", word_timestamps=True).words
        options = {"language": "en", "num_beams": 1}
        theirs = oracle(clip.copy(), return_timestamps="word", generate_kwargs=options)["chunks"]
        if [word.word for word in ours] == [chunk["text"] for chunk in theirs]:
            for word, chunk in zip(ours, theirs, strict=True):
                start, end = chunk["timestamp"]
                # transformers ends a word after its punctuation, and so after the pause.
                end_error = abs(word.end - end) if word.word[-1].isalnum() else 0
                errors.append(max(abs(word.start - start), end_error))
    assert len(errors) > 50
    assert np.mean(np.array(errors) <= 0.1001) >= 0.9


def test_a_long_reading_is_whole_and_its_words_keep_time(speech_client, eval_data):
    (entry,) = [entry for entry in manifest(eval_data / "long") if "segments" in entry]
    path = eval_data / "long" / entry["file"]
    transcript = speech_client.transcribe(path, word_timestamps=True)
    assert transcript.warnings == []

    # Each word of either text, with the time that it is known to start at.
    spoken = [
        (word, None if index else clip["start"])
        for clip in entry["segments"]
        for index, word in enumerate(plain(clip["text"]).split())
    ]
    heard = [(part, word.start) for word in transcript.words for part in plain(word.word).split()]
    match = jiwer.process_words(*(" ".join(word for word, _ in text) for text in (spoken, heard)))
    assert match.wer < 0.12
    errors = [
        (start, abs(heard[chunk.hyp_start_idx + index][1] - start))
        for chunk in match.alignments[0]
        if chunk.type in ("equal", "substitute")
        for index, (_, start) in enumerate(spoken[chunk.ref_start_idx : chunk.ref_end_idx])
        if start is not None
    ]
    assert len(errors) >= 30
    for first, last in (0, 60), (transcript.duration - 60, transcript.duration):
        assert statistics.median(error for at, error in errors if first <= at <= last) < 0.3


def test_each_clip_gets_its_language_in_whole_characters(speech_client, eval_data):
    folder = eval_data / "multilingual"

    def check(entry):
        events = list(speech_client.transcribe_stream(folder / entry["file"], word_timestamps=True))
        assert events[-1].language == entry["language"]
        assert final_text(events)
        for delta in of_type(events, TextDelta):
            assert "\N{REPLACEMENT CHARACTER}" not in delta.text
            assert tiny().tokenizer.decode(delta.token_ids) == delta.text

    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(check, manifest(folder)))) == 11


@pytest.mark.parametrize("vad", [True, False])
def test_the_language_is_that_of_the_speech_and_not_of_the_noise(speech_client, eval_data, vad):
    german = read_samples(eval_data / "multilingual" / "fleurs-de-002.ogg")
    transcript = speech_client.transcribe(wav(noise(40), german), vad=vad)
    assert transcript.language == "de"
    assert "film" in plain(transcript.text)
    assert transcript.segments[-1].end > 50


def test_detection_among_candidates_agrees_with_transformers(speech_client, oracle):
    features = oracle.feature_extractor(speech(), sampling_rate=RATE, return_tensors="pt")
    spec, codes = tiny().spec, ["ja", "pt", "de"]
    with torch.no_grad():
        start = torch.tensor([[spec.decoder_start_token_id]])
        logits = oracle.model(features.input_features, decoder_input_ids=start).logits[0, 0]
    probability, best = logits[[spec.languages[code] for code in codes]].softmax(0).max(0)

    options = {"language_candidates": ["Japanese", "pt-BR", "DE"], "max_new_tokens": 2}
    transcript = speech_client.transcribe(wav(speech()), fallback=False, **options)
    assert transcript.language == codes[best]
    assert transcript.language_probability == pytest.approx(float(probability), abs=0.01)


def test_translation_gives_english(speech_client, eval_data):
    spanish = eval_data / "multilingual" / "fleurs-es-002.ogg"
    transcript = speech_client.transcribe(spanish, task="translate")
    assert transcript.language == "es"
    assert {"the", "people"} <= set(plain(transcript.text).split())


def test_music_gives_no_text(speech_client, eval_data):
    music = [entry for entry in manifest(eval_data / "formats") if entry.get("content") == "music"]
    texts = {speech_client.transcribe(eval_data / "formats" / m["file"]).text for m in music}
    assert texts == {""}
