"""/v1/realtime with clients that may not come in, that misbehave, or whose replica dies."""

import gc
import json
import socket as sockets
import tracemalloc

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.support.calls import Wired
from tests.support.media import RATE, clip_a, clip_b, noise, raw, silence
from tests.support.realtime import Socket, encode
from tests.support.speech import A, B, plain
from tests.support.stack import eventually


def refusal(server, *arguments, **options):
    with pytest.raises(InvalidStatus) as refused:
        Socket(server, *arguments, **options)
    response = refused.value.response
    return response.status_code, json.loads(response.body)["error"]["message"]


def closing(socket):
    with pytest.raises(ConnectionClosed) as closed:
        while True:
            socket.events.append(json.loads(socket.wire.recv(timeout=60)))
    return closed.value.rcvd


def test_a_key_comes_by_header_or_by_subprotocol(serve, caplog):
    server = serve(api_keys=["sesame"]).server
    assert refusal(server)[0] == 401
    assert refusal(server, subprotocols=["realtime", "openai-insecure-api-key.wrong"])[0] == 401
    Socket(server, additional_headers={"Authorization": "Bearer sesame"}).wire.close()
    offered = ["realtime", "openai-insecure-api-key.sesame", "openai-beta.realtime-v1"]
    with Socket(server, subprotocols=offered, origin="https://example.com") as browser:
        assert browser.wire.subprotocol == "realtime"
        assert browser.events[0]["type"] == "transcription_session.created"
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_the_handshake_says_why_it_is_refused(speech_server):
    assert refusal(speech_server, origin="https://example.com")[0] == 403
    assert refusal(speech_server, path="/v1/realtme")[0] == 404
    status, message = refusal(speech_server, "model=absent")
    assert (status, "served: tiny" in message) == (404, True)


def test_the_handshake_is_refused_while_the_model_warms_up(stack):
    with stack.gateway(stack.models[:1], replicas=[]) as server:
        assert refusal(server) == (503, "tiny is warming up; try again shortly")


def test_open_sockets_and_their_idle_time_are_limited(serve):
    server = serve(max_sockets=1, idle_timeout=1).server
    with Socket(server) as first:
        status, message = refusal(server)
        assert (status, "max_sockets" in message) == (429, True)
        assert "idle_timeout" in closing(first).reason
        assert not first.all("error")
    Socket(server).wire.close()


APPEND, UPDATE = "input_audio_buffer.append", "session.update"
BAD_EVENTS = [
    ("{", "JSON"),
    ("[]", "JSON"),
    ("[" * 100_000, "JSON"),
    (b"\xff\x00\x01", "JSON"),
    ({"type": "response.create"}, "response.create"),
    ({"type": ["a"]}, "type"),
    ({"type": APPEND}, "base64"),
    ({"type": APPEND, "audio": "not base64!"}, "base64"),
    ({"type": APPEND, "audio": "é"}, "base64"),
    ({"type": APPEND, "audio": encode(bytes((15 << 20) + 2))}, "limit"),
    ({"type": UPDATE}, "session"),
    ({"type": UPDATE, "session": {"audio": 3}}, "session.audio"),
    ({"type": UPDATE, "session": {"input_audio_format": "mp3"}}, "audio/pcm"),
    ({"type": UPDATE, "session": {"turn_detection": {"threshold": 7}}}, "threshold"),
    ({"type": UPDATE, "session": {"input_audio_transcription": {"language": "xx"}}}, "xx"),
    ({"type": UPDATE, "session": {"input_audio_transcription": {"model": "absent"}}}, "absent"),
    ({"type": UPDATE, "session": {"input_audio_transcription": {"prompt": "\ud800"}}}, ""),
]


def test_a_bad_event_gets_an_error_and_the_turn_goes_on(speech_server):
    with Socket(speech_server, "model=gpt-realtime-whisper") as socket:
        socket.say(clip_a()[:RATE])
        for event, cause in BAD_EVENTS:
            named = isinstance(event, dict)
            socket.wire.send(json.dumps({**event, "event_id": "mine"}) if named else event)
            error = socket.until("error")["error"]
            assert cause in error["message"]
            assert error["type"] == "invalid_request_error"
            assert error["event_id"] == ("mine" if named else None)
        socket.say(clip_a()[RATE:])
        assert plain(socket.commit()) == A


