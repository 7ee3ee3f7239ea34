"""The way of a window: lease, encode, decode until the text is sound, give it times."""

import asyncio
import contextlib
import copy
import functools
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace

from slotstream.gateway.media.samples import is_clipped
from slotstream.gateway.replicas.lease import ReplicaLease
from slotstream.gateway.requests.request import Request
from slotstream.gateway.speech.adapter import DecodingResult, SpeechAdapter, WindowResult
from slotstream.gateway.speech.language import Language
from slotstream.gateway.speech.options import SpeechOptions
from slotstream.gateway.speech.second_look import Pieces, look_again, with_doubts
from slotstream.gateway.speech.windows import Window, measured
from slotstream.gateway.text.detokenizer import TranscriptDraft, decode_text
from slotstream_protos.internal.decoder_pb2 import SamplingParams

# Windows of one request that may wait for a slot or the encoder. Two keep the encoder busy, and
# another request's window never waits behind more.
_QUEUED_WINDOWS = 2
# Text that needed a higher temperature is too doubtful to prompt the next window with.
_MAX_CONTEXT_TEMPERATURE = 0.5
_FALLBACK_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
# The most text that a window's speech can plausibly hold: one long word, and a very fast talker.
_SPARE_CHARACTERS, _CHARACTERS_PER_SECOND = 12, 25
# Keeps a loop from holding up live audio's next pass. Bengali and Telugu take about 30.
_LIVE_TOKENS_PER_SECOND = 40

_Halves = tuple[Window, Window]  # to transcribe in place of a window whose text was bad


@dataclass
class Channel:
    language: Language
    context: list[int]  # the text that prompts the next window


def most_live_tokens(options: SpeechOptions, window: Window, prompt: list[int]) -> int:
    plausible = round(_LIVE_TOKENS_PER_SECOND * max(1.0, window.seconds))
    wanted = options.params.max_new_tokens or max(plausible, options.params.min_new_tokens)
    return min(wanted, options.spec.max_target_positions - len(prompt))


