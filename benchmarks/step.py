"""The decoder's step on this CPU: `python -m benchmarks.step [MODEL]`."""

import argparse
import os

from model_runtime.replica import PROCESS_ENVIRONMENT

os.environ.update(PROCESS_ENVIRONMENT)  # As in a server. torch reads it when it is imported.

from benchmarks.random_models import start_prompt
from benchmarks.rig import Rig
from benchmarks.step_timing import median_seconds, read_bandwidth, step_bytes, stepper
from cache_daemon.pool import Layout, Pool
from decoder_svc.runner import Runner, start_runner

_REPEATS = 100
_POOL = 64


def runner_with_pool(rig: Rig, slots: int) -> Runner:
    pool = Pool.allocate(
        Layout.of(rig.spec, rig.runtime.cache_dtype, slots, slots), rig.runtime.device
    )
    pool.cross.normal_()
    return start_runner(rig.model, pool, rig.runtime, compile=True)


def pool_sizes(rig: Rig) -> None:
    bandwidth = read_bandwidth(rig.runtime)
    print(f"Memory reads at {bandwidth / 1e9:.1f} GB/s")
    print(f"rows  pool of {_POOL}, ms  pool of that size, ms  ratio  floor, ms  step/floor")
    for rows in (1, 8, 32):
        runs = [stepper(runner, rows) for runner in (rig.runner, runner_with_pool(rig, rows))]
        large, fitted = median_seconds(runs, _REPEATS)
        floor = step_bytes(rig, rows) / bandwidth
        pools = f"{large * 1e3:14.2f}  {fitted * 1e3:21.2f}  {large / fitted:5.2f}"
        print(f"{rows:4}  {pools}  {floor * 1e3:9.2f}  {large / floor:10.2f}", flush=True)


def prompt_lengths(rig: Rig) -> None:
    def seconds_per_token(length: int) -> float:
        prompt = (start_prompt(rig.spec) + [200] * length)[:length]
        job = rig.job(rig.hold(0, [0]), prompt, min_new_tokens=40)
        rig.engine.scheduler.add(job)
        while not job.generating:
            rig.engine.turn()
        (seconds,) = median_seconds([rig.engine.turn], repeats=30)
        job.cancel()
        rig.engine.turn()
        return seconds

    pairs = [(seconds_per_token(4), seconds_per_token(200)) for _ in range(5)]
    short, long = (sorted(times)[len(times) // 2] for times in zip(*pairs, strict=True))
    print(
        f"A token after a prompt of 4: {short * 1e3:.2f} ms; of 200: {long * 1e3:.2f} ms;"
        f" ratio {long / short:.2f}"
    )


def shared_window(rig: Rig) -> None:
    """The most that reading the cached tail from one copy could save: all rows read one slot."""
    runs = [stepper(rig.runner, 8), stepper(rig.runner, 8, windows=1)]
    own, one = median_seconds(runs, _REPEATS)
    print(f"8 rows on 8 windows: {own * 1e3:.2f} ms; on one window: {one * 1e3:.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="openai/whisper-base")
    model = parser.parse_args().model
    rig = Rig(model, slots=_POOL, self_slots=_POOL, precision="auto", compile=True)
    rig.pool.cross.normal_()
    print(f"{model} in {rig.runtime.precision}, {rig.runner.mode}", *rig.runner.warnings)
    pool_sizes(rig)
    prompt_lengths(rig)
    shared_window(rig)


if __name__ == "__main__":
    main()