def test_a_message_past_the_limit_closes_the_socket(speech_server):
    with Socket(speech_server) as socket, pytest.raises(ConnectionClosed):
        socket.wire.send("a" * (22 << 20))
        socket.until("error")


def test_a_client_that_vanishes_in_mid_turn_costs_no_slot(serve, wired, check_sound):
    api = serve([wired])
    wired.decoder.pause()
    socket = Socket(api.server)
    socket.say(clip_a())
    eventually(api.slots)
    socket.wire.socket.shutdown(sockets.SHUT_RDWR)
    eventually(lambda: not api.requests())
    wired.decoder.resume()
    assert check_sound(api) == {"CANCELLED": 1}


def test_a_client_that_stops_reading_is_dropped_and_holds_up_no_other(serve, check_sound):
    api = serve(reader_timeout=2)
    deaf = Socket(api.server, max_queue=1)
    deaf.say(clip_a())
    eventually(api.requests)
    # Each is answered with all the settings, until the buffers between the two are full.
    deaf.send(UPDATE, session={"input_audio_noise_reduction": {"type": "a" * (1 << 20)}})
    for _ in range(40):
        deaf.send(UPDATE, session={})
    with Socket(api.server) as other:
        other.say(np.concatenate([clip_b(), silence(1)]))
        assert plain(other.until("completed")["transcript"]) == B
    eventually(lambda: not api.requests())
    assert check_sound(api) == {"CANCELLED": 2}
    deaf.wire.socket.close()


@pytest.mark.parametrize("when", ["speaking", "committed"])
def test_a_replica_that_dies_in_mid_turn_loses_no_word(stack, serve, wired, when):
    api = serve([wired])
    with Socket(api.server, "model=gpt-realtime-whisper") as socket, Wired(stack, "tiny-1") as new:
        for piece in np.array_split(clip_b()[: 3 * RATE], 3):
            socket.say(piece)
            eventually(lambda: socket.wire.ping().wait() and not api.slots())
        wired.decoder.pause()
        socket.say(clip_b()[3 * RATE :])
        if when == "committed":
            socket.send("input_audio_buffer.commit")
            socket.until("committed")
        eventually(api.slots)
        wired.cut()
        api.server.publish([new.record])
        text = socket.commit()
        assert plain(text) == B
        assert "".join(event["delta"] for event in socket.all("delta")) == text
        socket.wire.close()
        api.server.wait_idle()


def test_an_eviction_fails_the_turn_and_a_shutdown_only_closes(serve):
    api = serve()
    with Socket(api.server) as evicted:
        evicted.say(clip_a()[: 2 * RATE])
        item = evicted.until("speech_started")["item_id"]
        api.evict(request_id=next(iter(api.requests())))
        assert closing(evicted).code == 1008
        assert [event["item_id"] for event in evicted.all("failed")] == [item]
        assert evicted.all("error")[0]["error"]["code"] == "evicted"
    with Socket(api.server) as drained:
        drained.say(silence(1))
        eventually(api.requests)
        api.server.run(api.server.gateway.drain(0))
        assert closing(drained).code == 1012
        assert not drained.all("error")
    assert refusal(api.server) == (503, "the server is shutting down")


@pytest.mark.slow
def test_an_hour_on_one_socket_does_not_grow_memory(speech_server):
    minute = raw(np.concatenate([clip_a(), noise(26), clip_b(), noise(27)]), "mulaw", 8000)

    def speak(minutes):
        for _ in range(minutes):
            for first in range(0, len(minute), 800):
                socket.send(APPEND, audio=encode(minute[first : first + 800]))
            assert all(socket.until("completed")["transcript"] for _ in "ab")
            socket.events.clear()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        with Socket(speech_server) as socket:
            socket.update(format={"type": "audio/pcmu"}, transcription={"language": "en"})
            early, late = speak(5), speak(55)
    finally:
        tracemalloc.stop()
    assert late - early < 2 << 20  # The hour's samples would take 230 MB.
