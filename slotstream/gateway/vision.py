"""Captions one image for each of its prompts, on one lease and one encoder pass."""

import asyncio
import contextlib
import copy
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from model_runtime.config import VisionSpec
from slotstream.errors import invalid
from slotstream.gateway.media.image import ImageReader
from slotstream.gateway.models import ServedModel
from slotstream.gateway.replicas.lease import ReplicaLease
from slotstream.gateway.requests.budget import MediaCalls
from slotstream.gateway.requests.request import Request
from slotstream.gateway.requests.tasks import StreamingTask, cancel
from slotstream.gateway.text.alt_text import AltTextEditor
from slotstream.gateway.text.sampling_params import read_sampling_params
from slotstream_protos.internal.decoder_pb2 import DecodeResponse, Finish, Phrase, SamplingParams
from slotstream_protos.v1 import events_pb2
from slotstream_protos.v1.events_pb2 import Done, Event, Retract, Segment, TextDelta
from slotstream_protos.v1.vision_pb2 import CaptionOptions

MAX_PROMPTS = 64
MAX_PROMPT_CHARACTERS = 10_000
# Several times an ordinary caption, so that only one that repeats itself is cut.
DEFAULT_NEW_TOKENS = 64

# Gives the text that new tokens add, which never changes. True marks the end of a text.
Detokenizer = Callable[[Sequence[int], bool], str]
_Send = Callable[[Event], None]


@dataclass(frozen=True)
class Prompt:
    text: str  # as it begins the caption
    tokens: list[int]  # with the start token
    params: SamplingParams


class VisionAdapter(ABC):
    """One request's checked prompts, and what the caption pipeline asks of a model family."""

    invented_words: Sequence[str] = ()  # The model writes them, and they mean nothing.

    def __init__(self, model: ServedModel, asked: CaptionOptions) -> None:
        assert isinstance(model.spec, VisionSpec)
        self.spec, self.tokenizer = model.spec, model.tokenizer
        if len(asked.prompts) > MAX_PROMPTS:
            raise invalid(f"there are {len(asked.prompts)} prompts, and the limit is {MAX_PROMPTS}")
        params = read_sampling_params(model, asked.decoding)
        if not params.HasField("max_new_tokens"):
            params.max_new_tokens = params.min_new_tokens + DEFAULT_NEW_TOKENS
        self.alt_text = asked.alt_text
        unwanted = self.invented_words if asked.alt_text else ()
        params.suppressed.extend(self.suppressed([*asked.decoding.suppress_words, *unwanted]))
        self.beams = max(params.num_beams, 1)
        self.prompts = [self._read(model.name, text, params) for text in asked.prompts or [""]]

    @abstractmethod
    def prompt(self, text: str) -> list[int]:
        """Returns the tokens that a caption beginning with this text is decoded from."""

    @abstractmethod
    def suppressed(self, words: Sequence[str]) -> list[Phrase]:
        """Returns spellings of these words that the model uses, and its tokenizer does not."""

    @abstractmethod
    def detokenizer(self) -> Detokenizer:
        """Returns a new one, for one caption."""

    def _read(self, model: str, text: str, shared_params: SamplingParams) -> Prompt:
        if len(text) > MAX_PROMPT_CHARACTERS:
            limit = MAX_PROMPT_CHARACTERS
            raise invalid(f"a prompt has {len(text)} characters, and the limit is {limit}")
        tokens, positions = self.prompt(text), self.spec.max_target_positions
        room, needed = positions - len(tokens), max(shared_params.min_new_tokens, 1)
        if room < needed:
            raise invalid(
                f"a prompt of {len(tokens) - 1} tokens leaves no room for {needed} more: "
                f"the limit of {model} is {positions - 1} for a prompt and its caption"
            )
        params = copy.deepcopy(shared_params)
        params.max_new_tokens = min(params.max_new_tokens, room)
        return Prompt(" ".join(text.split()), tokens, params)


