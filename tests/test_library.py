"""The library as a guest in someone's process. test_contract.py has what it shares with servers."""

import asyncio
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
from grpc import StatusCode
from PIL import Image

from benchmarks import random_models
from cache_daemon import kv_cache
from slotstream import AsyncEngine, Engine, SlotstreamError, Started
from tests.support.media import PHOTO, SPEECH, TEXT, TEXT_A, clip_a
from tests.support.processes import MODEL, eventually

NOISE = np.random.default_rng(0).normal(0, 0.1, 16000)
NOISE_OPTIONS = {"sample_rate": 16000, "vad": False, "fallback": False}
HOST_PROGRAM = """
import logging, os, signal, sys, warnings
# What these do when they are imported is their own affair.
import av, grpc, huggingface_hub, numpy, onnxruntime, psutil, pydantic_settings, redis, torch
from PIL import Image, ImageFile
Image.init()

TELEMETRY = "ORT_DISABLE_TELEMETRY"

def state():
    root, ours = logging.getLogger(), logging.getLogger("slotstream")
    return {
        "logging": (root.handlers[:], root.level, ours.handlers[:], ours.level),
        "warnings": warnings.filters[:],
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "Pillow": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, sorted(Image.OPEN)),
        "torch": (torch.is_grad_enabled(), torch.get_num_threads(), torch.get_rng_state().tolist()),
        "variables": {name: os.environ[name] for name in os.environ.keys() - {TELEMETRY}},
        "sockets": psutil.Process().net_connections("inet"),
        "processes": psutil.Process().children(),
    }

def watch(event, arguments):
    if event.startswith(("subprocess.", "os.fork", "os.posix_spawn", "os.system", "socket.bind")):
        print(event, arguments)

before = state()
sys.addaudithook(watch)
import slotstream
model, vision_model, speech, photo = sys.argv[1:]
engine = slotstream.Engine(model, vision_model)
print(engine.transcribe(speech).text.replace(",", ""))
assert engine.caption(photo, max_new_tokens=3).captions
print([name for name, value in state().items() if value != before[name]])
print(sorted({"ray", "fastapi", "transformers"} & sys.modules.keys()))
unread = engine.transcribe_live(iter(lambda: bytes(3200), None))
next(unread)
"""


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return random_models.whisper_toy(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="module")
def vision_toy(tmp_path_factory):
    return random_models.blip_toy(tmp_path_factory.mktemp("toy"))


def engine_threads():
    return {thread for thread in threading.enumerate() if thread.name == "slotstream"}


def test_it_leaves_its_host_alone_and_an_unclosed_one_lets_it_exit(vision_toy):
    Engine(vision_toy).close()  # A machine's first engine builds the kernels.
    command = [sys.executable, "-c", HOST_PROGRAM, MODEL, vision_toy, SPEECH, PHOTO]
    unset = {name: text for name, text in os.environ.items() if "TORCHINDUCTOR" not in name}
    run = subprocess.run(command, capture_output=True, text=True, env=unset, timeout=600)
    assert (run.returncode, run.stderr) == (0, "")
    assert run.stdout.splitlines() == [TEXT.replace(",", ""), "[]", "[]"]


async def test_the_blocking_engine_works_inside_a_running_loop_as_in_a_notebook(vision_toy):
    with Engine(vision_toy, precision="float32") as engine, Image.open(PHOTO) as photo:
        of_file, of_image = (engine.caption(each, max_new_tokens=5) for each in (PHOTO, photo))
    assert of_image.captions[0].logprobs == of_file.captions[0].logprobs != []


async def test_the_async_engine_waits_for_its_models_and_serves_several_tasks():
    engine = AsyncEngine(MODEL)
    try:
        whole, first = await asyncio.gather(
            engine.transcribe(SPEECH), engine.transcribe(clip_a(), sample_rate=16000)
        )
        assert (whole.text.replace(",", ""), first.text) == (TEXT.replace(",", ""), TEXT_A)
        assert [model.name for model in await engine.list_models()] == ["whisper-tiny"]
    finally:
        await engine.close()


async def test_tasks_share_decode_steps(toy):
    options = NOISE_OPTIONS | {"language": "en", "min_new_tokens": 30, "max_new_tokens": 30}
    async with AsyncEngine(toy) as engine:
        await asyncio.gather(*(engine.transcribe(NOISE, **options) for _ in range(4)))
        decoder = (await engine.stats()).replicas[0].decoder
    assert 30 <= decoder.steps < 4 * 30


def test_a_forked_child_is_told_to_make_its_own(toy):
    with Engine(toy) as engine:
        if (child := os.fork()) == 0:
            try:
                engine.list_models()
            except ValueError as error:
                os._exit(0 if "fork" in str(error) else 1)
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert engine.transcribe(NOISE, max_new_tokens=2, **NOISE_OPTIONS).duration == 1


def test_closing_cancels_the_running_calls_and_frees_the_cache(toy):
    pools, threads = set(kv_cache._OWN_POOLS), engine_threads()
    with Engine(toy) as engine:
        assert engine.stats().replicas[0].cache.cross_slots.total == 8
        events = engine.transcribe_live(iter(lambda: bytes(320), None))
        assert isinstance(next(events), Started)
    with pytest.raises(SlotstreamError) as ended:
        list(events)
    assert ended.value.code is StatusCode.CANCELLED
    with pytest.raises(ValueError, match="closed"):
        engine.transcribe(SPEECH)
    assert set(kv_cache._OWN_POOLS) <= pools and engine_threads() <= threads


def test_an_engine_that_is_dropped_closes_itself(toy):
    before = engine_threads()
    engine = Engine(toy)
    (thread,) = engine_threads() - before
    del engine
    eventually(lambda: not thread.is_alive())


@pytest.mark.parametrize(
    ("settings", "code", "words"),
    [
        ({"precision": "int3"}, StatusCode.INVALID_ARGUMENT, "bad setting precision"),
        ({"slots": 100_000_000}, StatusCode.FAILED_PRECONDITION, "too little memory"),
    ],
)
def test_a_start_that_fails_says_why_and_leaves_no_thread(toy, settings, code, words):
    before = engine_threads()
    with pytest.raises(SlotstreamError, match=words) as failed:
        Engine(toy, **settings)
    assert failed.value.code is code
    eventually(lambda: engine_threads() <= before)


async def test_an_async_start_that_fails_is_raised_on_entry(tmp_path):
    with pytest.raises(SlotstreamError, match=r"lacks config\.json"):
        async with AsyncEngine(tmp_path):
            pass


def test_a_setting_of_the_server_alone_is_a_type_error(toy):
    with pytest.raises(TypeError, match="port"):
        Engine(toy, port=1)