class Transcriber:
    """Transcribes the windows of one request, several at once if asked to."""

    def __init__(self, request: Request, adapter: SpeechAdapter, channels: int) -> None:
        self._request = request
        self._adapter = adapter
        self._options = adapter.options
        self._queued = asyncio.Semaphore(_QUEUED_WINDOWS)
        context = adapter.initial_context
        self.channels = [Channel(Language(adapter), context) for _ in range(channels)]

    async def wait_for_room(self) -> None:
        """Returns once a further window would go straight to the queue for slots."""
        await asyncio.sleep(0)  # The last one may not have begun.
        async with self._queued:
            pass

    def is_ready_for(self, channel: int) -> bool:
        """Whether a window can start before the channel's earlier windows have ended."""
        independent = not self._options.condition_on_previous_text
        return independent and self.channels[channel].language.settled

    async def transcribe(
        self, window: Window, draft: TranscriptDraft, send: Callable[[WindowResult], None]
    ) -> None:
        """Sends one result, and more if the window is cut or decoding stops before its end."""
        pending: Pieces = [window]  # the next is last
        prefix_tokens: list[int] = []
        while pending:
            piece = pending.pop()
            if isinstance(piece, Window):
                attempt = functools.partial(self._attempt, piece, prefix_tokens, draft)
                result = await self._request.retrying(attempt)
                pending += (
                    [await measured(h) for h in result[::-1]]
                    if isinstance(result, tuple)
                    else [result]
                )
            elif piece.doubts:
                pending += reversed(await self._look_again(piece))
            else:
                tokens = self._send(piece, draft, send)
                pending += [piece.rest] if piece.rest else []
                prefix_tokens = tokens if piece.interrupted else []

    def _send(
        self, result: WindowResult, draft: TranscriptDraft, send: Callable[[WindowResult], None]
    ) -> list[int]:
        (tokens, logprobs), window = result.text(), result.window
        draft.show(tokens, logprobs)
        draft.forget()
        self._update_context(result, tokens)
        if window.alone and tokens:
            language = self.channels[window.channel].language
            language.accept(window, result.language, result.language_probability)
        clipped = bool(tokens) and is_clipped(window.samples)
        # It may wait long, for earlier windows or for the client.
        send(replace(result, window=window.emptied(), rest=None, clipped=clipped))
        return tokens

    async def _look_again(self, result: WindowResult) -> Pieces:
        async def transcribe(window: Window) -> WindowResult | None:
            unseen = TranscriptDraft(self._adapter.tokenizer, 0, lambda _: None, streamed=False)
            second = await self._request.retrying(lambda: self._attempt(window, [], unseen))
            return None if isinstance(second, tuple) else second

        pieces = await look_again(self._adapter, result, transcribe)
        if not any(isinstance(p, WindowResult) and p.window is result.window for p in pieces):
            self._request.count_fallback()
            self.channels[result.window.channel].language.forget(result.window)
        return [await measured(p) if isinstance(p, Window) else p for p in pieces]

    async def _attempt(
        self, window: Window, prefix_tokens: list[int], draft: TranscriptDraft
    ) -> WindowResult | _Halves:
        draft.retract("revised")
        result = await self._run(window, prefix_tokens, draft, full=False)
        result = result or await self._run(window, prefix_tokens, draft, full=True)
        assert result is not None
        if isinstance(result, tuple) or result.segments:
            return result
        return replace(result, window=await measured(result.window))  # to warn of missed speech

    async def _run(
        self, window: Window, prefix_tokens: list[int], draft: TranscriptDraft, *, full: bool
    ) -> WindowResult | _Halves | None:
        """Returns None if the text is bad, and the cached tail may be to blame."""
        adapter, options, channel = self._adapter, self._options, self.channels[window.channel]
        async with self._encoded(window, full=full) as lease:
            guess = await channel.language.of(window, lease)
            language = window.prefix.language if window.prefix else guess.language
            remembered = options.condition_on_previous_text
            context = channel.context + ([] if remembered else prefix_tokens)
            earlier = None if window.alone else context
            prompt = adapter.prompt(language, earlier, timestamps=options.timestamps)
            params = adapter.sampling_params(window, prompt)
            if self._request.live and not params.HasField("max_new_tokens"):
                params.max_new_tokens = most_live_tokens(options, window, prompt)
            decoded = await adapter.decode(lease, prompt, params, draft.add, window.prefix)

            if options.word_timestamps or adapter.may_be_silent(decoded):
                window = await measured(window)
            falls_back = options.fallback and not decoded.passes
            may_encode_again = options.fallback and lease.approximate and not full
            if may_encode_again and (falls_back or self._says_too_much(window, decoded)):
                self._request.count_fallback()
                draft.retract("fallback")
                return None
            if self._is_silent(window, decoded):
                draft.retract("no_speech")
                if not window.alone:
                    channel.language.forget(window)
                return WindowResult(window, decoded)
            if falls_back:
                if not full:
                    self._request.count_fallback()
                if adapter.retries_in_halves(window) and not window.prefix:
                    draft.retract("fallback")
                    return window.halves()
                decoded = await self._fall_back(lease, window, decoded, params, draft)
            result = await adapter.make_segments(lease, window, language, decoded, prefix_tokens)
            result = replace(result, language=language, language_probability=guess.probability)
            prompted = not window.alone and (adapter.prompted or bool(channel.context))
            return await with_doubts(adapter, lease, result, prompted=prompted)

    @contextlib.asynccontextmanager
    async def _encoded(self, window: Window, *, full: bool) -> AsyncIterator[ReplicaLease]:
        beams = max(1, self._options.params.num_beams)
        async with contextlib.AsyncExitStack() as stack:
            async with self._queued:
                leasing = self._request.lease(window.samples.data, sequences=beams, full=full)
                lease = await stack.enter_async_context(leasing)
                await lease.encode()
            yield lease

    def _says_too_much(self, window: Window, decoded: DecodingResult) -> bool:
        """True if the text is too long for the speech.

        With little else to attend to, a model can invent a confident sentence from the cached tail.
        """
        tokens, _ = self._adapter.text_only(decoded.tokens, decoded.logprobs)
        seconds = window.seconds if window.speech is None else window.speech_after(0)
        most = _SPARE_CHARACTERS + _CHARACTERS_PER_SECOND * seconds
        return len(decode_text(self._adapter.tokenizer, tokens)) > most

    def _is_silent(self, window: Window, decoded: DecodingResult) -> bool:
        """True if the model suspects silence, and `avg_logprob` is low or the VAD agrees."""
        if window.prefix or (window.clear and self._options.thresholds.spare_clear_speech):
            return False
        return self._adapter.may_be_silent(decoded) and (decoded.unsure or not window.speech)

    async def _fall_back(
        self,
        lease: ReplicaLease,
        window: Window,
        first: DecodingResult,
        params: SamplingParams,
        draft: TranscriptDraft,
    ) -> DecodingResult:
        """Returns the first warmer decoding that passes, or else the least bad of all."""
        tried, warmer = [first], copy.deepcopy(params)
        for step, temperature in enumerate(_FALLBACK_TEMPERATURES, start=1):
            if temperature > params.temperature + 0.05:
                # Fixed seeds, so that the same request always gives the same text.
                warmer.seed = (params.seed + step) % 2**64
                warmer.num_beams, warmer.temperature = 1, temperature
                draft.retract("fallback")
                decode = self._adapter.decode
                tried.append(await decode(lease, first.prompt, warmer, draft.add, window.prefix))
                if tried[-1].passes:
                    return tried[-1]
        # A loop is very sure of itself, so likelihood counts only among those without one.
        if sound := [decoded for decoded in tried if not decoded.repeats]:
            return max(sound, key=lambda decoded: decoded.avg_logprob)
        return min(tried, key=lambda decoded: decoded.compression_ratio)

    def _update_context(self, result: WindowResult, tokens: list[int]) -> None:
        if tokens and self._options.condition_on_previous_text:
            channel, decoded = self.channels[result.window.channel], result.decoded
            doubtful = decoded.temperature > _MAX_CONTEXT_TEMPERATURE or decoded.repeats
            context = (channel.context + tokens)[-self._options.spec.max_target_positions :]
            channel.context = self._adapter.initial_context if doubtful else context