class CaptionDraft:
    """One caption as its tokens arrive. Its deltas, joined, are exactly its segment's text."""

    def __init__(self, adapter: VisionAdapter, window: int) -> None:
        self.prompt = prompt = adapter.prompts[window]
        self.segment = Segment(id=window, window=window, temperature=prompt.params.temperature)
        self.finish: Finish | None = None
        self._detokenize = adapter.detokenizer()
        # The prompt is given back as it was typed, which the tokenizer would not do.
        self._detokenize(prompt.tokens, True)
        self._unsent = prompt.text
        self._editor = AltTextEditor() if adapter.alt_text else None

    def add(self, response: DecodeResponse) -> TextDelta | None:
        segment = self.segment
        segment.tokens.extend(response.tokens)
        segment.logprobs.extend(response.logprobs)
        text = self._detokenize(response.tokens, response.HasField("finish"))
        if response.HasField("finish"):
            self.finish = response.finish
            scored = len(segment.tokens) + response.finish.stopped
            segment.avg_logprob = response.finish.sum_logprob / max(scored, 1)
        elif not response.tokens:
            return None
        text, self._unsent = self._unsent + text, ""
        if self._editor:
            text = self._editor.add(text, self.finish is not None)
        if not segment.text:
            text = text.lstrip()
        segment.text += text
        if not text and not response.tokens:
            return None
        return TextDelta(
            text=text, token_ids=response.tokens, logprobs=response.logprobs, window=segment.window
        )


async def caption(
    request: Request, adapter: VisionAdapter, file: BinaryIO
) -> AsyncGenerator[Event, None]:
    """Every event after Started. A prompt's window is its place among the prompts."""
    spec, limit = adapter.spec, request.settings.max_image_pixels
    with MediaCalls(request.budgets.threads) as calls:
        arguments = file, spec.image_size, spec.resample, limit
        reader = await request.read_media(calls, ImageReader, *arguments)
        await request.take_memory(reader.memory_bytes, until=calls)
        pixels = await request.read_media(calls, reader.read)
    await request.wait_for_model()  # Its size says how many prompts run at once.
    captions = _Captions(request, adapter, pixels.data)
    # The limits on prompts and tokens bound what waits for a slow reader.
    writer = StreamingTask[Event](lambda send: request.retrying(lambda: captions.attempt(send)))
    try:
        async for event in writer.results():
            yield event
    finally:
        await cancel(writer.task)
    cut = [draft for draft in captions.drafts if draft.finish and not draft.finish.stopped]
    warnings = reader.warnings + [_cut_warning(draft, adapter) for draft in cut]
    reason = events_pb2.FINISH_REASON_LENGTH if cut else events_pb2.FINISH_REASON_STOP
    yield Event(done=Done(finish_reason=reason, warnings=warnings))


class _Captions:
    def __init__(self, request: Request, adapter: VisionAdapter, pixels: memoryview) -> None:
        self._request = request
        self._pixels = pixels
        self._adapter = adapter
        self._segments_sent = 0
        self.drafts = [CaptionDraft(adapter, window) for window in range(len(adapter.prompts))]

    async def attempt(self, send: _Send) -> None:
        beams = self._adapter.beams
        drafts = self._restart_unfinished(send)
        at_once = min(len(drafts), max(self._request.model.max_beams // beams, 1))
        async with self._request.lease(self._pixels, sequences=at_once * beams) as lease:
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
                self.drafts[window] = CaptionDraft(self._adapter, window)
        return [draft for draft in self.drafts if draft.finish is None]


def _cut_warning(draft: CaptionDraft, adapter: VisionAdapter) -> str:
    which = f"caption {draft.segment.window + 1}" if len(adapter.prompts) > 1 else "the caption"
    count = len(draft.segment.tokens)
    full = len(draft.prompt.tokens) + count >= adapter.spec.max_target_positions
    limit = "the model's limit" if full else "max_new_tokens"
    return f"{which} was cut after {count} tokens, at {limit}"
