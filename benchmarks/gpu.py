"""The GPU benchmark: `python -m benchmarks.gpu [whisper|blip]...`, from a bare checkout.

It uses random weights of the real shapes, so every request is held to the same number of tokens.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1] / "protos"))  # Nothing need be installed.

import torch

from benchmarks import random_models
from benchmarks.oracle import Oracle
from benchmarks.processes import ReplicaClient, ReplicaProcesses
from benchmarks.rig import Rig
from benchmarks.step_timing import median_seconds, read_bandwidth, step_bytes, stepper
from decoder_svc.runner import ModelRunner
from model_runtime.checkpoint import Checkpoint, open_checkpoint
from model_runtime.config import ReplicaConfig

_MODELS = {
    "whisper": random_models.whisper_turbo,
    "canary": random_models.canary_large,
    "blip": random_models.blip_large,
}
_ROWS = (1, 2, 4, 8, 16, 32, 64)
_TOKENS = {"min_new_tokens": 32, "max_new_tokens": 32}
_STREAMS = 64
_REQUESTS = 8 * _STREAMS


def time_steps(folder: Path) -> None:
    rig = Rig(folder, slots=64, self_slots=64, device="cuda", precision="float16", compile=True)
    rig.kv_cache.cross_kv.normal_()
    rig.kv_cache.self_kv.normal_()
    eager = ModelRunner(rig.model, rig.kv_cache, rig.runner.state.backend)
    bandwidth = read_bandwidth(rig.runtime)
    print(
        f"{rig.runner.mode}, {rig.runner.state.backend.attention} attention", *rig.runner.warnings
    )
    print(f"reads at {bandwidth / 1e12:.2f} TB/s")
    print("rows  captured ms  eager ms  floor ms  eager/captured  captured/floor")
    for rows in _ROWS:
        ours, slow = (median_seconds([stepper(way, rows)], 100)[0] for way in (rig.runner, eager))
        floor = step_bytes(rig, rows) / bandwidth
        times = f"{ours * 1e3:11.3f}  {slow * 1e3:8.3f}  {floor * 1e3:8.3f}"
        print(f"{rows:4}  {times}  {slow / ours:14.1f}  {ours / floor:14.2f}", flush=True)


async def serve_requests(
    replica: ReplicaProcesses, windows: list[bytes], prompt: list[int]
) -> float:
    async def stream(media: bytes, count: int) -> None:
        for _ in range(count):
            await client.generate("benchmark", media, prompt, **_TOKENS)

    async with ReplicaClient(replica.addresses, replica.token) as client:
        await asyncio.gather(*(stream(media, 2) for media in windows))
        start = time.perf_counter()
        await asyncio.gather(*(stream(media, _REQUESTS // _STREAMS) for media in windows))
        return _REQUESTS / (time.perf_counter() - start)


def time_transformers(checkpoint: Checkpoint, windows: list[bytes]) -> dict[str, float]:
    """Whole batches that are all ready at once, with no server: the peer's best case."""
    oracle = Oracle(checkpoint, "cuda", torch.float16)
    prompt, rates = random_models.start_prompt(checkpoint.spec), {}
    ways: dict[str, dict[str, Any]] = {
        "eager": {},
        # With a static cache, generate compiles its step with torch.compile and CUDA graphs.
        "static cache, compiled": {"cache_implementation": "static"},
    }
    for name, options in ways.items():

        def run(options: dict[str, Any] = options) -> object:
            encoded = oracle.encode(oracle.features(windows))
            return oracle.generate(encoded, prompt, **_TOKENS, **options)

        try:
            rates[name] = len(windows) / median_seconds([run], repeats=5)[0]
        except Exception as error:
            print(f"transformers, {name}, failed:", *str(error).splitlines()[:1])
    return rates


def time_requests(folder: Path) -> None:
    checkpoint = open_checkpoint(str(folder))
    windows = [random_models.random_media(checkpoint.spec, seed) for seed in range(_STREAMS)]
    config = ReplicaConfig(folder.name, str(folder), "cuda", slots=64, self_slots=64)
    with ReplicaProcesses(config) as replica:
        prompt = random_models.start_prompt(checkpoint.spec)
        ours = asyncio.run(serve_requests(replica, windows, prompt))
    print(f"Slotstream, {_STREAMS} streams through gRPC: {ours:.1f} requests/s", flush=True)
    for name, rate in time_transformers(checkpoint, windows).items():
        print(f"transformers, {name}, batches of {_STREAMS}: {rate:.1f} ({ours / rate:.2f} times)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(_MODELS), help="whisper, canary or blip")
    names = parser.parse_args().models
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, float16")
    if unknown := set(names) - set(_MODELS):
        parser.error(f"there is no model {unknown.pop()!r}")
    # BLIP is last: transformers' static cache can fail there in a way that ends the CUDA context.
    for name in (name for name in _MODELS if name in names):
        with tempfile.TemporaryDirectory() as scratch:
            print(f"\n{name}")
            folder = _MODELS[name](Path(scratch, name))
            time_steps(folder)
            time_requests(folder)


if __name__ == "__main__":
    main()
