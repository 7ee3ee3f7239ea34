"""BLIP in OpenVINO, with int8 weights: greedy decoding over the graphs of export_blip.py."""

import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import openvino
from PIL import Image
from tokenizers import Tokenizer

from benchmarks.peers.worker import Answer, Options, Request, Worker, serve
from benchmarks.task import MAX_CAPTION_TOKENS


def load(options: Options) -> list[Worker]:
    folder = Path(options.model)
    # The workers share one copy of the weights, and each has a stream with its own cores.
    settings = {
        "NUM_STREAMS": options.workers,
        "INFERENCE_NUM_THREADS": options.workers * options.threads,
    }
    core = openvino.Core()
    graphs = [core.compile_model(folder / f"{n}.xml", "CPU", settings) for n in ("encoder", "step")]
    return [
        _Captioner(folder, *(graph.create_infer_request() for graph in graphs))
        for _ in range(options.workers)
    ]


class _Captioner:
    def __init__(self, folder: Path, encoder: Any, step: Any) -> None:
        self._encoder, self._step = encoder, step
        self._text = json.loads((folder / "config.json").read_text())["text_config"]
        self._processor = json.loads((folder / "preprocessor_config.json").read_text())
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def __call__(self, requests: list[Request]) -> list[Answer]:
        # One image fills the cores, so only the decode steps are batched.
        encoded = [self._encoder.infer([self._pixels(each.path)]).to_tuple() for each in requests]
        cross = [np.concatenate(parts) for parts in zip(*encoded, strict=True)]
        own = [np.empty_like(each[:, :, :0]) for each in cross]
        tokens = np.full((len(requests), 1), self._text["bos_token_id"])
        ended = np.zeros(len(requests), bool)
        step_times: list[float] = []
        while not ended.all() and len(step_times) < MAX_CAPTION_TOKENS:
            inputs = [tokens[:, -1:].copy(), np.array([[len(step_times)]]), *own, *cross]
            logits, *own = self._step.infer(inputs, share_inputs=True).to_tuple()
            chosen = np.where(ended, self._text["sep_token_id"], logits.argmax(axis=1))
            ended = chosen == self._text["sep_token_id"]
            tokens = np.column_stack([tokens, chosen])
            step_times.append(time.monotonic())
        return [(self._tokenizer.decode(row[1:]), step_times[0]) for row in tokens.tolist()]

    def _pixels(self, path: str) -> Any:
        processor = self._processor
        size = processor["size"]["width"], processor["size"]["height"]
        image = np.asarray(Image.open(path).convert("RGB").resize(size, processor["resample"]))
        normalised = (image / 255 - processor["image_mean"]) / processor["image_std"]
        return normalised.transpose(2, 0, 1)[None].astype(np.float32, order="C")


if __name__ == "__main__":
    serve(load)
