"""The live transcriber, behind every front end: text during speech, and segments at pauses."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass

import grpc

from slotstream.errors import SlotstreamError, invalid
from slotstream.gateway.media.excerpt import Excerpt
from slotstream.gateway.requests.request import Request
from slotstream.gateway.requests.tasks import cancel
from slotstream.gateway.speech.adapter import SpeechAdapter, WindowResult
from slotstream.gateway.speech.interim import InterimText
from slotstream.gateway.speech.listener import Listener, LiveInput, Pass, TurnEnd
from slotstream.gateway.speech.transcriber import Transcriber
from slotstream.gateway.speech.transcript import TranscriptBuilder, Update
from slotstream.gateway.speech.windows import Window
from slotstream.gateway.text.detokenizer import TranscriptDraft
from slotstream_protos.v1.events_pb2 import Event, Turn
from slotstream_protos.v1.speech_pb2 import LiveMode

_MEMORY_BYTES = 2 << 20  # the window that is being spoken, and one that has ended


def transcribe_live(
    request: Request, adapter: SpeechAdapter, mode: LiveMode, inputs: AsyncIterator[LiveInput]
) -> AsyncGenerator[Event, None]:
    """Checks the options at once, and gives every event after Started."""
    if adapter.options.split_channels or adapter.options.track is not None:
        raise invalid("live audio has one channel and one track: unset split_channels and track")
    if adapter.options.excerpt != Excerpt():
        raise invalid("live audio is transcribed whole: unset start_seconds and end_seconds")
    request.live = True
    if mode.committed_text:  # A pass that continues from given words cannot place timestamps.
        adapter.options.timestamps = False
    return LiveTranscriber(request, adapter, mode).events(inputs)


@dataclass(frozen=True)
class _Final:
    """A window's final text, which may have been made before the window was known to end."""

    window: Window
    results: list[WindowResult]
    context: list[int]  # the channel's, once this text stands

    def covers(self, window: Window) -> bool:
        return (window.offset, window.speech) == (self.window.offset, self.window.speech)


class LiveTranscriber:
    """One task listens, so that speech events are prompt. Another runs one pass at a time."""

    def __init__(self, request: Request, adapter: SpeechAdapter, mode: LiveMode) -> None:
        self._request = request
        self._adapter = adapter
        self._outbox: asyncio.Queue[Event | None] = asyncio.Queue()
        self._listener = Listener(request, adapter, mode, self._outbox)
        self._transcriber = Transcriber(request, adapter, channels=1)
        self._channel = self._transcriber.channels[0]
        self._transcript = TranscriptBuilder(adapter, channels=1)
        self._draft = TranscriptDraft(adapter.tokenizer, 0, self._send, streamed=False)
        self._interim = InterimText(
            request, adapter, self._channel, self._listener.endpointing, mode.committed_text
        )
        self._early: _Final | None = None
        self._turn = Turn() if mode.turn_events else None

    async def events(self, inputs: AsyncIterator[LiveInput]) -> AsyncGenerator[Event, None]:
        self._request.budgets.memory.take_for_live(
            _MEMORY_BYTES, until=(held := contextlib.ExitStack())
        )
        listening = asyncio.create_task(self._listen(inputs))
        working = asyncio.create_task(self._work())
        working.add_done_callback(lambda _: self._outbox.put_nowait(None))
        try:
            while (event := await self._outbox.get()) is not None:
                yield event
                self._outbox.task_done()
            if working.done():
                working.result()
            await listening
        finally:
            with held:
                await cancel(listening, working)
        for event in self._transcript.finish(self._listener.seconds, [self._channel.language]):
            yield event

    async def _listen(self, inputs: AsyncIterator[LiveInput]) -> None:
        """What was said before bad input still gets its text. A caller who left waits for none."""
        try:
            await self._listener.listen(inputs)
        except SlotstreamError as error:
            if error.code == grpc.StatusCode.CANCELLED:
                self._outbox.put_nowait(None)
            raise

    async def _work(self) -> None:
        while work := await self._listener.next_work():
            match work:
                case Pass("interim", window):
                    await self._interim.read(window, wanted=lambda: not self._listener.has_ended)
                    self._show_interim()
                case Pass("early", window):
                    self._early = await self._transcribe(window)
                    self._interim.revise(window, self._early.results)
                    self._show_interim()
                case Pass("final", window):
                    await self._finish(window)
                case TurnEnd():
                    self._end_turn(work)
            await self._outbox.join()

    def _show_interim(self) -> None:
        if self._listener.interim_results and (text := self._interim.text()):
            self._draft.show(*text)

    async def _transcribe(self, window: Window) -> _Final:
        """Makes the final text, and leaves no trace of it in what prompts the next pass."""
        results: list[WindowResult] = []
        before = self._channel.context
        unseen = TranscriptDraft(self._adapter.tokenizer, 0, lambda _: None, streamed=False)
        await self._transcriber.transcribe(self._interim.continued(window), unseen, results.append)
        after, self._channel.context = self._channel.context, before
        return _Final(window, results, after)

    async def _finish(self, window: Window) -> None:
        final = self._early
        if final is None or not final.covers(window):
            final = await self._transcribe(window)
        self._channel.context = final.context
        self._forget_window()
        for result in final.results:
            self._draft.show(*result.text())
            self._draft.forget()
            if self._turn is not None:
                self._turn.warnings.extend(self._transcript.warnings(result))
                self._turn.language = result.language if result.segments else self._turn.language
            self._send(result)

    def _end_turn(self, end: TurnEnd) -> None:
        if end.cleared:
            self._draft.withdraw("cleared")
            self._forget_window()
        if (turn := self._turn) is not None:
            turn.id, turn.start, turn.end, turn.cleared = end.id, end.start, end.end, end.cleared
            turn.text = turn.text.strip()
            self._outbox.put_nowait(Event(turn=turn))
            self._turn = Turn()

    def _forget_window(self) -> None:
        self._early = None
        self._interim.forget()

    def _send(self, update: Update) -> None:
        for event in self._transcript.add(update):
            if self._turn is not None:
                self._turn.text += event.segment.text
            self._outbox.put_nowait(event)
