"""The real services, on the thread executor, and gateways, in a background thread's loop."""

import asyncio
import contextlib
import itertools
import secrets
import threading
import time

from slotstream.gateway.cluster.directory import ReplicaRecord
from slotstream.gateway.server import start_gateway
from slotstream.launcher.executors.thread import ThreadExecutor
from slotstream.launcher.plan import PlacementPlan, PlannedReplica
from slotstream.launcher.workers import ROLES
from slotstream.settings import ModelEntry, Settings
from slotstream_protos.v1.admin_pb2 import GetStatsRequest

TINY = ModelEntry(name="tiny", source="openai/whisper-tiny", slots=8, self_slots=16)
BLIP = ModelEntry(
    name="blip", source="Salesforce/blip-image-captioning-large", slots=4, self_slots=12
)
HOST = "127.0.0.1"
DEFAULTS = {"port": 0, "http_port": 0, "device": "cpu", "precision": "float32", "compile": False}


def eventually(check, seconds=30):
    """Polls until `check` returns something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"still {result!r} after {seconds} s"
        time.sleep(0.02)
    return result


class Stack:
    """Starts a model's replica when a gateway first needs it. Use it as a context manager."""

    def __init__(self, *models, **settings):
        self.models = models
        self.token = secrets.token_hex()
        self.loop = asyncio.new_event_loop()
        self._settings = DEFAULTS | settings
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        self._replicas = {}
        self._names = (f"gateway-{number}" for number in itertools.count())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for replica in self._replicas.values():
            replica.stop()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()

    def run(self, coroutine):
        """Runs it in the stack's loop, and waits for its result."""
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    def replica(self, model, number=0):
        name = f"{model.name}-{number}"
        if name not in self._replicas or self._replicas[name].stopped:
            config = Settings(**self._settings).replica_config(model)
            self._replicas[name] = Replica(self, name, config)
        return self._replicas[name]

    @contextlib.contextmanager
    def gateway(self, models=None, replicas=None, **settings):
        """A ready gateway over the stack's replicas. With `replicas=[]` it stays unready."""
        models = models or self.models
        if replicas is None:
            replicas = [self.replica(model) for model in models]
        settings = Settings(models=models, **(self._settings | settings))
        server = Server(self, self.run(start_gateway(settings, self.token, next(self._names))))
        try:
            if replicas:
                server.publish([replica.record for replica in replicas])
                self.run(asyncio.wait_for(server.running.wait_ready(), 60))
            yield server
        finally:
            self.run(server.running.stop())


class Replica:
    """Unsupervised, so that what a test breaks stays broken."""

    def __init__(self, stack, name, config):
        self._stack = stack
        self._workers = contextlib.AsyncExitStack()
        self.stopped = False
        addresses = stack.run(self._start(PlannedReplica(name, config, bundle=0)))
        self.record = ReplicaRecord(name, config.name, *addresses, ready=True)

    async def _start(self, planned):
        executor = ThreadExecutor(PlacementPlan((planned,), {}), HOST)
        place, addresses = await executor.locate(planned), []
        for role in ROLES:
            spawned = executor.spawn(role, planned.name, role.role, place)
            worker = await self._workers.enter_async_context(spawned)
            await worker.call("load")
            arguments = place.config, place.host, self._stack.token, *addresses[:1]
            addresses.append((await worker.call("start", 0, *arguments))[0])
        return addresses

    def stop(self):
        self.stopped = True
        self._stack.run(self._workers.aclose())


class Server:
    def __init__(self, stack, running):
        self.run = stack.run
        self.loop = stack.loop
        self.running = running
        self.gateway = running.gateway
        self.address = running.address
        self.http_address = running.http_address

    def publish(self, records):
        self.run(self.running.directory.publish(records))

    def stats(self):
        return self.run(self.gateway.admin.stats(GetStatsRequest()))

    def wait_idle(self):
        """Checks that every request has ended exactly once, and that no slot is held."""

        def idle():
            stats = self.stats()
            caches = [replica.cache for replica in stats.replicas]
            pools = [pool for cache in caches for pool in (cache.cross_slots, cache.self_slots)]
            held = any(pool.free + pool.cached != pool.total for pool in pools)
            waiting = any(cache.queued_windows for cache in caches)
            running = any(gateway.running_requests for gateway in stats.gateways)
            return not (held or waiting or running) and stats

        stats = eventually(idle)
        for gateway in stats.gateways:
            assert sum(gateway.ended_requests.values()) == gateway.started_requests
        return stats
