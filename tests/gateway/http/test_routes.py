"""The HTTP port as curl, a proxy or a browser meets it."""

import asyncio
import contextlib
import http.client
import json

import httpx
import numpy as np
import pytest
from websockets.sync.client import connect

from tests.support.calls import Api
from tests.support.media import PHOTO, SPEECH, audio_bytes, speech
from tests.support.stack import eventually

ROUTE = "/v1/audio/transcriptions"
HEAD = b'--cut\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
KEY = {"Authorization": "Bearer sesame"}


def web(server, **options):
    return httpx.Client(base_url=f"http://{server.http_address}", timeout=120, **options)


@contextlib.contextmanager
def upload(server, headers):
    """A request whose headers have been sent, and none of its body."""
    with contextlib.closing(http.client.HTTPConnection(server.http_address, timeout=30)) as call:
        call.putrequest("POST", ROUTE)
        for header in {"Content-Type": "multipart/form-data; boundary=cut", **headers}.items():
            call.putheader(*header)
        call.endheaders()
        yield call


def status_without_a_body(server, headers):
    with upload(server, headers) as call:
        return call.getresponse().status


@pytest.fixture(scope="module")
def strict(stack):
    limits = {"max_upload_bytes": 1 << 20, "max_requests": 1}
    with stack.gateway(stack.models[:1], api_keys=["sesame"], admin_key="root", **limits) as server:
        yield server


def test_captions_come_as_json_text_or_events(server, client):
    def caption(**fields):
        fields = {"prompt": ["a photograph of", "this is"], "max_new_tokens": 5, **fields}
        files = {"file": PHOTO.read_bytes()}
        return web(server).post("/v1/images/captions", data=fields, files=files)

    expected = client.caption(PHOTO, prompt=["a photograph of", "this is"], max_new_tokens=5)
    texts = [segment.text for segment in expected.captions]
    assert caption().json()["captions"] == texts
    assert caption(response_format="text").text.splitlines() == texts
    frames = caption(stream="true").text.split("\n\n")[:-1]
    events = [json.loads(frame.removeprefix("data: ")) for frame in frames]
    assert [events[at]["type"] for at in (0, 1, -1)] == ["started", "delta", "done"]
    assert sorted(event["text"] for event in events if event["type"] == "segment") == texts


def test_fields_may_follow_the_file_and_an_unknown_one_is_named_in_a_header(speech_server):
    parts = [
        ("file", SPEECH.read_bytes()),
        ("response_format", (None, "vtt")),
        ("vad_filtér", (None, "true")),
        ("request_id", (None, "mine")),
    ]
    answer = web(speech_server).post(ROUTE, files=parts)
    assert answer.text.startswith("WEBVTT\n\n") and answer.headers["x-request-id"] == "mine"
    assert "'vad_filt%C3%A9r' is unknown" in answer.headers["x-slotstream-warning"]


@pytest.mark.parametrize(
    "request_",
    [
        {"json": {"file": "talk.mp3"}},
        {"files": {"file": (None, "talk.mp3")}},
        {"files": [("file", b"a"), ("file", b"b")]},
        {"content": b"nonsense", "headers": {"Content-Type": "multipart/form-data; boundary=x"}},
    ],
)
def test_a_body_that_is_not_one_file_is_a_bad_request(speech_server, request_):
    answer = web(speech_server).post(ROUTE, **request_)
    assert (answer.status_code, answer.json()["error"]["type"]) == (400, "invalid_request_error")


def test_the_key_the_size_and_the_queue_are_checked_before_the_body_is_read(strict):
    small = {"Content-Length": 1000}
    assert status_without_a_body(strict, small) == 401
    assert status_without_a_body(strict, {"Content-Length": 1 << 40, **KEY}) == 413

    def status():
        return web(strict, headers=KEY).post(ROUTE, files={"other": b""}).status_code

    with upload(strict, small | KEY | {"Expect": "100-continue"}) as held:
        assert b"100 Continue" in held.sock.recv(100)
        assert status_without_a_body(strict, small | KEY) == 429
    eventually(lambda: status() == 400)


