import asyncio
import contextlib
import signal

import pytest
import redis

from model_runtime.config import StartupError
from slotstream.gateway.cluster.directory import GatewayRecord, ReplicaRecord, open_directory
from tests.support.redis_server import PASSWORD

FIRST = ReplicaRecord("tiny-0", "tiny", "h:1", "h:2", "h:3", ready=True, restarts=2)
SECOND = ReplicaRecord("模型-1", "模型")
GATEWAY = GatewayRecord("gateway-0", "h:4", {"tiny-0": 3}, frozenset({"a", "b"}))


@pytest.fixture(params=["memory", "redis"])
async def directory(request):
    url = request.getfixturevalue("redis_server").url if request.param == "redis" else None
    directory = open_directory(url, "token")
    await directory.check()
    yield directory
    await directory.close()


@contextlib.asynccontextmanager
async def opened(url, token="token"):
    directory = open_directory(url, token)
    try:
        yield directory
    finally:
        await directory.close()


async def test_knowing_nothing_differs_from_knowing_of_no_replica(directory):
    assert await directory.replicas() is None
    await directory.publish([])
    assert await directory.replicas() == []


async def test_publishing_replaces_the_whole_list(directory):
    await directory.publish([FIRST, SECOND])
    assert await directory.replicas() == [FIRST, SECOND]
    await directory.publish([SECOND])
    assert await directory.replicas() == [SECOND]


async def test_a_gateway_is_listed_once_until_it_withdraws(directory):
    await directory.announce(GatewayRecord(GATEWAY.gateway, "earlier:1"))
    await directory.announce(GATEWAY)
    assert await directory.gateways() == [GATEWAY]
    await directory.withdraw(GATEWAY.gateway)
    assert await directory.gateways() == []


async def test_a_gateway_that_falls_silent_is_forgotten(directory):
    await directory.announce(GATEWAY)
    await directory.announce(GatewayRecord("silent", "h:5"), seconds=0.01)
    await asyncio.sleep(0.05)
    assert await directory.gateways() == [GATEWAY]


async def test_calls_do_not_fail_while_redis_is_away(redis_server, caplog):
    async with opened(redis_server.url) as directory:
        await directory.publish([FIRST])
        redis_server.stop()
        await directory.publish([SECOND])
        await directory.announce(GATEWAY)
        assert (await directory.replicas(), await directory.gateways()) == (None, None)
        assert caplog.text.count("Redis is away") == 1
        redis_server.start()
        assert await directory.replicas() is None
        await directory.publish([SECOND])
        assert await directory.replicas() == [SECOND]


async def test_a_frozen_redis_does_not_hold_a_call_for_ever(redis_server):
    async with opened(redis_server.url) as directory:
        await directory.publish([FIRST])
        redis_server.process.send_signal(signal.SIGSTOP)
        assert await directory.replicas() is None


async def test_a_wrong_password_is_named_but_not_shown(redis_server):
    async with opened(redis_server.url.replace(PASSWORD, "s3cret")) as directory:
        with pytest.raises(StartupError, match="password") as caught:
            await directory.check()
    assert "s3cret" not in str(caught.value)


async def test_two_services_share_a_database_without_seeing_each_other(redis_server):
    async with opened(redis_server.url, "ours") as ours, opened(redis_server.url) as theirs:
        await ours.publish([FIRST])
        await ours.announce(GATEWAY)
        await theirs.publish([SECOND])
        assert await theirs.gateways() == []
        await theirs.withdraw(GATEWAY.gateway)
        assert (await ours.replicas(), await ours.gateways()) == ([FIRST], [GATEWAY])


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("ACL SETUSER default -@write", "permissions"),
        ("ACL SETUSER default -multi", "MULTI"),
        ("CONFIG SET maxmemory 1", "maxmemory"),
        ("REPLICAOF 127.0.0.1 {port}", "read only"),
    ],
)
async def test_a_redis_that_answers_but_cannot_be_written_fails_the_check(
    redis_server, command, cause
):
    with redis.Redis.from_url(redis_server.url) as connection:
        connection.execute_command(*command.format(port=redis_server.url.split(":")[-1]).split())
    async with opened(redis_server.url) as directory:
        with pytest.raises(StartupError, match=f"cannot use Redis: .*{cause}"):
            await directory.check()
