"""Captions one image for each of its prompts, on one lease and one encoder pass."""

import asyncio
import contextlib
import functools
import re
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import BinaryIO

from tokenizers import Tokenizer

from model_runtime.families.blip import BlipSpec
from slotstream.errors import invalid
from slotstream.gateway.media.image import read_image
from slotstream.gateway.models import ServedModel
from slotstream.gateway.replicas.lease import ReplicaLease
from slotstream.gateway.requests.request import Request
from slotstream.gateway.requests.tasks import StreamingTask, cancel
from slotstream.gateway.text.detokenizer import Spacer
from slotstream.gateway.text.sampling_params import read_sampling_params
from slotstream_protos.internal.decoder_pb2 import DecodeResponse, Finish, Phrase, SamplingParams
from slotstream_protos.v1.events_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    Done,
    Event,
    Retract,
    Segment,
    TextDelta,
)
from slotstream_protos.v1.vision_pb2 import CaptionOptions

MAX_PROMPTS = 64
MAX_PROMPT_CHARACTERS = 10_000
# Several times an ordinary caption, so that only one that repeats itself is cut.
DEFAULT_NEW_TOKENS = 64
# BLIP-large begins many captions with a word of its own invention.
_INVENTED_WORD = re.compile(r"araf\w*", re.IGNORECASE)


@dataclass(frozen=True)
class Prompt:
    text: str  # as it begins the caption
    tokens: list[int]  # with the start token
    params: SamplingParams


@dataclass(frozen=True)
class VisionOptions:
    spec: BlipSpec
    prompts: list[Prompt]
    beams: int


def read_options(model: ServedModel, options: CaptionOptions) -> VisionOptions:
    assert isinstance(model.spec, BlipSpec)
    if len(options.prompts) > MAX_PROMPTS:
        raise invalid(f"there are {len(options.prompts)} prompts, and the limit is {MAX_PROMPTS}")
    params = read_sampling_params(model, options.decoding)
    if not params.HasField("max_new_tokens"):
        params.max_new_tokens = params.min_new_tokens + DEFAULT_NEW_TOKENS
    if any(_INVENTED_WORD.fullmatch(word.strip()) for word in options.decoding.suppress_words):
        params.suppressed.extend(_invented_word(model))
    prompts = [_read_prompt(model, text, params) for text in options.prompts or [""]]
    return VisionOptions(model.spec, prompts, beams=max(params.num_beams, 1))


def _invented_word(model: ServedModel) -> list[Phrase]:
    """The model writes a ##raf ##ed, where the tokenizer would write ara ##fed.

    Denied that ending it takes another ("araffe", "arafly"), and denied ##raf after a first "a" it
    goes on with nonsense ("a located boat"). So the word must not even begin.
    """
    a, raf = map(model.tokenizer.token_to_id, ("a", "##raf"))
    if a is None or raf is None:
        return []
    return [Phrase(tokens=[a, raf]), Phrase(tokens=[model.spec.decoder_start_token_id, a])]


def _read_prompt(model: ServedModel, text: str, shared_params: SamplingParams) -> Prompt:
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise invalid(
            f"a prompt has {len(text)} characters, and the limit is {MAX_PROMPT_CHARACTERS}"
        )
    tokens = model.tokenizer.encode(text, add_special_tokens=False).ids
    room = model.spec.max_target_positions - 1 - len(tokens)
    needed = max(shared_params.min_new_tokens, 1)
    if room < needed:
        raise invalid(
            f"a prompt of {len(tokens)} tokens leaves no room for {needed} more: "
            f"the limit of {model.name} is {model.spec.max_target_positions - 1} "
            "for a prompt and its caption"
        )
    params = SamplingParams()
    params.CopyFrom(shared_params)
    params.max_new_tokens = min(params.max_new_tokens, room)
    return Prompt(" ".join(text.split()), [model.spec.decoder_start_token_id, *tokens], params)


