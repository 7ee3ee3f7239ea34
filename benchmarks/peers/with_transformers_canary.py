"""Canary in transformers, in float32, called as its model card shows."""

import time
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.audio import read_audio
from benchmarks.peers.worker import Answer, Options, Request, Worker, serve

_MAX_NEW_TOKENS = 256


def load(options: Options) -> list[Worker]:
    torch.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    architecture: Any = transformers.CanaryForConditionalGeneration
    model = architecture.from_pretrained(options.model, dtype=torch.float32)

    def make_worker() -> Worker:
        # One each: a tokenizer's padding is state that threads cannot share.
        processor: Any = transformers.AutoProcessor.from_pretrained(options.model)

        @torch.inference_mode()
        def transcribe(requests: list[Request]) -> list[Answer]:
            step_times = []

            def note_step(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
                step_times.append(time.monotonic())
                return scores

            inputs = processor.apply_transcription_request(
                audio=[read_audio(Path(request.path)) for request in requests],
                source_language=[request.language for request in requests],
            )
            tokens = model.generate(
                **inputs, max_new_tokens=_MAX_NEW_TOKENS, logits_processor=[note_step]
            )
            texts = processor.batch_decode(tokens, skip_special_tokens=True)
            return [(text, step_times[0]) for text in texts]

        return transcribe

    return [make_worker() for _ in range(options.workers)]


if __name__ == "__main__":
    serve(load)
