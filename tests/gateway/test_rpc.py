"""The public services as a client in any language meets them."""

import asyncio
import socket

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from model_runtime.config import StartupError
from slotstream.gateway import core
from slotstream.gateway.ports import HttpServer
from slotstream.gateway.requests.uploads import MAX_MESSAGE_BYTES
from slotstream.gateway.server import RunningGateway, start_gateway
from slotstream.settings import Settings
from slotstream_protos.v1 import models_pb2, speech_pb2, vision_pb2
from tests.support import media
from tests.support.calls import Api, Upload, clip, fails, tokens_of
from tests.support.stack import DEFAULTS, TINY, eventually


@pytest.fixture
def api(speech_server):
    with Api(speech_server) as api:
        yield api


def health(api, service=""):
    stub = health_pb2_grpc.HealthStub(api.channel)
    status = stub.Check(health_pb2.HealthCheckRequest(service=service)).status
    return health_pb2.HealthCheckResponse.ServingStatus.Name(status)


def test_all_three_speech_calls_give_the_same_tokens(api, reference_tokens):
    events = list(api.stream(request_id="mine"))
    assert (events[0].started.request_id, events[0].started.model) == ("mine", "tiny")
    assert events[-1].HasField("done")
    assert [token for event in events for token in event.segment.tokens] == reference_tokens
    upload = Upload(api, size=len(clip()))
    upload.send(clip()[:1001])
    assert upload.finish(clip()[1001:]) == reference_tokens


def test_all_three_vision_calls_give_the_same_caption(server):
    image, options = media.PHOTO.read_bytes(), {"decoding": {"max_new_tokens": 3}}
    request = vision_pb2.CaptionRequest(image=image, options=options)
    parts = [{"config": {"options": options}}, {"chunk": image[:999]}, {"chunk": image[999:]}]
    with Api(server) as api:
        whole = api.vision.Caption(request)
        chunked = api.vision.StreamingCaption(
            vision_pb2.StreamingCaptionRequest(**p) for p in parts
        )
        for events in chunked, api.vision.CaptionStream(request):
            assert [event.segment.text for event in events if event.segment.text] == [whole.text]
        with fails("INVALID_ARGUMENT", "blip is a vision model"):
            api.transcribe(model="blip")
    assert (whole.model, len(whole.captions[0].tokens)) == ("blip", 3)


def test_more_beams_than_the_pool_holds_are_refused_at_once(server):
    request = vision_pb2.CaptionRequest(options={"decoding": {"num_beams": 13}})
    with Api(server) as api, fails("INVALID_ARGUMENT", "from 1 to 12 for blip"):
        next(api.vision.CaptionStream(request))


def test_a_file_of_the_stated_size_fits_in_one_message(api, reference_tokens):
    def padded(size):
        padding = size - len(clip()) - 8
        return clip() + b"JUNK" + padding.to_bytes(4, "little") + bytes(padding)

    assert tokens_of(api.transcribe(padded(MAX_MESSAGE_BYTES))) == reference_tokens
    with fails("RESOURCE_EXHAUSTED", "larger than max"):
        api.transcribe(padded(MAX_MESSAGE_BYTES + (1 << 20)))


def test_models_are_listed_with_their_names_and_limits(api):
    (model,) = api.models.ListModels(models_pb2.ListModelsRequest()).models
    assert (model.name, model.kind, model.is_default) == ("tiny", "speech", True)
    assert model.aliases[:3] == ["openai/whisper-tiny", "whisper-1", "gpt-transcribe"]
    assert (model.limits.max_beams, model.limits.max_tokens, model.ready_replicas) == (16, 448, 1)
    assert "translate" in model.abilities
    assert len(model.languages) == 99
    assert api.transcribe(model="whisper-1").model == "tiny"


