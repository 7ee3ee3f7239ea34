"""Times the decoder's step on this CPU, and prints the findings as JSON for the `step` section."""

import statistics

import torch

from benchmarks.random_models import start_prompt
from benchmarks.results import Findings, Table, target
from benchmarks.rig import Rig
from benchmarks.step_timing import median_seconds, read_bandwidth, step_bytes, stepper
from benchmarks.task import BASE, STREAMS
from cache_daemon.kv_cache import KVCache, KVCacheLayout
from decoder_svc.jobs import JobState
from decoder_svc.runner import ModelRunner, start_runner
from model_runtime.kernels.plain import to_cache

_REPEATS = 100
_POOL = 64
_SHORT_PROMPT, _LONG_PROMPT = 4, 200


def _fill_windows(kv_cache: KVCache) -> None:
    cross_kv = kv_cache.cross_kv
    head = torch.randn(cross_kv.shape[4], kv_cache.self_kv.shape[5])
    cross_kv.copy_(to_cache(head, cross_kv.dtype))


def _runner_with_pool(rig: Rig, slots: int) -> ModelRunner:
    layout = KVCacheLayout.of(rig.spec, rig.runtime, slots, slots)
    kv_cache = KVCache.allocate(layout, rig.runtime.device)
    _fill_windows(kv_cache)
    runner = start_runner(rig.model, kv_cache, rig.runtime, compile=True)
    runner.wait_for_compiler()
    return runner


def _seconds_per_token(rig: Rig, prompt_length: int) -> float:
    prompt = (start_prompt(rig.spec) + [200] * prompt_length)[:prompt_length]
    job = rig.job(rig.lease(0, [0]), prompt, min_new_tokens=40)
    rig.engine.scheduler.add(job)
    while job.state is JobState.PREFILL:
        rig.engine.step()
    (seconds,) = median_seconds([rig.engine.step], repeats=30)
    job.cancel()
    rig.engine.step()
    return seconds


def _by_rows(rig: Rig) -> Findings:
    bandwidth = read_bandwidth(rig.runtime)
    lines, over_fitted, over_floor = [], {}, {}
    for rows in (1, 8, 32):
        runs = [stepper(runner, rows) for runner in (rig.runner, _runner_with_pool(rig, rows))]
        large, fitted = median_seconds(runs, _REPEATS)
        floor = step_bytes(rig, rows) / bandwidth
        lines.append([str(rows), *(f"{1000 * each:.1f}" for each in (large, fitted, floor))])
        over_fitted[rows], over_floor[rows] = large / fitted, large / floor
    table = Table(
        title=f"A step of whisper-base, with memory that reads at {bandwidth / 1e9:.0f} GB/s",
        columns=["Rows", f"Pool of {_POOL}, ms", "Pool of that size, ms", "Floor, ms"],
        rows=lines,
    )
    pools = f"A step in a pool of {_POOL}, over one in a pool of its size (worst)"
    return Findings(
        tables=[table],
        targets=[
            target("A step for one row, over its memory floor", over_floor[1], "at most", 2, "×"),
            target(pools, max(over_fitted.values()), "at most", 1.1, "×"),
        ],
    )


def measure() -> Findings:
    rig = Rig(BASE, slots=_POOL, self_slots=_POOL, precision="auto", compile=True)
    _fill_windows(rig.kv_cache)
    findings = _by_rows(rig)

    pairs = [[_seconds_per_token(rig, n) for n in (_SHORT_PROMPT, _LONG_PROMPT)] for _ in range(5)]
    short, long = map(statistics.median, zip(*pairs, strict=True))
    name = f"A token after a prompt of {_LONG_PROMPT}, over one after {_SHORT_PROMPT}"
    findings.targets.append(target(name, long / short, "at most", 1.25, "×"))

    # The second is the most that reading the cached tail from one shared copy could save.
    runs = [stepper(rig.runner, STREAMS), stepper(rig.runner, STREAMS, windows=1)]
    findings.tables.append(
        Table(
            title=f"A step for {STREAMS} rows",
            columns=["Each on its own window, ms", "All on one window, ms"],
            rows=[[f"{1000 * each:.1f}" for each in median_seconds(runs, _REPEATS)]],
        )
    )
    return findings


if __name__ == "__main__":
    print(measure().model_dump_json())
