"""A gateway's CPU time for a 10 s clip with default options, when its replica answers at once."""

import contextlib
import io
import itertools

import av
import psutil

from benchmarks import conditions
from benchmarks.audio import RATE, Samples, cut, read_audio
from benchmarks.data import Data
from benchmarks.instant_replica import TEXT, gateway_process, instant_replica
from benchmarks.machine import Machine
from benchmarks.peers.install import ROOT
from benchmarks.results import Findings, Table, target
from benchmarks.task import BASE
from slotstream import AsyncClient
from slotstream.cli.load import read_reply, run_load

_SECONDS = 10
# The codec and its options. FLAC's frames are as long as the reference encoder makes them.
_FORMATS = {"WAV": ("pcm_s16le", {}), "FLAC": ("flac", {"frame_size": "4096"})}
_STREAMS = (1, 32)
# The gateways take turns, so that a change in the machine's speed meets them alike.
_ROUNDS, _CLIPS_PER_ROUND = 5, 64


async def measure(machine: Machine, data: Data) -> Findings:
    long_enough = [clip for clip in data.read("speech") if clip.seconds >= _SECONDS]
    clips = [cut(read_audio(clip.path), 0, _SECONDS) for clip in long_enough]
    if not clips:
        raise RuntimeError(f"no file of speech/ is {_SECONDS} s long")
    checkouts = [ROOT, data.other_checkout] if data.other_checkout else [ROOT]
    rounds = 1 if data.limit else _ROUNDS
    costs: dict[str, list[float]] = {}  # ms for each checkout, by workload
    async with machine.idle("gateways"), contextlib.AsyncExitStack() as stack:
        replica = await stack.enter_async_context(instant_replica(BASE, _SECONDS))
        gateways = [
            (await stack.enter_async_context(gateway_process(checkout, BASE, replica)))[:2]
            for checkout in checkouts
        ]
        for name, streams in itertools.product(_FORMATS, _STREAMS):
            files = [_encode(clip, name) for clip in clips]
            load = list(itertools.islice(itertools.cycle(files), _CLIPS_PER_ROUND))
            for gateway in gateways:  # Warms it up, and starts its threads.
                await _cpu_seconds(*gateway, load[: 2 * streams], streams)
            spent = dict.fromkeys(gateways, 0.0)
            for gateway in gateways * rounds:
                spent[gateway] += await _cpu_seconds(*gateway, load, streams)
            workload = f"{name}, {streams} at once"
            costs[workload] = [1000 * each / (rounds * len(load)) for each in spent.values()]

    commits = list(map(conditions.commit, checkouts))
    table = Table(
        title=f"A gateway's CPU time for a {_SECONDS} s clip, over {len(clips)} different clips",
        columns=["Clips", *(f"{commit}, ms" for commit in commits)],
        rows=[[workload, *(f"{ms:.1f}" for ms in each)] for workload, each in costs.items()],
    )
    targets = [
        target(f"Gateway CPU over {commits[1]}'s: {workload}", ours / other, "at most", 0.5, "×")
        for workload, (ours, *others) in costs.items()
        for other in others
    ]
    return Findings(tables=[table], targets=targets)


async def _cpu_seconds(pid: int, address: str, files: list[bytes], streams: int) -> float:
    """Returns what all the gateway's threads spent on these files, in the kernel too."""
    process = psutil.Process(pid)
    async with AsyncClient(address) as client:
        before = process.cpu_times()
        load = await run_load(lambda f: read_reply(client.transcribe_stream(f)), files, streams)
        after = process.cpu_times()
    if wrong := set(load.texts) - {TEXT.strip()}:
        raise RuntimeError(f"the gateway did not give the replica's text, but {wrong.pop()!r}")
    return after.user + after.system - before.user - before.system


def _encode(samples: Samples, name: str) -> bytes:
    frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate = RATE
    file, (codec, options) = io.BytesIO(), _FORMATS[name]
    with av.open(file, "w", format=name.lower()) as container:
        stream = container.add_stream(codec, RATE, options, layout="mono", format="s16")
        assert isinstance(stream, av.AudioStream)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
