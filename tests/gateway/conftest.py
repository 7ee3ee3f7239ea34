import contextlib

import pytest

from slotstream.gateway.replicas.lease import ReplicaLease


@pytest.fixture(scope="session")
def reference_tokens(speech_server):
    from tests.support.calls import Api, tokens_of
    from tests.support.media import TEXT_A

    with Api(speech_server) as api:
        transcript = api.transcribe()
    assert transcript.text == TEXT_A
    return tokens_of(transcript)


@pytest.fixture
def check_sound(reference_tokens):
    """Every request has ended once, no slot is leased, and the tokens are what they were."""
    from tests.support.calls import tokens_of

    def check(api):
        stats = api.server.wait_idle()
        assert tokens_of(api.transcribe()) == reference_tokens
        own = next(g for g in stats.gateways if g.gateway == api.server.gateway.name)
        return dict(own.ended_requests)

    return check


@pytest.fixture
def serve(stack):
    """Starts a gateway for "tiny" with the given settings, and returns stubs for it."""
    from tests.support.calls import Api

    with contextlib.ExitStack() as started:

        def start(replicas=None, **settings):
            server = started.enter_context(stack.gateway(stack.models[:1], replicas, **settings))
            return started.enter_context(Api(server))

        yield start


@pytest.fixture
def wired(stack):
    from tests.support.calls import Wired

    with Wired(stack, "tiny-0") as wired:
        yield wired


@pytest.fixture
def redis_server():
    from tests.support.redis_server import RedisServer

    with RedisServer() as server:
        yield server


@pytest.fixture
def prompts(monkeypatch):
    """The prompt of every call to the decoder."""
    seen, decode = [], ReplicaLease.decode

    def spy(lease, prompt, *arguments, **keywords):
        seen.append(list(prompt))
        return decode(lease, prompt, *arguments, **keywords)

    monkeypatch.setattr(ReplicaLease, "decode", spy)
    return seen
