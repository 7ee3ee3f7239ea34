"""/v1/realtime as clients use it: OpenAI's SDK in both its forms, turns, and settings."""

import numpy as np
import openai
import pytest
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter

from tests.support.media import RATE, clip_a, clip_b, noise, raw, silence, two_turns
from tests.support.realtime import TRANSCRIPTION, Socket, encode, name_of
from tests.support.speech import A, B, plain, read_samples
from tests.support.stack import eventually

LOGPROBS = ["item.input_audio_transcription.logprobs"]


@pytest.fixture
def socket(speech_server):
    with Socket(speech_server) as socket:
        yield socket
    speech_server.wait_idle()


@pytest.fixture
def manual(socket):
    socket.update(turn_detection=None)
    return socket


def read_turns(connection, count):
    events = []
    while sum(event.type.endswith("completed") for event in events) < count:
        events.append(connection.recv())
    return events


def test_the_sdk_hears_two_turns_in_events_of_its_own_types(speech_server):
    client = openai.OpenAI(base_url=f"http://{speech_server.http_address}/v1", api_key="unused")
    with client.realtime.connect(extra_query={"intent": "transcription"}) as connection:
        connection.session.update(session={"type": "transcription", "include": LOGPROBS})
        connection.input_audio_buffer.append(audio=encode(raw(two_turns())))
        events = read_turns(connection, 2)
    for event in events:
        TypeAdapter(RealtimeServerEvent).validate_python(event.to_dict())
    assert [event.type for event in events[:2]] == ["session.created", "session.updated"]
    assert len({event.event_id for event in events}) == len(events)

    completed = [event for event in events if event.type == f"{TRANSCRIPTION}.completed"]
    assert [plain(event.transcript) for event in completed] == [A, B]
    previous, spans = None, [(0.5, 3.5), (5.0, 5.0 + len(clip_b()) / RATE)]
    for last, (start, end) in zip(completed, spans, strict=True):
        own = [event for event in events if getattr(event, "item_id", None) == last.item_id]
        deltas = [event for event in own if event.type.endswith("delta")]
        started, stopped, committed, _ = [event for event in own if event not in deltas]
        assert started.audio_start_ms == pytest.approx(1000 * start - 300, abs=400)
        assert stopped.audio_end_ms == pytest.approx(1000 * end + 500, abs=500)
        assert committed.previous_item_id == previous
        assert "".join(event.delta for event in deltas) == last.transcript
        assert "".join(entry.token for entry in last.logprobs).strip() == last.transcript
        assert [language.code for language in last.languages] == ["en"]
        assert last.usage.seconds == pytest.approx(end - start, abs=0.8)
        previous = last.item_id


def test_the_sdks_beta_form_has_flat_settings_and_its_own_names(speech_server):
    client = openai.OpenAI(websocket_base_url=f"ws://{speech_server.http_address}/v1", api_key="-")
    asked = {
        "input_audio_format": "g711_ulaw",
        "input_audio_transcription": {"model": "gpt-4o-transcribe", "language": "en"},
        "turn_detection": {"type": "semantic_vad", "eagerness": "auto"},
    }
    with client.beta.realtime.connect(model="gpt-4o-realtime-preview") as connection:
        connection.transcription_session.update(session=asked)
        connection.input_audio_buffer.append(audio=encode(raw(two_turns(), "mulaw", 8000)))
        events = read_turns(connection, 2)
    types = [event.type for event in events]
    assert types[:2] == ["transcription_session.created", "transcription_session.updated"]
    assert asked.items() <= events[1].session.to_dict().items()
    assert types.count("conversation.item.created") == 2
    assert [plain(e.transcript) for e in events if e.type.endswith("completed")] == [A, B]


def test_a_manual_turn_lasts_through_pauses_until_its_commit(manual):
    manual.say(two_turns())
    assert plain(manual.commit()) == f"{A} {B}"
    assert not manual.all("speech_started")
    assert len({event["item_id"] for event in manual.events if "item_id" in event}) == 1
    assert manual.commit() == ""
    manual.say(noise(2))
    assert manual.commit() == ""


@pytest.mark.parametrize("model", ["gpt-realtime-whisper", "gpt-live-transcribe"])
def test_models_without_a_vad_at_openai_leave_turns_to_the_client(speech_server, model):
    with Socket(speech_server, f"model={model}") as socket:
        assert socket.events[0]["session"]["audio"]["input"]["turn_detection"] is None
        assert socket.update(transcription={"model": "tiny"})["audio"]["input"]["turn_detection"]


