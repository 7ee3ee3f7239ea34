"""Calls a gateway through the generated stubs, and brings requests to a chosen stage."""

import contextlib
import dataclasses
import functools
import queue

import grpc
import pytest

from slotstream_protos.internal import cache_pb2, cache_pb2_grpc
from slotstream_protos.transport import token_metadata
from slotstream_protos.v1 import admin_pb2, speech_pb2
from slotstream_protos.v1.admin_pb2_grpc import AdminStub
from slotstream_protos.v1.models_pb2_grpc import ModelsStub
from slotstream_protos.v1.speech_pb2_grpc import SpeechStub
from slotstream_protos.v1.vision_pb2_grpc import VisionStub
from tests.support import media
from tests.support.stack import eventually
from tests.support.wire import Wire

STAGES = ["uploading", "reading", "queued", "encoding", "decoding"]
# Keeps the decoder busy for a second or more.
ENDLESS = {"timestamps": False, "fallback": False, "decoding": {"min_new_tokens": 440}}


@functools.cache
def clip(variant=0):
    """The sample's first sentence. Variants sound alike, and are different media to the cache."""
    return media.audio_bytes(media.clip_a() * (1 - variant / 1000))


def transcribe_request(audio=None, **options):
    audio = clip() if audio is None else audio
    return speech_pb2.TranscribeRequest(audio=audio, options={"language": "en", **options})


def tokens_of(transcript):
    return [token for segment in transcript.segments for token in segment.tokens]


@contextlib.contextmanager
def fails(code, words=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert (caught.value.code().name, words in caught.value.details()) == (code, True), caught.value
    assert "\n" not in caught.value.details()


class Api:
    def __init__(self, server, options=()):
        self.server = server
        self.channel = grpc.insecure_channel(server.address, options=options)
        self.speech, self.vision = SpeechStub(self.channel), VisionStub(self.channel)
        self.admin, self.models = AdminStub(self.channel), ModelsStub(self.channel)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def transcribe(self, audio=None, **options):
        return self.speech.Transcribe(transcribe_request(audio, **options))

    def stream(self, audio=None, timeout=None, **options):
        return self.speech.TranscribeStream(transcribe_request(audio, **options), timeout=timeout)

    def slots(self, **query):
        return list(self.admin.ListSlots(admin_pb2.ListSlotsRequest(**query)).slots)

    def requests(self, **query):
        listed = self.admin.ListRequests(admin_pb2.ListRequestsRequest(**query))
        return {request.request_id: request for request in listed.requests}

    def evict(self, **selectors):
        return self.admin.EvictSlots(admin_pb2.EvictSlotsRequest(**selectors))

    def stats(self):
        return self.admin.GetStats(admin_pb2.GetStatsRequest())

    def wait_for_state(self, request_id, state):
        eventually(lambda: getattr(self.requests().get(request_id), "state", None) == state)


class Upload:
    """A StreamingTranscribe call whose chunks the test sends one by one."""

    def __init__(self, api, timeout=None, size=None, live=False, **options):
        self._messages = queue.SimpleQueue()
        mode = {"live": {}} if live else {"file": {"size_bytes": size}}
        config = {"options": {"language": "en", **options}, **mode}
        self._messages.put(speech_pb2.StreamingTranscribeRequest(config=config))
        self.call = api.speech.StreamingTranscribe(iter(self._messages.get, None), timeout=timeout)
        self.call.add_done_callback(lambda _: self.close())

    def send(self, chunk):
        self._messages.put(speech_pb2.StreamingTranscribeRequest(chunk=chunk))

    def close(self):
        self._messages.put(None)

    def finish(self, audio):
        """Sends the rest, and returns the tokens of the transcript."""
        self.send(audio)
        self.close()
        return [token for event in self.call for token in event.segment.tokens]


@contextlib.contextmanager
def holding_slots(stack, replica, sequences, request_id="holder"):
    """Leases self slots straight from the daemon, as a gateway that then hung would."""
    with grpc.insecure_channel(replica.record.cache_address) as channel:
        wanted = cache_pb2.LeaseRequest(request_id=request_id, sequences=sequences)
        call = cache_pb2_grpc.CacheStub(channel).Lease(wanted, metadata=token_metadata(stack.token))
        next(call)
        yield call


class Wired:
    """The stack's first replica, under any name, with a wire in front of each service."""

    def __init__(self, stack, name):
        self.replica = stack.replica(stack.models[0])
        real = self.replica.record
        self.cache = Wire(stack, real.cache_address)
        self.encoder = Wire(stack, real.encoder_address)
        self.decoder = Wire(stack, real.decoder_address)
        self.record = dataclasses.replace(
            real,
            replica=name,
            cache_address=self.cache.address,
            encoder_address=self.encoder.address,
            decoder_address=self.decoder.address,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cut()

    def cut(self):
        for wire in self.cache, self.encoder, self.decoder:
            wire.cut()


@contextlib.contextmanager
def held_at(stage, stack, wired, api, request_id, timeout=None):
    """A call whose request stays at the stage until the block ends."""
    api.evict(idle=True)
    with contextlib.ExitStack() as undo:
        if stage in ("uploading", "reading"):
            upload = Upload(api, timeout, live=stage == "reading", request_id=request_id)
            upload.send(bytes(3200))
            call = upload.call
        else:
            if stage == "queued":
                undo.enter_context(holding_slots(stack, wired.replica, stack.models[0].self_slots))
            else:
                wire = wired.encoder if stage == "encoding" else wired.decoder
                wire.pause()
                undo.callback(wire.resume)
            call = api.stream(timeout=timeout, request_id=request_id)
        api.wait_for_state(request_id, stage)
        yield call
