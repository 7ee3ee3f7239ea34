"""A gateway of whichever checkout is on PYTHONPATH. Arguments: model, token, three addresses."""

import asyncio
import sys
from typing import Any

from slotstream.gateway.server import start_gateway
from slotstream.settings import ModelEntry, Settings


async def _serve(source: str, token: str, *replica: str) -> None:
    """Prints its addresses once it is ready, and serves until its input ends."""
    models = (ModelEntry(name="instant", source=source),)
    given: dict[str, Any] = {"models": models, "port": 0, "http_port": 0}
    running = await start_gateway(Settings(**given), token)
    # Checkouts keep it in different modules, but always beside their directory.
    record = sys.modules[type(running.directory).__module__].ReplicaRecord
    await running.directory.publish([record("instant-0", "instant", *replica, ready=True)])
    await running.wait_ready()
    print(running.address, running.http_address, flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await running.stop()


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
