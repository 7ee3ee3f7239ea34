"""The process and thread executors, used directly."""

import asyncio
import contextlib
import logging
import re
import threading
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from model_runtime.config import ReplicaConfig, StartupError
from slotstream import AsyncClient
from slotstream.gateway.cluster.directory import exchange
from slotstream.launcher import preflight
from slotstream.launcher.executors import WorkerLost
from slotstream.launcher.executors.process import ProcessExecutor, child_processes
from slotstream.launcher.executors.thread import ThreadExecutor
from slotstream.launcher.plan import PlacementPlan, spread
from slotstream.launcher.supervisor import Supervisor
from slotstream.settings_loader import load_settings
from tests.support.processes import MODEL, SPEECH
from tests.support.workers import ToyWorker

TINY = ReplicaConfig("tiny", MODEL, "cpu", "float32", slots=1, compile=False)


@contextlib.asynccontextmanager
async def child():
    with child_processes() as children:
        async with children.spawn(ToyWorker, "toy", "the toy", {}) as worker:
            yield worker


@pytest.mark.cuda_check
@pytest.mark.parametrize(("visible", "pinned"), [("4, 7", "474"), (None, "010")])
async def test_a_process_sees_only_the_gpu_of_its_replica(visible, pinned, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    models = [{"source": "whisper", "replicas": 2}, {"source": "blip"}]
    plan = preflight.make_plan(preflight.settle(load_settings(models=models), 2), 2)

    async def gpu_of(replica):
        place = await executor.locate(replica)
        async with executor.spawn(ToyWorker, replica.name, "", place) as worker:
            return await worker.call("variable", "CUDA_VISIBLE_DEVICES")

    with child_processes() as children:
        executor = ProcessExecutor(plan, children)
        assert await asyncio.gather(*map(gpu_of, plan.replicas)) == list(pinned)


async def test_a_childs_failures_are_told_apart(caplog):
    async with child() as worker:
        with pytest.raises(WorkerLost, match=r"^too little memory$"):
            await worker.call("fail", StartupError("too little memory"))
        assert not caplog.text
        with pytest.raises(WorkerLost, match=r"^the toy failed: KeyError\('bug'\)$"):
            await worker.call("fail", KeyError("bug"))
        assert "Traceback" in caplog.text
        for _ in "during", "after":
            with pytest.raises(WorkerLost, match="the toy died"):
                await worker.call("crash")


async def test_what_a_child_has_started_ends_with_it():
    with child_processes() as children:
        async with children.spawn(ToyWorker, "toy", "the toy", {}) as worker:
            compiler = psutil.Process(await worker.call("start_a_process"))
        with contextlib.suppress(psutil.NoSuchProcess):
            await until(lambda: compiler.status() == psutil.STATUS_ZOMBIE)


def test_threads_use_one_gpu(monkeypatch):
    monkeypatch.setattr(preflight, "local_gpus", lambda _: 2)
    models = [f"a={MODEL}", f"b={MODEL}"]
    _, plan = preflight.plan_for_machine(load_settings(executor="thread", models=models))
    assert [replica.bundle for replica in plan.replicas] == [0, 0]
    with pytest.raises(StartupError, match="use --executor process"):
        preflight.plan_for_machine(load_settings(executor="thread", replicas=2))


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


@contextlib.asynccontextmanager
async def supervised(*configs, hang_seconds=20):
    plan = PlacementPlan(spread([(config, 1) for config in configs], 1), {})
    supervisor = Supervisor(ThreadExecutor(plan, "127.0.0.1"), "token", hang_seconds)
    running = asyncio.create_task(supervisor.run())
    try:
        await supervisor.wait_warm()
        yield supervisor
    finally:
        running.cancel()
        await asyncio.wait([running])


async def test_two_models_that_start_together_plan_with_half_of_what_is_free(monkeypatch, caplog):
    memory = SimpleNamespace(total=24 * 10**9, available=2 * 10**9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    caplog.set_level(logging.INFO, "cache_daemon")
    async with supervised(TINY, replace(TINY, name="twin")):
        assert re.findall(r"(\S+ GB) is free", caplog.text) == ["1.0 GB"] * 2


async def test_a_hung_thread_fails_its_replica_until_it_returns(monkeypatch):
    from encoder_svc.runner import EncoderRunner
    from slotstream.gateway.server import start_gateway

    launch, released = EncoderRunner.launch, threading.Event()

    def hang(*arguments):
        released.wait(120)
        return launch(*arguments)

    settings = load_settings(models=[f"tiny={MODEL}"], port=0, http_port=0)
    async with contextlib.AsyncExitStack() as stack:
        supervisor = await stack.enter_async_context(
            supervised(replace(TINY, work_seconds=5), hang_seconds=8)
        )
        gateway = await start_gateway(settings, "token")
        stack.push_async_callback(gateway.stop)
        stack.callback(released.set)
        publishing = asyncio.create_task(
            supervisor.keep_published(partial(exchange, gateway.directory))
        )
        stack.callback(publishing.cancel)
        await gateway.wait_ready()
        client = await stack.enter_async_context(AsyncClient(gateway.address))
        monkeypatch.setattr(EncoderRunner, "launch", hang)
        request = asyncio.create_task(client.transcribe(SPEECH, language="en"))
        await until(lambda: not supervisor.serving and not gateway.gateway.ready)
        await asyncio.wait([request], timeout=2)
        assert not (request.done() or supervisor.serving)
        released.set()
        assert "morning train" in (await request).text
