"""What the clients promise without a server."""

import inspect
import socket
import subprocess
import sys
from dataclasses import fields

import grpc
import pytest

from slotstream import AsyncClient, Client, SlotstreamError
from slotstream.client import options, reports, results
from slotstream.client.messages import read_event
from slotstream_protos.v1 import admin_pb2, events_pb2, models_pb2, speech_pb2, vision_pb2
from slotstream_protos.v1.decoding_pb2 import Decoding


@pytest.fixture
def absent():
    """A client of a port that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        with Client(f"127.0.0.1:{held.getsockname()[1]}") as client:
            yield client


def names(message):
    return set(message.DESCRIPTOR.fields_by_name)


def test_importing_the_client_loads_none_of_the_servers_libraries():
    heavy = {"torch", "ray", "numpy", "av", "fastapi", "pydantic", "transformers"}
    code = "import sys, slotstream; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "slotstream.client.blocking" in loaded
    assert heavy.isdisjoint(loaded)


def test_every_option_of_the_protos_is_a_keyword():
    def keywords(typed):
        return set(typed.__annotations__) - names(Decoding) - {"timeout"} | {"decoding"}

    assert set(options.DecodingOptions.__annotations__) == names(Decoding)
    assert keywords(options.TranscribeOptions) == names(speech_pb2.TranscribeOptions)
    assert keywords(options.CaptionOptions) ^ names(vision_pb2.CaptionOptions) == {
        "prompt",
        "prompts",
    }
    assert set(options.EvictOptions.__annotations__) == names(admin_pb2.EvictSlotsRequest)


def test_every_field_of_the_protos_reaches_its_dataclass():
    messages = vars(admin_pb2) | vars(events_pb2) | vars(models_pb2) | vars(speech_pb2)
    messages |= {"Eviction": admin_pb2.EvictSlotsResponse, "Caption": vision_pb2.CaptionResponse}
    kinds = [
        kind
        for module in (reports, results)
        for kind in vars(module).values()
        if hasattr(kind, "__dataclass_fields__")
    ]
    assert results.Segment in kinds
    for kind in kinds:
        assert {field.name for field in fields(kind)} == names(messages[kind.__name__])


def test_both_clients_have_the_same_calls():
    def calls(client):
        public = {name: call for name, call in vars(client).items() if name[0] != "_"}
        return {name: list(inspect.signature(call).parameters) for name, call in public.items()}

    assert calls(Client) == calls(AsyncClient)


def test_zero_is_sent_and_none_is_not():
    sent = options.transcribe_options({"temperature": 0, "seed": None, "vad": False, "track": 0})
    assert sent.decoding.HasField("temperature") and not sent.decoding.HasField("seed")
    assert sent.HasField("vad") and sent.HasField("track")


def test_a_lone_string_is_one_item_and_not_a_list_of_letters():
    sent = options.caption_options({"prompt": "a photo", "suppress_words": "arafed"})
    assert (sent.prompts, sent.decoding.suppress_words) == (["a photo"], ["arafed"])


def test_a_mistyped_keyword_is_a_type_error(absent):
    with pytest.raises(TypeError, match="langauge"):
        absent.transcribe(b"", langauge="en")


@pytest.mark.parametrize("option", [{"seed": -1}, {"task": "sing"}, {"prompt": "\udcff"}])
def test_a_value_that_cannot_be_sent_is_an_invalid_argument(absent, option):
    with pytest.raises(SlotstreamError) as refused:
        absent.transcribe(b"", **option)
    assert refused.value.code is grpc.StatusCode.INVALID_ARGUMENT


def test_an_absent_server_is_named_in_one_line(absent):
    said = r"^cannot reach .* 127.0.0.1:\d+: .*refused; is `slotstream serve` running there\?$"
    with pytest.raises(SlotstreamError, match=said) as no:
        absent.list_models()
    assert no.value.code is grpc.StatusCode.UNAVAILABLE


def test_a_url_is_refused_with_the_form_of_an_address():
    with pytest.raises(SlotstreamError, match="as HOST:PORT"):
        Client("http://127.0.0.1:50051")


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "[::1]"])
def test_a_host_without_a_port_has_the_default_one(host):
    with Client(host) as client:
        assert client._connection._address == f"{host}:50051"


def test_an_enum_value_of_a_later_server_reads_as_unknown():
    done = read_event(events_pb2.Event(done=events_pb2.Done(finish_reason=99)))
    assert done.finish_reason == "unknown"
