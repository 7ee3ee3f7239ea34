"""BLIP in transformers, in float32: eager, or with its vision encoder compiled."""

import time
from typing import Any

import torch
import transformers
from PIL import Image

from benchmarks.peers.worker import Answer, Options, Request, Worker, serve
from benchmarks.task import MAX_CAPTION_TOKENS


def load(options: Options) -> list[Worker]:
    torch.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model: Any = transformers.BlipForConditionalGeneration.from_pretrained(options.model)
    processor = transformers.BlipImageProcessorPil.from_pretrained(options.model)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
    if options.compiled:
        _compile_encoder(model.vision_model)

    @torch.inference_mode()
    def caption(requests: list[Request]) -> list[Answer]:
        step_times = []

        def note_step(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            step_times.append(time.monotonic())
            return scores

        images = [Image.open(request.path).convert("RGB") for request in requests]
        tokens = model.generate(
            **processor(images, return_tensors="pt"),
            max_new_tokens=MAX_CAPTION_TOKENS,
            logits_processor=[note_step],
        )
        texts = tokenizer.batch_decode(tokens, skip_special_tokens=True)
        return [(text, step_times[0]) for text in texts]

    return [caption] * options.workers


@torch.inference_mode()
def _compile_encoder(encoder: Any) -> None:
    """The decoder stays eager: compiled, it recompiles as its cache grows."""
    layers = encoder.encoder.layers
    for layer in layers:
        layer.compile()
    # The layers share their code. One image has its own, and two stand for any other number.
    for images in (1, 2):
        shape = (images, encoder.embeddings.num_positions, encoder.config.hidden_size)
        layers[0](torch.zeros(shape))
    torch.compiler.set_stance("fail_on_recompile")


if __name__ == "__main__":
    serve(load)
