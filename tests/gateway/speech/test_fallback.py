"""Windows that fail a quality check, through gRPC on whisper-tiny."""

import pytest

from slotstream import Client, Retract, Segment
from slotstream.gateway.replicas.lease import ReplicaLease
from slotstream_protos.internal.decoder_pb2 import SamplingParams
from tests.support.media import RATE, clip_a
from tests.support.speech import A, encode, final_text, of_type, plain, tiny, wav
from tests.support.stack import TINY, Stack


@pytest.fixture
def greedy_loops(monkeypatch):
    """Drives the decoder in a circle at temperature 0, with a penalty that rewards repeats."""
    decode = ReplicaLease.decode

    def looping(lease, prompt, params, **keywords):
        loop = SamplingParams(
            repetition_penalty=0.1, min_new_tokens=40, max_new_tokens=40, timestamps=True
        )
        loop.allowed_tokens.extend([tiny().spec.timestamps.first, *encode(" The morning train")])
        return decode(lease, prompt, params if params.temperature else loop, **keywords)

    monkeypatch.setattr(ReplicaLease, "decode", looping)


def test_fallback_mends_a_loop_with_one_encoder_pass(stack, greedy_loops):
    with stack.gateway([TINY], reuse=False) as server, Client(server.address) as client:
        looped = client.transcribe(wav(clip_a()), fallback=False, language="en")
        assert looped.segments[0].compression_ratio > 2.4
        assert looped.warnings

        before = server.stats().replicas[0].encoder.windows
        events = list(client.transcribe_stream(wav(clip_a()), language="en"))
        assert plain(final_text(events)) == A
        assert {retract.reason for retract in of_type(events, Retract)} == {"fallback"}
        assert of_type(events, Segment)[0].temperature > 0
        stats = server.wait_idle()
        assert stats.replicas[0].encoder.windows == before + 1
        assert stats.gateways[0].fallbacks == 1


def test_when_no_temperature_passes_the_best_text_is_kept_with_a_warning(speech_client, counted):
    options = {"language": "en", "logprob_threshold": 0, "num_beams": 2}
    events = list(speech_client.transcribe_stream(wav(clip_a()), **options))
    assert plain(final_text(events)) == A
    assert [retract.reason for retract in of_type(events, Retract)][:5] == ["fallback"] * 5
    assert "unsure" in events[-1].warnings[0]
    assert counted() == (1, 1)


@pytest.fixture(scope="module")
def with_tail():
    """Transcribes, and gives the events, the windows encoded and how many read the cached tail."""

    def transcribe(clip, **options):
        before = server.stats().replicas[0].encoder
        events = list(client.transcribe_stream(wav(clip), language="en", **options))
        after = server.wait_idle().replicas[0].encoder
        return events, after.windows - before.windows, after.tail_windows - before.tail_windows

    with (
        Stack(TINY, precision="int8", cached_tail=True, reuse=False) as stack,
        stack.gateway() as server,
        Client(server.address) as client,
    ):
        yield transcribe


def test_a_window_with_a_cached_tail_is_encoded_in_full_before_it_is_warmed(with_tail):
    events, *windows = with_tail(clip_a(), logprob_threshold=0)
    assert plain(final_text(events)) == A
    assert [retract.reason for retract in of_type(events, Retract)][:6] == ["fallback"] * 6
    assert windows == [2, 1]


@pytest.mark.parametrize("vad", [True, False])
def test_more_text_than_the_speech_can_hold_is_not_trusted_to_the_cached_tail(with_tail, vad):
    unchecked = {"logprob_threshold": -100, "compression_ratio_threshold": 100, "vad": vad}
    assert with_tail(clip_a(), **unchecked)[1:] == (1, 1)
    words = clip_a()[:RATE]
    assert with_tail(words, **unchecked)[1:] == (1, 1)
    assert with_tail(words, min_new_tokens=40, timestamps=False, **unchecked)[1:] == (2, 1)


def test_beams_report_the_log_probabilities_that_greedy_search_does(speech_client):
    greedy, beams = (
        speech_client.transcribe(wav(clip_a()), language="en", num_beams=count).segments[0]
        for count in (1, 3)
    )
    assert beams.tokens == greedy.tokens
    assert beams.logprobs == pytest.approx(greedy.logprobs, abs=1e-3)
    assert beams.avg_logprob > greedy.avg_logprob - 0.01
