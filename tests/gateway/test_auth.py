"""Keys and TLS."""

import logging
import ssl
import subprocess
import urllib.request

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from model_runtime.config import StartupError
from slotstream.gateway.rpc import SERVICES
from slotstream_protos.v1.speech_pb2_grpc import SpeechStub
from tests.support import media
from tests.support.calls import fails, tokens_of, transcribe_request

KEYS = {"api_keys": ["key-of-ann", "key-of-bob"], "admin_key": "key-of-admin"}
METHODS = [f"/{s.full_name}/{method.name}" for s in SERVICES for method in s.methods]
REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"


def bearer(key):
    return [("authorization", f"Bearer {key}")] if key is not None else []


def status(api, method, key):
    """Of a call with one empty message."""
    call = api.channel.stream_stream(method)(iter([b""]), metadata=bearer(key))
    try:
        list(call)
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def test_every_call_without_the_right_key_is_refused(serve):
    api = serve(**KEYS)
    for method in [*METHODS, REFLECTION]:
        for key in None, "", "key-of-an", "KEY-OF-ANN":
            assert status(api, method, key) == "UNAUTHENTICATED", (method, key)
        denied = status(api, method, "key-of-ann") == "PERMISSION_DENIED"
        assert denied == ("Admin" in method), method
        assert status(api, method, "key-of-admin") in ("OK", "INVALID_ARGUMENT", "NOT_FOUND")
    health = health_pb2_grpc.HealthStub(api.channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING


@pytest.mark.parametrize(
    ("keys", "offered", "ordinary", "admin"),
    [
        ({}, "anything", "OK", "OK"),
        ({"admin_key": "a"}, None, "OK", "UNAUTHENTICATED"),
        ({"api_keys": ["k"]}, "k", "OK", "PERMISSION_DENIED"),
        ({"api_keys": ["k"]}, None, "UNAUTHENTICATED", "UNAUTHENTICATED"),
    ],
)
def test_admin_is_open_only_on_a_server_with_no_key_at_all(serve, keys, offered, ordinary, admin):
    api = serve(replicas=[], **keys)
    assert status(api, "/slotstream.v1.Models/ListModels", offered) == ordinary
    assert status(api, "/slotstream.v1.Admin/GetStats", offered) == admin


def test_cached_media_is_not_shared_between_keys_and_logs_hold_no_secret(
    serve, reference_tokens, caplog
):
    caplog.set_level(logging.DEBUG, "slotstream")
    api = serve(**KEYS)

    def hits_after(key):
        request = transcribe_request(request_id="traced")
        assert tokens_of(api.speech.Transcribe(request, metadata=bearer(key))) == reference_tokens
        return api.server.wait_idle().replicas[0].cache.reuse_hits

    first = hits_after("key-of-ann")
    assert [hits_after("key-of-bob"), hits_after("key-of-ann")] == [first, first + 1]
    with fails("UNAUTHENTICATED", "not valid"):
        hits_after("key-of-eve")
    assert caplog.text.count("request traced ended OK") == 3
    assert "key-of" not in caplog.text
    assert media.TEXT_A[:17] not in caplog.text


def test_the_port_for_other_gateways_is_closed_to_api_keys(serve, redis_server):
    api = serve(redis_url=redis_server.url, **KEYS)
    (record,) = api.server.run(api.server.running.directory.gateways())
    with grpc.insecure_channel(record.peer_address) as channel, fails("UNAUTHENTICATED"):
        channel.unary_unary("/slotstream.v1.Admin/GetStats")(b"", metadata=bearer("key-of-admin"))


@pytest.fixture
def tls(tmp_path):
    files = {"tls_cert": tmp_path / "cert.pem", "tls_key": tmp_path / "key.pem"}
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    return files


def test_tls_covers_both_ports(serve, tls, reference_tokens):
    api = serve(**tls)
    trusted = grpc.ssl_channel_credentials(tls["tls_cert"].read_bytes())
    with grpc.secure_channel(api.server.address, trusted) as channel:
        assert tokens_of(SpeechStub(channel).Transcribe(transcribe_request())) == reference_tokens
    context = ssl.create_default_context(cafile=tls["tls_cert"])
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    with opener.open(f"https://{api.server.http_address}/readyz") as response:
        assert response.status == 200
    with fails("UNAVAILABLE"):
        api.transcribe()


def test_a_certificate_in_place_of_its_key_is_named_at_start(serve, tls):
    with pytest.raises(StartupError, match="PEM certificate"):
        serve(replicas=[], tls_cert=tls["tls_cert"], tls_key=tls["tls_cert"])
