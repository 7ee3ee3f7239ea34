"""The way of a window: lease, encode, decode until the text is sound, give it times."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from slotstream.gateway.replicas.lease import ReplicaLease
from slotstream.gateway.requests.request import Request
from slotstream.gateway.speech import fallback
from slotstream.gateway.speech.fallback import DecodingResult
from slotstream.gateway.speech.language import Language
from slotstream.gateway.speech.options import SpeechOptions
from slotstream.gateway.speech.passage import PassageWriter, WindowResult
from slotstream.gateway.speech.windows import Window, measured
from slotstream.gateway.text.deltas import TranscriptDraft
from slotstream_protos.internal.decoder_pb2 import SamplingParams

# Windows of one request that may wait for a slot or the encoder. Two keep the encoder busy, and
# another request's window never waits behind more.
_QUEUED_WINDOWS = 2
# Text that needed a higher temperature is too doubtful to prompt the next window with.
_MAX_CONTEXT_TEMPERATURE = 0.5


@dataclass
class Channel:
    language: Language
    earlier: list[int]  # the text that prompts the next window


class Transcriber:
    """Transcribes the windows of one request, several at once if asked to."""

    def __init__(self, request: Request, options: SpeechOptions, channels: int) -> None:
        self._request = request
        self._options = options
        self._tokenizer = request.model.tokenizer
        self._queued = asyncio.Semaphore(_QUEUED_WINDOWS)
        self.channels = [
            Channel(Language(options), options.prompts.prompt) for _ in range(channels)
        ]

    def is_ready_for(self, channel: int) -> bool:
        """Whether a window can start before the channel's earlier windows have ended."""
        independent = not self._options.condition_on_previous_text
        return independent and self.channels[channel].language.settled

    async def transcribe(
        self, window: Window, draft: TranscriptDraft, send: Callable[[WindowResult], None]
    ) -> None:
        """Sends one passage, and more if decoding stops before the speech does."""
        rest: Window | None = window
        prefix_tokens: list[int] = []
        while rest is not None:
            passage = await self._survive_lost_replicas(rest, prefix_tokens, draft)
            tokens = [token for cue in passage.cues for token in cue.tokens]
            draft.show(tokens, [logprob for cue in passage.cues for logprob in cue.logprobs])
            draft.forget()
            self._remember(passage, tokens)
            send(passage)
            rest, prefix_tokens = passage.rest, tokens if passage.interrupted else []

    async def _survive_lost_replicas(
        self, window: Window, prefix_tokens: list[int], draft: TranscriptDraft
    ) -> WindowResult:
        async for attempt in self._request.attempts():
            with attempt:
                draft.retract("revised")
                passage = await self._run(window, prefix_tokens, draft, full=False)
                passage = passage or await self._run(window, prefix_tokens, draft, full=True)
                assert passage is not None
                return passage
        raise AssertionError("the last attempt raises")

    async def _run(
        self, window: Window, prefix_tokens: list[int], draft: TranscriptDraft, *, full: bool
    ) -> WindowResult | None:
        """`prefix_tokens` is the start of a sentence that the window goes on with.

        None: the text is bad, and the cached tail may be to blame.
        """
        options, channel = self._options, self.channels[window.channel]
        async with self._encoded(window, full=full) as lease:
            language = await channel.language.of(window, lease)
            remembered = options.condition_on_previous_text
            prompt = options.prompts.context(
                channel.earlier + ([] if remembered else prefix_tokens)
            )
            prompt += options.prompts.start(language, timestamps=options.timestamps)
            params = fallback.first_params(options, prompt)
            hypothesis = await self._decode(lease, prompt, params, draft)

            if hypothesis.no_speech_prob > options.thresholds.no_speech:
                window = await measured(window)
            failed = not hypothesis.passes(options.thresholds)
            if failed and options.fallback and lease.approximate and not full:
                self._request.count_fallback()
                draft.retract("fallback")
                return None
            if self._is_silent(window, hypothesis):
                draft.retract("no_speech")
                channel.language.forget(window)
                return WindowResult(window, hypothesis)
            if failed and options.fallback:
                if not full:
                    self._request.count_fallback()
                hypothesis = await self._fall_back(lease, hypothesis, params, draft)
            writer = PassageWriter(options, self._tokenizer, lease, language)
            return await writer.write(window, hypothesis, prefix_tokens)

    @contextlib.asynccontextmanager
    async def _encoded(self, window: Window, *, full: bool) -> AsyncIterator[ReplicaLease]:
        beams = max(1, self._options.params.num_beams)
        async with contextlib.AsyncExitStack() as stack:
            async with self._queued:
                leasing = self._request.lease(window.samples.tobytes(), sequences=beams, full=full)
                lease = await stack.enter_async_context(leasing)
                await lease.encode()
            yield lease

    async def _decode(
        self, lease: ReplicaLease, prompt: list[int], params: SamplingParams, draft: TranscriptDraft
    ) -> DecodingResult:
        spec = self._options.spec
        return await fallback.decode(lease, spec, self._tokenizer, prompt, params, draft.add)

    def _is_silent(self, window: Window, hypothesis: DecodingResult) -> bool:
        """True if `no_speech_prob` is high, and `avg_logprob` is low or the VAD finds no speech."""
        thresholds = self._options.thresholds
        if window.clear and thresholds.spare_clear_speech:
            return False
        doubted = hypothesis.unsure(thresholds) or not window.speech
        return hypothesis.no_speech_prob > thresholds.no_speech and doubted

    async def _fall_back(
        self,
        lease: ReplicaLease,
        first: DecodingResult,
        params: SamplingParams,
        draft: TranscriptDraft,
    ) -> DecodingResult:
        tried = [first]
        for warmer in fallback.warmer_params(params):
            draft.retract("fallback")
            tried.append(await self._decode(lease, first.prompt, warmer, draft))
            if tried[-1].passes(self._options.thresholds):
                return tried[-1]
        return fallback.least_bad(tried, self._options.thresholds)

    def _remember(self, passage: WindowResult, tokens: list[int]) -> None:
        options, channel = self._options, self.channels[passage.window.channel]
        if not options.condition_on_previous_text:
            return
        doubtful = passage.hypothesis.temperature > _MAX_CONTEXT_TEMPERATURE
        if tokens and (doubtful or passage.hypothesis.repeats(options.thresholds)):
            channel.earlier = options.prompts.prompt
        else:
            channel.earlier = options.prompts.trim(channel.earlier + tokens)