def test_words_come_during_speech_and_a_clear_discards_them(manual):
    manual.say(clip_b()[: 2 * RATE])
    for piece in np.array_split(clip_b()[2 * RATE :], 4):
        manual.say(piece)
        manual.wire.ping().wait()
    assert plain(manual.until("delta")["delta"]).startswith("nobody")
    manual.send("input_audio_buffer.clear")
    assert manual.until("completed")["transcript"] == ""
    assert manual.all("cleared") and not manual.all("committed")
    manual.say(clip_a())
    assert plain(manual.commit()) == A


def test_a_commit_ends_a_turn_under_server_vad_too(socket):
    socket.say(clip_a()[:-4000])
    assert plain(socket.commit()).startswith("the morning train")
    order = [name_of(e) for e in socket.events if e["type"].startswith("input_audio_buffer")]
    assert order == ["speech_started", "speech_stopped", "committed"]


def test_a_longer_silence_joins_two_turns(socket):
    socket.update(turn_detection={"type": "server_vad", "silence_duration_ms": 2500})
    socket.say(np.concatenate([two_turns(), silence(2)]))
    assert plain(socket.until("completed")["transcript"]) == f"{A} {B}"


def test_an_update_keeps_what_it_omits_and_waits_for_the_turn_to_end(manual):
    manual.update(transcription={"language": "en", "prompt": "A journey."})
    manual.say(clip_a()[:RATE])
    settings = manual.update(transcription={"languages": ["de"]})["audio"]["input"]
    assert settings["transcription"] == {"languages": ["de"], "prompt": "A journey."}
    assert settings["turn_detection"] is None
    manual.say(clip_a()[RATE:])
    assert plain(manual.commit()) == A
    manual.say(clip_a())
    manual.commit()
    assert [e["languages"] for e in manual.all("completed")] == [[{"code": "en"}], [{"code": "de"}]]


def test_the_vad_can_be_turned_off_once_audio_has_begun(socket):
    socket.say(silence(0.5))
    socket.update(turn_detection=None)
    socket.say(two_turns())
    assert plain(socket.commit()) == f"{A} {B}"


def test_an_update_as_speech_begins_loses_no_word(manual):
    audio = np.concatenate([silence(0.5), clip_a()])
    for index, cut in enumerate(range(int(0.55 * RATE), int(0.8 * RATE), RATE // 20)):
        manual.say(audio[:cut])
        manual.update(transcription={"language": ("en", "english")[index % 2]})
        manual.say(audio[cut:])
        heard = [manual.commit()]
        while not heard[-1].endswith("."):  # The update may have ended a turn.
            heard.append(manual.until("completed")["transcript"])
        assert plain(" ".join(heard)) == A


def test_half_a_sample_outlasts_an_update(manual):
    audio = raw(np.concatenate([silence(0.5), clip_a()]), "s16le", 24_000)
    manual.send("input_audio_buffer.append", audio=encode(audio[:1001]))
    assert manual.commit() == ""
    manual.update(transcription={"language": "en"})
    manual.send("input_audio_buffer.append", audio=encode(audio[1001:]))
    assert plain(manual.commit()) == A


def test_each_turn_is_in_its_own_of_the_listed_languages(manual, eval_data):
    german = read_samples(eval_data / "multilingual" / "fleurs-de-002.ogg")
    manual.update(transcription={"languages": ["en", "de"]})
    for clip in two_turns(), german, clip_a():
        manual.say(clip)
        manual.commit()
    assert [e["languages"][0]["code"] for e in manual.all("completed")] == ["en", "de", "en"]


def test_the_clock_runs_on_through_a_change_of_format(socket):
    socket.say(silence(2))
    socket.update(format={"type": "audio/pcma"})
    socket.say(np.concatenate([silence(1), clip_a(), silence(1)]), "alaw", 8000)
    assert plain(socket.until("completed")["transcript"]) == A
    assert socket.all("speech_started")[0]["audio_start_ms"] == pytest.approx(2700, abs=400)


def test_a_quiet_socket_gives_up_its_place_in_the_queue_and_can_go_on(serve):
    api = serve(upload_timeout=1)
    with Socket(api.server) as socket:
        for clip, text in (clip_a(), A), (clip_b(), B):
            socket.say(np.concatenate([clip, silence(1)]))
            assert plain(socket.until("completed")["transcript"]) == text
            eventually(lambda: not api.requests())
    first, second = socket.all("committed")
    assert second["previous_item_id"] == first["item_id"]
    assert dict(api.server.wait_idle().gateways[0].ended_requests) == {"OK": 2}
