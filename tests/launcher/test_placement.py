"""Real bundles and actors on a Ray with declared GPUs, none of which has to exist."""

import asyncio
import json
import os
import subprocess
import sys

import pytest

from slotstream.launcher import preflight
from slotstream.launcher.executors.ray.session import private_ray
from slotstream.settings_loader import load_settings

pytestmark = pytest.mark.cuda_check

GPUS = 2


async def place():
    """For each replica, its memory share and the devices that each of its actors may see."""
    from slotstream.launcher.executors.ray.executor import RayExecutor
    from slotstream.launcher.workers import CacheDaemonWorker, DecoderWorker, EncoderWorker

    models = [{"source": "whisper", "replicas": GPUS + 1}, {"source": "blip"}]
    settings = preflight.settle(load_settings(models=models, ray_address="auto"), GPUS)
    plan = preflight.make_plan(settings, GPUS)
    executor = RayExecutor(plan, detached=False)

    async def visible_devices(role, replica, place):
        async with executor.spawn(role, f"{replica.name}/{role.role}", "", place) as actor:
            return await actor.call("__ray_call__", lambda _: os.environ["CUDA_VISIBLE_DEVICES"])

    async def describe(replica):
        if (place := await executor.locate(replica)) is None:
            return "waiting"
        roles = (CacheDaemonWorker, EncoderWorker, DecoderWorker)
        devices = await asyncio.gather(*(visible_devices(r, replica, place) for r in roles))
        return {"devices": devices, "share": 1 / place.sharers}

    return {replica.name: await describe(replica) for replica in plan.replicas}


@pytest.fixture(scope="module")
def placed():
    # In a process of its own, because Ray takes over the one that starts it.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "4,7"}
    run = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout)


def test_a_replicas_three_actors_get_the_same_single_device(placed):
    for name in ("whisper/0", "whisper/1", "blip/0"):
        assert placed[name]["devices"] in (["4"] * 3, ["7"] * 3)


def test_two_replicas_get_different_devices(placed):
    assert {placed[name]["devices"][0] for name in ("whisper/0", "whisper/1")} == {"4", "7"}


def test_two_models_share_a_card_and_its_memory(placed):
    assert placed["blip/0"] == placed["whisper/0"]
    assert [placed[name]["share"] for name in ("blip/0", "whisper/1")] == [0.5, 1.0]


def test_a_replica_without_a_gpu_waits_and_holds_up_no_other(placed):
    assert [name for name, place in placed.items() if place == "waiting"] == ["whisper/2"]


if __name__ == "__main__":
    with private_ray(GPUS):
        print(json.dumps(asyncio.run(place())))