def test_a_body_of_unknown_length_is_refused_as_it_passes_the_limit(strict):
    with upload(strict, {"Transfer-Encoding": "chunked", **KEY}) as call:
        chunk = HEAD + bytes(2 << 20)
        call.send(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        assert call.getresponse().status == 413


def test_a_stalled_upload_is_ended(stack):
    with stack.gateway(stack.models[:1], upload_timeout=0.1) as server:
        assert status_without_a_body(server, {"Content-Length": 1000}) == 504


@pytest.mark.parametrize("stream", [b"false", b"true"])
def test_a_disconnect_cancels_the_request(stack, stream, caplog):
    field = b'\r\n--cut\r\nContent-Disposition: form-data; name="stream"\r\n\r\n' + stream
    body = HEAD + audio_bytes(np.tile(speech(), 60)) + field + b"\r\n--cut--\r\n"
    with stack.gateway(stack.models[:1]) as server:
        with upload(server, {"Content-Length": len(body)}) as call:
            call.send(body)
            eventually(lambda: server.stats().gateways[0].running_requests)
            if stream == b"true":
                call.getresponse().close()
        assert dict(server.wait_idle().gateways[0].ended_requests) == {"CANCELLED": 1}
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


def test_probes_and_metrics_need_no_key(strict, stack):
    assert web(strict).get("/readyz").status_code == 200
    assert "# TYPE slotstream_" in web(strict).get("/metrics").text
    with stack.gateway(stack.models[:1], replicas=[]) as warming:
        statuses = [web(warming).get(path).status_code for path in ("/healthz", "/readyz")]
    assert statuses == [200, 503]


@pytest.mark.parametrize("path", ["/docs", "/redoc", "/static/..%2Fpage.py"])
def test_nothing_else_is_served(speech_server, path):
    answer = web(speech_server).get(path)
    assert (answer.status_code, answer.json()["error"]["message"]) == (404, "Not Found")


def test_the_pages_routes_need_their_keys(strict):
    def statuses(key):
        client = web(strict, headers={"Authorization": f"Bearer {key}"})
        return client.get("/page/cache").status_code, client.post("/page/evict").status_code

    assert [statuses(key) for key in ("no", "sesame", "root")] == [(s, s) for s in (401, 403, 200)]
    assert web(strict).post("/page/transcribe").status_code == 401
    before = strict.wait_idle().gateways[0].rejected_requests["UNAUTHENTICATED"]
    assert first_live_event(strict, key="no")["error"]["code"] == "invalid_api_key"
    assert strict.wait_idle().gateways[0].rejected_requests["UNAUTHENTICATED"] == before + 1
    assert first_live_event(strict, key="sesame")["type"] == "started"
    assert strict.wait_idle().gateways[0].ended_requests["CANCELLED"] == 1


def first_live_event(server, key="", origin=None):
    with connect(f"ws://{server.http_address}/page/live", origin=origin) as socket:
        socket.send(json.dumps({"key": key, "sample_rate": 48_000}))
        return json.loads(socket.recv())


def test_another_sites_page_cannot_drive_a_server_without_keys(speech_server):
    def evict(**headers):
        return web(speech_server).post("/page/evict", headers=headers).status_code

    assert evict(Origin=f"http://{speech_server.http_address}") == 200
    assert evict(Origin="http://site.example") == 403
    assert evict(Origin="http://127.0.0.1:1") == 403
    assert evict(Origin="null") == 403
    # The site has pointed its own name at this machine.
    assert evict(Origin="http://site.example", Host="site.example") == 403
    assert web(speech_server).post(ROUTE, headers={"Origin": "null"}).status_code == 403
    assert "other sites" in first_live_event(speech_server, origin="null")["error"]["message"]


def test_an_upload_can_be_evicted_and_is_waited_for_by_a_drain(stack):
    body = HEAD + SPEECH.read_bytes() + b"\r\n--cut--\r\n"
    with stack.gateway(stack.models[:1]) as server, Api(server) as api:
        with upload(server, {"Content-Length": len(body)}) as call:
            call.send(body[:1000])
            (request_id,) = eventually(api.requests)
            api.evict(request_id=request_id)
            assert call.getresponse().status == 409
        with upload(server, {"Content-Length": len(body)}) as call:
            eventually(api.requests)
            drained = asyncio.run_coroutine_threadsafe(server.running.drain(), server.loop)
            eventually(lambda: not server.gateway.ready)
            assert "shutting down" in first_live_event(server)["error"]["message"]
            assert not drained.done()
            call.send(body)
            assert "morning train" in json.load(call.getresponse())["text"]
            drained.result()


def test_readiness_can_be_asked_of_one_model_or_of_any(stack):
    def statuses(*names):
        return [web(server).get("/readyz", params={"model": name}).status_code for name in names]

    with stack.gateway(replicas=[]) as server:
        assert statuses("*", "tiny") == [503, 503]
        server.publish([stack.replica(stack.models[0]).record])
        eventually(lambda: statuses("tiny") == [200])
        assert statuses("*", "whisper-1", "blip", "", "huge") == [200, 200, 503, 503, 404]
        server.run(server.running.drain())
        assert statuses("*", "tiny") == [503, 503]
