"""The directory of a cluster, in Redis."""

import contextlib
import hashlib
import logging
from collections.abc import Iterator, Sequence

from pydantic import TypeAdapter
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from model_runtime.config import StartupError
from slotstream.gateway.cluster.directory import GATEWAY_SECONDS, GatewayRecord, ReplicaRecord

log = logging.getLogger(__name__)

# Each start has new keys, so those of a service that has stopped must go by themselves.
_KEY_SECONDS = 3600
_REPLICAS = TypeAdapter(list[ReplicaRecord])
_GATEWAY = TypeAdapter(GatewayRecord)


class RedisDirectory:
    def __init__(self, url: str, token: str) -> None:
        prefix = f"slotstream:{hashlib.sha256(token.encode()).hexdigest()[:16]}"
        self._replicas_key = f"{prefix}:replicas"
        self._names_key = f"{prefix}:gateways"
        self._gateway_key = f"{prefix}:gateway:"
        try:
            self._redis = Redis.from_url(
                url,
                decode_responses=True,
                socket_timeout=2,
                socket_connect_timeout=2,
                # Once, for a connection that a restart has closed. The next round does the rest.
                retry=Retry(NoBackoff(), 1),
            )
        except ValueError:
            # The error may quote the password.
            raise StartupError("redis_url is not like redis://[:PASSWORD@]HOST:PORT") from None
        self._away = self._checking = False

    async def check(self) -> None:
        """Runs every command that the service does: a read-only or full Redis still answers."""
        self._checking = True
        try:
            await self.publish([])
            await self.replicas()
            await self.announce(GatewayRecord("check", ""))
            await self.withdraw("check")
            await self.gateways()
            await self._redis.delete(self._replicas_key)
        except (RedisError, OSError) as error:
            raise StartupError(f"cannot use Redis: {error}") from error
        finally:
            self._checking = False

    async def publish(self, records: Sequence[ReplicaRecord]) -> None:
        with self._if_reachable():
            await self._redis.set(
                self._replicas_key, _REPLICAS.dump_json(list(records)), ex=_KEY_SECONDS
            )

    async def replicas(self) -> list[ReplicaRecord] | None:
        with self._if_reachable():
            if saved := await self._redis.get(self._replicas_key):
                return _REPLICAS.validate_json(saved)
        return None

    async def announce(self, record: GatewayRecord, seconds: float = GATEWAY_SECONDS) -> None:
        key, lifetime = self._gateway_key + record.gateway, round(seconds * 1000)
        with self._if_reachable():
            async with self._redis.pipeline() as commands:
                commands.set(key, _GATEWAY.dump_json(record), px=lifetime)
                commands.sadd(self._names_key, key)
                commands.expire(self._names_key, _KEY_SECONDS)
                await commands.execute()

    async def withdraw(self, gateway: str) -> None:
        with self._if_reachable():
            await self._redis.delete(self._gateway_key + gateway)

    async def gateways(self) -> list[GatewayRecord] | None:
        with self._if_reachable():
            keys = list(await self._redis.smembers(self._names_key))
            saved = await self._redis.mget(keys) if keys else []
            if expired := [key for key, value in zip(keys, saved, strict=True) if value is None]:
                await self._redis.srem(self._names_key, *expired)
            return [_GATEWAY.validate_json(value) for value in saved if value is not None]
        return None

    async def close(self) -> None:
        await self._redis.aclose()

    @contextlib.contextmanager
    def _if_reachable(self) -> Iterator[None]:
        try:
            yield
        except (RedisError, OSError) as error:
            if self._checking:
                raise
            if not self._away:
                log.warning("Redis is away; going on with what was last read from it: %s", error)
            self._away = True
        else:
            if self._away:
                log.info("Redis is back")
            self._away = False
