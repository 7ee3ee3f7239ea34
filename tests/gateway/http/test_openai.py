"""The official SDK, with only its base URL changed."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import numpy as np
import openai
import pytest
from openai.types import AudioModel

from slotstream import Client, to_srt, to_vtt
from slotstream.gateway.http import replies
from tests.support.media import SPEECH, audio_bytes, noise, speech
from tests.support.stack import eventually


def sdk(server, key="unused", retries=0):
    url = f"http://{server.http_address}/v1"
    return openai.OpenAI(base_url=url, api_key=key, max_retries=retries)


@pytest.fixture(scope="module")
def create(speech_server):
    def create(file=SPEECH, model="whisper-1", **fields):
        return client.audio.transcriptions.create(file=file, model=model, **fields)

    with sdk(speech_server) as client:
        yield create


@pytest.fixture(scope="module")
def expected(speech_client):
    return speech_client.transcribe(SPEECH)


@pytest.fixture(scope="module")
def lecture():
    return "lecture.wav", audio_bytes(np.tile(speech(), 60))


@pytest.mark.parametrize("model", [m for m in get_args(AudioModel) if "diarize" not in m])
def test_each_model_that_the_sdk_names_is_the_default_one(create, expected, model):
    assert create(model=model).text == expected.text


def test_logprobs_spell_the_text_whole_and_streamed(create, expected):
    whole = create(include=["logprobs"])
    *deltas, done = create(include=["logprobs"], stream=True)
    ours = [logprob for segment in expected.segments for logprob in segment.logprobs]
    for entries in whole.logprobs, done.logprobs, [e for d in deltas for e in d.logprobs]:
        assert "".join(entry.token for entry in entries).strip() == expected.text
        assert bytes(int(b) for e in entries for b in e.bytes).decode().strip() == expected.text
        assert [entry.logprob for entry in entries] == pytest.approx(ours, abs=1e-3)
    assert create().logprobs is None


def test_the_answer_names_its_language_and_three_letter_codes_are_taken(create):
    assert [language.code for language in create().languages] == ["en"]
    assert [language.code for language in list(create(stream=True))[-1].languages] == ["en"]
    assert create(languages=["deu", "eng"], keywords=["coffee"]).languages[0].code == "en"
    assert create(language="spa", extra_body={"max_new_tokens": 4}).languages[0].code == "es"


def test_a_stream_that_waits_gets_headers_and_heartbeats(serve, wired, expected, monkeypatch):
    monkeypatch.setattr(replies, "HEARTBEAT_SECONDS", 0.05)
    api = serve([wired])
    api.evict(idle=True)
    wired.encoder.pause()
    with sdk(api.server) as client:
        asked = {"file": SPEECH, "model": "whisper-1", "stream": True}
        events = client.audio.transcriptions.create(**asked)
        with client.audio.transcriptions.with_streaming_response.create(**asked) as raw:
            assert list(itertools.islice(filter(None, raw.iter_lines()), 3)) == [": waiting"] * 3
        wired.encoder.resume()
        assert list(events)[-1].text == expected.text
    api.server.wait_idle()


def test_each_format_holds_the_same_transcript(create, expected, speech_client):
    assert "morning train" in expected.text
    assert create().text == expected.text
    assert create(model="", temperature=0, response_format="text") == f"{expected.text}\n"
    timed = speech_client.transcribe(SPEECH, word_timestamps=True).segments
    assert create(response_format="srt") == to_srt(timed)
    rules = {"max_line_width": 30, "max_lines": 1, "min_gap": 0.2}
    assert create(response_format="vtt", extra_body=rules) == to_vtt(timed, **rules)


def test_text_and_subtitles_name_split_channels(create):
    fields = {"split_channels": True, "channel_names": ["Ann"]}
    assert create(response_format="text", extra_body=fields).startswith("Ann: The morning")
    assert "\n[Ann] The morning" in create(response_format="srt", extra_body=fields)


def test_verbose_json_fits_the_sdks_schema(create, expected):
    answer = create(response_format="verbose_json", timestamp_granularities=["word", "segment"])
    checked = type(answer).model_validate(answer.to_dict())
    assert (checked.language, checked.duration) == ("english", expected.duration)
    assert "".join(segment.text for segment in checked.segments).strip() == checked.text
    assert " ".join(word.word for word in checked.words) == expected.text
    assert checked.usage.seconds - 1 < expected.duration <= checked.usage.seconds
    assert create(response_format="verbose_json").words is None


def test_the_streams_deltas_add_up_to_its_final_text(create, expected):
    *deltas, done = create(stream=True)
    assert {event.type for event in deltas} == {"transcript.text.delta"}
    assert done.type == "transcript.text.done"
    assert "".join(event.delta for event in deltas) == done.text == expected.text


def test_a_stream_holds_no_text_that_was_retracted(create, speech_client):
    # Thresholds that no text can pass, so that whatever is decoded is withdrawn.
    strict = {"vad": False, "no_speech_threshold": 0, "logprob_threshold": 0, "max_new_tokens": 8}
    kinds = {type(event).__name__ for event in speech_client.transcribe_stream(SPEECH, **strict)}
    assert {"TextDelta", "Retract"} <= kinds
    (done,) = create(stream=True, extra_body=strict)
    assert done.text == ""


def test_noise_gives_empty_text(create):
    assert create(file=("noise.wav", audio_bytes(noise(2)))).text == ""


@pytest.mark.filterwarnings("ignore:deprecated")  # By OpenAI.
def test_translations_ask_the_model_to_translate(speech_server, speech_client):
    options = {"language": "de", "fallback": False, "max_new_tokens": 12}
    answer = sdk(speech_server).audio.translations.create(
        file=SPEECH, model="whisper-1", response_format="verbose_json", extra_body=options
    )
    translated = speech_client.transcribe(SPEECH, task="translate", **options)
    assert (answer.task, answer.language, answer.text) == ("translate", "english", translated.text)
    transcribed = speech_client.transcribe(SPEECH, **options)
    scores = [result.segments[0].avg_logprob for result in (answer, translated, transcribed)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4) != scores[2]


def test_models_are_listed_under_every_name(speech_server):
    models = sdk(speech_server).models
    names = [model.id for model in models.list()]
    assert names[:3] == ["tiny", "openai/whisper-tiny", "whisper-1"]
    assert {"gpt-4o-transcribe", "gpt-4o-mini-transcribe", "gpt-realtime-whisper"} < set(names)
    assert models.retrieve("openai/whisper-tiny").root == "tiny"
    with pytest.raises(openai.NotFoundError):
        models.retrieve("absent")


@pytest.mark.parametrize(
    ("fields", "status", "param", "cause"),
    [
        ({"model": "gpt-4o"}, 404, None, "served: tiny"),
        ({"model": "gpt-4o-transcribe-diarize"}, 404, None, "speakers"),
        ({"file": ("a.mp3", b"")}, 400, None, "empty"),
        ({"file": ("a.mp3", b""), "stream": True}, 400, None, "empty"),
        ({"language": "klingon"}, 400, None, "klingon"),
        ({"temperature": "warm"}, 400, "temperature", "number"),
        ({"temperature": "nan"}, 400, None, "temperature"),
        ({"response_format": "diarized_json"}, 400, "response_format", "verbose_json"),
        ({"response_format": "srt", "stream": True}, 400, "response_format", "streaming"),
        ({"timestamp_granularities": ["word"]}, 400, "timestamp_granularities", "verbose_json"),
        ({"extra_body": {"max_duration": 0.5}}, 400, "max_duration", "at least the shortest"),
        ({"extra_body": {"channel_names": ["Ann"]}}, 400, "channel_names", "split_channels"),
        ({"include": ["emotions"]}, 400, "include", "logprobs"),
        ({"include": ["logprobs"], "response_format": "srt"}, 400, "include", "json"),
        ({"known_speaker_names": ["Ann"]}, 400, "known_speaker_names", "not supported"),
    ],
)
def test_errors_have_openais_statuses_and_bodies(create, fields, status, param, cause):
    with pytest.raises(openai.APIStatusError) as refused:
        create(**fields)
    error = refused.value
    assert (error.status_code, error.type, error.param) == (status, "invalid_request_error", param)
    assert cause in error.body["message"]


def test_a_wrong_key_a_full_queue_and_a_warming_server_raise_the_sdks_own_errors(stack):
    def transcribe(server, key):
        sdk(server, key).audio.transcriptions.create(file=SPEECH, model="whisper-1")

    stop = threading.Event()
    with stack.gateway(stack.models[:1], api_keys=["sesame"], max_requests=1) as server:
        with pytest.raises(openai.AuthenticationError, match="key is not valid"):
            transcribe(server, "wrong")
        with Client(server.address, api_key="sesame") as client:
            other = client.transcribe_live(iter(stop.wait, True))
            next(other)
            with pytest.raises(openai.RateLimitError):
                transcribe(server, "sesame")
            stop.set()
    with (
        stack.gateway(stack.models[:1], replicas=[]) as server,
        pytest.raises(openai.InternalServerError, match=r"503.*warming up"),
    ):
        transcribe(server, "unused")


def test_the_sdk_does_not_retry_an_evicted_request(speech_server, speech_client, lecture):
    create = sdk(speech_server, retries=2).audio.transcriptions.create
    with ThreadPoolExecutor() as pool:
        call = pool.submit(create, file=lecture, model="", extra_body={"request_id": "lecture"})
        eventually(lambda: speech_client.evict(request_id="lecture").request_ids)
        assert isinstance(call.exception(), openai.ConflictError)


def test_an_error_in_the_middle_of_a_stream_is_raised(create, speech_client, lecture):
    events = create(file=lecture, stream=True, extra_body={"request_id": "lecture"})
    speech_client.evict(request_id="lecture")
    with pytest.raises(openai.APIError, match="evicted"):
        list(events)
