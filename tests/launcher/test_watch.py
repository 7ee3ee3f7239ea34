"""An actor's life on a real Ray, broken off at any moment, as when its daemon dies."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys

from slotstream.launcher.executors.ray.session import private_ray

NAME = "replica/Encoder"


async def break_off_lives():
    from ray.util import list_named_actors

    from slotstream.launcher.executors.ray.executor import running_actor
    from slotstream.launcher.workers import EncoderWorker

    def life():
        return running_actor(EncoderWorker, NAME, "the encoder", {"num_cpus": 0})

    async def live():
        async with life():
            await asyncio.Future()

    for pause in [0, 0.0005, 0.001, 0.002, 0.004] * 8:
        task = asyncio.create_task(live())
        await asyncio.sleep(pause)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
    left = list_named_actors()
    async with life() as actor:
        return {"left": left, "pid": await actor.call("__ray_call__", lambda _: os.getpid())}


def test_a_life_that_is_broken_off_leaves_no_actor_and_frees_its_name():
    # In a process of its own, because Ray takes over the one that starts it.
    run = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    found = json.loads(run.stdout)
    assert found["left"] == []
    assert found["pid"] > 0


if __name__ == "__main__":
    with private_ray():
        print(json.dumps(asyncio.run(break_off_lives())))
