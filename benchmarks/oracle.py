"""transformers' own models, given the same windows and prompts as our encoder and decoder."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from encoder_svc.models.canary import NormalizedLogMel
from model_runtime.checkpoint import Checkpoint
from model_runtime.families.blip import BlipSpec
from model_runtime.families.canary import CanarySpec

# By family: transformers' names for the model, and for what makes its features. Canary's extractor
# needs librosa in older versions, so ours stands in. tests/encoder_svc/test_canary.py uses theirs.
_CLASSES = {
    "whisper": ("WhisperForConditionalGeneration", "WhisperFeatureExtractor"),
    "canary": ("CanaryForConditionalGeneration", None),
    "blip": ("BlipForConditionalGeneration", "BlipImageProcessorPil"),
}


class Oracle:
    def __init__(
        self, checkpoint: Checkpoint, device: str = "cpu", dtype: torch.dtype = torch.float32
    ) -> None:
        self._device, self._dtype = device, dtype
        self.spec, path = checkpoint.spec, checkpoint.folder.path
        model, processor = _CLASSES[self.spec.family]
        self.model = getattr(transformers, model).from_pretrained(path, dtype=dtype)
        self.model.to(device).eval()
        if processor:
            self._processor = getattr(transformers, processor).from_pretrained(path)

    def features(self, windows: Sequence[bytes]) -> Tensor:
        if isinstance(self.spec, BlipSpec):
            size = self.spec.image_size
            images = [np.frombuffer(media, np.uint8).reshape(size, size, 3) for media in windows]
            features: Tensor = self._processor(images, return_tensors="pt").pixel_values
        elif isinstance(self.spec, CanarySpec):  # Its windows must be of one length.
            samples = np.stack([np.frombuffer(media, np.float32) for media in windows])
            log_mel = NormalizedLogMel(self.spec.num_mel_bins, torch.device(self._device))
            counts = torch.full((len(samples),), samples.shape[1], device=self._device)
            features, _ = log_mel(torch.from_numpy(samples).to(self._device), counts)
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

    def encode_each(self, windows: Sequence[bytes]) -> list[Tensor]:
        """Returns [1, positions, hidden_size] for each window. Their lengths may differ."""
        return [self.encode(self.features([media])) for media in windows]

    @torch.no_grad()
    def logits(self, encoded: Tensor, tokens: Sequence[int], **inputs: Any) -> Tensor:
        """After each of the tokens, for one window."""
        ids = torch.tensor([tokens], device=encoded.device)
        if isinstance(self.spec, BlipSpec):
            output = self.model.text_decoder(ids, encoder_hidden_states=encoded, **inputs)
        else:
            output = self.model(
                encoder_outputs=_as_output(encoded), decoder_input_ids=ids, **inputs
            )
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
                encoder_outputs=_as_output(encoded),
                decoder_input_ids=ids,
                decoder_start_token_id=prompt[0],
                **options,
            )
        rows = output[:, len(prompt) :].tolist()
        return [row[: row.index(stop)] if stop in row else row for row in rows]


def _as_output(encoded: Any) -> BaseModelOutput:
    output = BaseModelOutput(encoded)
    output.attention_mask = None  # Canary's decoder reads it.
    return output