class CaptionDraft:
    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, window: int) -> None:
        self.prompt = prompt
        self.segment = Segment(id=window, window=window, temperature=prompt.params.temperature)
        self.finish: Finish | None = None
        self._tokenizer = tokenizer
        self._spacer = Spacer()
        # The prompt is given back as it was typed, which the tokenizer would not do.
        self._spacer.add(self._pieces(prompt.tokens))
        self._spacer.finish()
        self._unsent = prompt.text

    def add(self, response: DecodeResponse) -> TextDelta | None:
        segment = self.segment
        segment.tokens.extend(response.tokens)
        segment.logprobs.extend(response.logprobs)
        text = self._spacer.add(self._pieces(list(response.tokens)))
        if response.HasField("finish"):
            self.finish = response.finish
            text += self._spacer.finish()
            scored = len(segment.tokens) + response.finish.stopped
            segment.avg_logprob = response.finish.sum_logprob / max(scored, 1)
        elif not response.tokens:
            return None
        text, self._unsent = self._unsent + text, ""
        if not segment.text:
            text = text.lstrip()
        segment.text += text
        if not text and not response.tokens:
            return None
        return TextDelta(
            text=text, token_ids=response.tokens, logprobs=response.logprobs, window=segment.window
        )

    def _pieces(self, tokens: list[int]) -> list[str]:
        # One token decodes to its piece, "##" included, and a special token to nothing.
        pieces = (self._tokenizer.decode([token], skip_special_tokens=True) for token in tokens)
        return list(filter(None, pieces))


_Send = Callable[[Event], None]

# Huge images wait for each other in their threads, which uploads and speech must not need.
_image_threads = ThreadPoolExecutor(thread_name_prefix="image")


async def caption(
    request: Request, options: VisionOptions, file: BinaryIO
) -> AsyncGenerator[Event, None]:
    """Every event after Started. A prompt's window is its place among the prompts."""
    warnings: list[str] = []
    read = functools.partial(
        read_image,
        file,
        size=options.spec.image_size,
        resample=options.spec.resample,
        max_pixels=request.settings.max_image_pixels,
        warn=warnings.append,
    )
    pixels = await asyncio.wrap_future(_image_threads.submit(read))
    captions = _Captions(request, options)
    # The limits on prompts and tokens bound what waits for a slow reader.
    job = StreamingTask[Event](functools.partial(captions.write, pixels.tobytes()))
    try:
        async for event in job.results():
            yield event
    finally:
        await cancel(job.task)
    cut = [draft for draft in captions.drafts if draft.finish and not draft.finish.stopped]
    warnings += [_cut_warning(draft, options) for draft in cut]
    reason = FINISH_REASON_LENGTH if cut else FINISH_REASON_STOP
    yield Event(done=Done(finish_reason=reason, warnings=warnings))


class _Captions:
    def __init__(self, request: Request, options: VisionOptions) -> None:
        self._request = request
        self._options = options
        self._segments_sent = 0
        self.drafts = [self._new_draft(window) for window in range(len(options.prompts))]

    async def write(self, pixels: bytes, send: _Send) -> None:
        beams = self._options.beams
        async for attempt in self._request.attempts():
            with attempt:
                drafts = self._restart_unfinished(send)
                at_once = min(len(drafts), max(self._request.model.max_beams // beams, 1))
                async with self._request.lease(pixels, sequences=at_once * beams) as lease:
                    await lease.encode()
                    waiting = iter(drafts)
                    try:
                        async with asyncio.TaskGroup() as group:
                            for first in range(0, at_once * beams, beams):
                                group.create_task(self._decode_in_turn(lease, first, waiting, send))
                    except ExceptionGroup as failures:
                        raise failures.exceptions[0] from None

    async def _decode_in_turn(
        self, lease: ReplicaLease, first: int, waiting: Iterator[CaptionDraft], send: _Send
    ) -> None:
        """Takes the next waiting caption whenever the sequences from `first` on are free."""
        for draft in waiting:
            responses = lease.decode(draft.prompt.tokens, draft.prompt.params, first)
            async with contextlib.aclosing(responses):
                async for response in responses:
                    if delta := draft.add(response):
                        send(Event(delta=delta))
            self._send_segments_in_order(send)

    def _send_segments_in_order(self, send: _Send) -> None:
        for draft in self.drafts[self._segments_sent :]:
            if draft.finish is None:
                break
            send(Event(segment=draft.segment))
            self._segments_sent += 1

    def _restart_unfinished(self, send: _Send) -> list[CaptionDraft]:
        for window, draft in enumerate(self.drafts):
            if draft.finish is None and draft.segment.tokens:
                send(Event(retract=Retract(window=window, reason="revised")))
                self.drafts[window] = self._new_draft(window)
        return [draft for draft in self.drafts if draft.finish is None]

    def _new_draft(self, window: int) -> CaptionDraft:
        return CaptionDraft(self._request.model.tokenizer, self._options.prompts[window], window)


def _cut_warning(draft: CaptionDraft, options: VisionOptions) -> str:
    which = f"caption {draft.segment.window}" if len(options.prompts) > 1 else "the caption"
    count = len(draft.segment.tokens)
    full = len(draft.prompt.tokens) + count >= options.spec.max_target_positions
    limit = "the model's limit" if full else "max_new_tokens"
    return f"{which} was cut after {count} tokens, at {limit}"
