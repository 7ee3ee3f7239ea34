"""transformers' own models, given the same windows and prompts as our encoder and decoder."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from model_runtime.checkpoint import Checkpoint
from model_runtime.families.blip import BlipSpec


class Oracle:
    def __init__(
        self, checkpoint: Checkpoint, device: str = "cpu", dtype: torch.dtype = torch.float32
    ) -> None:
        self._device, self._dtype = device, dtype
        self.spec, path = checkpoint.spec, checkpoint.folder.path
        classes: Any = (
            (transformers.BlipForConditionalGeneration, transformers.BlipImageProcessorPil)
            if isinstance(self.spec, BlipSpec)
            else (
                transformers.WhisperForConditionalGeneration,
                transformers.WhisperFeatureExtractor,
            )
        )
        self.model = classes[0].from_pretrained(path, dtype=dtype).to(device).eval()
        self._processor = classes[1].from_pretrained(path)

    def features(self, windows: Sequence[bytes]) -> Tensor:
        if isinstance(self.spec, BlipSpec):
            size = self.spec.image_size
            images = [np.frombuffer(media, np.uint8).reshape(size, size, 3) for media in windows]
            features: Tensor = self._processor(images, return_tensors="pt").pixel_values
        else:
            clips = [np.frombuffer(media, np.float32) for media in windows]
            features = self._processor(
                clips, sampling_rate=16_000, return_tensors="pt", device=self._device
            ).input_features
        return torch.as_tensor(features, dtype=self._dtype, device=self._device)

    @torch.no_grad()
    def encode(self, features: Tensor) -> Tensor:
        vision = isinstance(self.spec, BlipSpec)
        encoder = self.model.vision_model if vision else self.model.model.encoder
        encoded: Tensor = encoder(features).last_hidden_state
        return encoded

    @torch.no_grad()
    def logits(self, encoded: Tensor, tokens: Sequence[int], **inputs: Any) -> Tensor:
        """After each of the tokens, for one window."""
        ids = torch.tensor([tokens], device=encoded.device)
        if isinstance(self.spec, BlipSpec):
            output = self.model.text_decoder(ids, encoder_hidden_states=encoded, **inputs)
        else:
            output = self.model(encoder_outputs=(encoded,), decoder_input_ids=ids, **inputs)
        logits: Tensor = output.logits[0].float()
        return logits

    def generate(self, encoded: Tensor, prompt: Sequence[int], **options: Any) -> list[list[int]]:
        """The new tokens for each window, without the one that ends them."""
        stop = self.spec.eos_token_id
        ids = torch.tensor([prompt] * len(encoded), device=encoded.device)
        if isinstance(self.spec, BlipSpec):
            # What BlipForConditionalGeneration.generate does after its encoder.
            output = self.model.text_decoder.generate(
                ids, encoder_hidden_states=encoded, eos_token_id=stop, pad_token_id=0, **options
            )
        else:
            # What Whisper's own generate does for each window, before it cuts segments.
            output = transformers.GenerationMixin.generate(
                self.model,
                encoder_outputs=transformers.modeling_outputs.BaseModelOutput(encoded),
                decoder_input_ids=ids,
                **options,
            )
        rows = output[:, len(prompt) :].tolist()
        return [row[: row.index(stop)] if stop in row else row for row in rows]
