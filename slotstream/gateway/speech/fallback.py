"""Decodes a window, judges the result, and says how to decode it again if it is bad."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tokenizers import Tokenizer

from model_runtime.config import PROMPT_ROWS
from model_runtime.families.whisper import WhisperSpec
from slotstream.gateway.replicas.lease import ReplicaLease
from slotstream.gateway.speech.options import SpeechOptions, Thresholds
from slotstream.gateway.text.detokenizer import decode_text
from slotstream_protos.internal.decoder_pb2 import Finish, Probe, SamplingParams

_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)


@dataclass(frozen=True, kw_only=True)
class DecodingResult:
    """The result of one decoding."""

    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    stopped: bool  # False: the token limit ended it
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float

    def repeats(self, thresholds: Thresholds) -> bool:
        return self.compression_ratio > thresholds.compression_ratio

    def unsure(self, thresholds: Thresholds) -> bool:
        return self.avg_logprob < thresholds.logprob

    def passes(self, thresholds: Thresholds) -> bool:
        return not self.repeats(thresholds) and not self.unsure(thresholds)


def text_only(
    spec: WhisperSpec, tokens: Sequence[int], logprobs: Sequence[float]
) -> tuple[list[int], list[float]]:
    kept = [index for index, token in enumerate(tokens) if token < spec.eos_token_id]
    return [tokens[index] for index in kept], [logprobs[index] for index in kept]


async def decode(
    lease: ReplicaLease,
    spec: WhisperSpec,
    tokenizer: Tokenizer,
    prompt: list[int],
    params: SamplingParams,
    on_text: Callable[[list[int], list[float]], None] | None = None,
) -> DecodingResult:
    tokens: list[int] = []
    logprobs: list[float] = []
    finish = Finish()
    # The model says at the start token whether there is speech. A probe reaches only so far back.
    start = prompt.index(spec.decoder_start_token_id)
    reachable = len(prompt) - start <= PROMPT_ROWS
    probe = Probe(position=start, token=spec.no_speech_token) if reachable else None
    async for response in lease.decode(prompt, params, probe=probe):
        tokens += response.tokens
        logprobs += response.logprobs
        finish = response.finish
        if on_text:
            on_text(*text_only(spec, response.tokens, response.logprobs))
    text = decode_text(tokenizer, text_only(spec, tokens, logprobs)[0]).strip().encode()
    return DecodingResult(
        prompt=prompt,
        tokens=tokens,
        logprobs=logprobs,
        stopped=finish.stopped,
        temperature=params.temperature,
        avg_logprob=finish.sum_logprob / max(1, len(tokens) + finish.stopped),
        compression_ratio=len(text) / len(zlib.compress(text)),
        no_speech_prob=finish.probe_probability,
    )


def first_params(options: SpeechOptions, prompt: Sequence[int]) -> SamplingParams:
    params = SamplingParams()
    params.CopyFrom(options.params)
    if params.timestamps and not params.HasField("max_new_tokens"):
        # Half of the positions, as in training. Only a loop is likely to want more, and what
        # does can go on from its last timestamp.
        positions = options.spec.max_target_positions
        usual = min(positions // 2, positions - len(prompt))
        params.max_new_tokens = max(usual, params.min_new_tokens)
    return params


def warmer_params(first: SamplingParams) -> Iterator[SamplingParams]:
    """Each has a fixed seed, so that the same request always gives the same text."""
    for step, temperature in enumerate(_TEMPERATURES, start=1):
        if temperature > first.temperature + 0.05:
            params = SamplingParams()
            params.CopyFrom(first)
            params.num_beams = 1
            params.temperature = temperature
            params.seed = (first.seed + step) % 2**64
            yield params


def least_bad(hypotheses: Sequence[DecodingResult], thresholds: Thresholds) -> DecodingResult:
    """A loop is very sure of itself, so likelihood counts only among those without one."""
    if sound := [h for h in hypotheses if not h.repeats(thresholds)]:
        return max(sound, key=lambda hypothesis: hypothesis.avg_logprob)
    return min(hypotheses, key=lambda hypothesis: hypothesis.compression_ratio)