def test_each_mistake_gets_one_line_and_the_server_goes_on(serve, check_sound):
    api = serve()
    with fails("INVALID_ARGUMENT"):
        api.transcribe(b"This is not a recording.")
    with fails("NOT_FOUND", "served: tiny"):
        api.transcribe(model="大\n" * 10_000)
    with fails("NOT_FOUND", "no vision model"):
        api.vision.Caption(vision_pb2.CaptionRequest(image=b"x"))
    with fails("INVALID_ARGUMENT", "num_beams must be from 1 to 16"):
        api.transcribe(decoding={"num_beams": 17})
    with fails("INVALID_ARGUMENT", "request id"):
        api.transcribe(request_id="a\nforged log line")
    with fails("INVALID_ARGUMENT", "options are longer"):
        api.transcribe(prompt="word " * 100_000)
    with fails("INVALID_ARGUMENT", "not a TranscribeRequest"):
        api.channel.unary_unary("/slotstream.v1.Speech/Transcribe")(b"\xff\xff")
    assert check_sound(api) == {"INVALID_ARGUMENT": 1}


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([], "no message"),
        ([{"chunk": b"x"}], "must be a config"),
        ([{"config": {}}], "file or live"),
        ([{"config": {"file": {}}}] * 2, "only the first"),
        ([{"config": {"file": {"size_bytes": 5}}}, {"chunk": b"1234"}], "after 4 of the 5 bytes"),
        ([{"config": {"file": {"size_bytes": 3}}}, {"chunk": b"1234"}], "longer than the 3 bytes"),
    ],
)
def test_a_malformed_stream_is_refused(api, messages, words):
    messages = (speech_pb2.StreamingTranscribeRequest(**message) for message in messages)
    with fails("INVALID_ARGUMENT", words):
        list(api.speech.StreamingTranscribe(messages))


def test_a_bug_of_ours_ends_one_request_and_shows_only_in_the_log(
    serve, check_sound, monkeypatch, caplog
):
    async def broken(*_):
        raise ExceptionGroup("several", [ZeroDivisionError("a private detail")])
        yield

    api = serve()
    with monkeypatch.context() as patch, fails("INTERNAL", "request unlucky failed inside"):
        patch.setattr(core, "transcribe_file", broken)
        api.transcribe(request_id="unlucky")
    assert "a private detail" in caplog.text
    assert check_sound(api) == {"INTERNAL": 1}


@pytest.mark.parametrize("part", ["http", "health"])
async def test_a_gateway_whose_background_task_fails_says_so(part, monkeypatch, caplog):
    async def fail(*_):
        raise OSError("out of order")

    targets = {"http": (HttpServer, "serve"), "health": (RunningGateway, "_keep_reporting")}
    monkeypatch.setattr(*targets[part], fail)
    running = await start_gateway(Settings(models=[TINY], **DEFAULTS), "token")
    try:
        assert "out of order" in await asyncio.wait_for(running.broken, 30)
        assert "out of order" in caplog.text
    finally:
        await running.stop()


def test_health_is_serving_only_while_a_replica_is_ready(stack, serve):
    api = serve(replicas=[])
    assert (health(api), health(api, "slotstream.v1.Speech")) == ("NOT_SERVING",) * 2
    with fails("UNAVAILABLE", "warming up"):
        api.transcribe()
    api.server.publish([stack.replica(stack.models[0]).record])
    eventually(lambda: health(api) == health(api, "slotstream.v1.Speech") == "SERVING")
    api.server.publish([])
    eventually(lambda: health(api) == "NOT_SERVING")


def test_reflection_describes_the_public_services_only(api):
    reflected = ProtoReflectionDescriptorDatabase(api.channel)
    public = {f"slotstream.v1.{name}" for name in ("Speech", "Vision", "Models", "Admin")}
    assert set(reflected.get_services()) == {*public, "grpc.health.v1.Health"}
    file = reflected.FindFileContainingSymbol("slotstream.v1.Speech")
    assert not file.service[0].method[0].client_streaming


@pytest.mark.parametrize("setting", ["port", "http_port"])
def test_a_port_in_use_gives_one_line(serve, setting, capfd):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        flag = setting.replace("_", "-")
        with pytest.raises(StartupError, match=f"{port}: address already in use.* --{flag} "):
            serve(replicas=[], **{setting: port})
    assert capfd.readouterr().err == ""
