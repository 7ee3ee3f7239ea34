"""OpenVINO GenAI's Whisper pipeline, with int8 weights."""

import time
from pathlib import Path

from openvino_genai import WhisperPipeline

from benchmarks.audio import read_audio
from benchmarks.peers.worker import Answer, Options, Request, Worker, serve


def load(options: Options) -> list[Worker]:
    return [_worker(options) for _ in range(options.workers)]


def _worker(options: Options) -> Worker:
    # A pipeline takes one request at a time. Pinned, several would all take the same cores.
    pinning = {"ENABLE_CPU_PINNING": False} if options.workers > 1 else {}
    pipeline = WhisperPipeline(
        options.model, "CPU", INFERENCE_NUM_THREADS=options.threads, **pinning
    )

    def transcribe(request: Request) -> Answer:
        samples = read_audio(Path(request.path)).tolist()
        began = time.monotonic()
        result = pipeline.generate(samples, language=f"<|{request.language}|>", task="transcribe")
        # From its own metrics, because a streamer would slow it down.
        return result.texts[0], began + result.perf_metrics.get_ttft().mean / 1000

    return lambda requests: list(map(transcribe, requests))


if __name__ == "__main__":
    serve(load)
