"""Turns the events of one live request into Realtime's. A turn is an item of the conversation."""

import uuid
from collections import defaultdict
from collections.abc import Iterator

from tokenizers import Tokenizer

from slotstream.gateway.http import errors
from slotstream.gateway.http.realtime.session import Session
from slotstream.gateway.http.replies import Json, token_logprobs
from slotstream_protos.v1.events_pb2 import Committed, Event, TextDelta, Turn

_TRANSCRIPTION = "conversation.item.input_audio_transcription"


def new_id(kind: str) -> str:
    return f"{kind}_{uuid.uuid4().hex[:24]}"


class Conversation:
    """What lasts from one request to the next."""

    def __init__(self, *, beta: bool) -> None:
        self.beta = beta
        self.seconds = 0.0  # of all the audio that has been appended
        self.last_item: str | None = None


class Items:
    def __init__(self, conversation: Conversation, session: Session, tokenizer: Tokenizer) -> None:
        self.in_turn = False  # speech has begun, and is not yet committed
        self.turns_end = 0.0  # where the last complete turn ended, on the request's clock
        self._conversation = conversation
        self._offset = conversation.seconds
        self._vad = session.server_vad
        self._tokenizer = tokenizer if session.logprobs else None
        self._ids: defaultdict[int, str] = defaultdict(lambda: new_id("item"))  # by turn
        self._turn = 0  # the one that text belongs to
        self._has_text = False
        self._logprobs: list[Json] = []

    def translate(self, event: Event) -> Iterator[Json]:
        match event.WhichOneof("event"):
            case "speech_started":
                self.in_turn = True
                if self._vad:
                    start = event.speech_started.time - self._vad.prefix_padding_ms / 1000
                    yield {
                        "type": "input_audio_buffer.speech_started",
                        "item_id": self._ids[event.speech_started.turn],
                        "audio_start_ms": self._milliseconds(start),
                    }
            case "speech_stopped" if self._vad:
                end = event.speech_stopped.time + self._vad.silence_seconds
                yield {
                    "type": "input_audio_buffer.speech_stopped",
                    "item_id": self._ids[event.speech_stopped.turn],
                    "audio_end_ms": self._milliseconds(end),
                }
            case "committed":
                self.in_turn = False
                yield from self._commit(event.committed)
            case "delta":
                yield self._delta(event.delta)
            case "turn":
                yield from self._complete(event.turn)

    def fail(self, error: Exception) -> Iterator[Json]:
        """Ends the items that the client knows of, and that will now get no transcript."""
        for turn in sorted(self._ids):
            yield self._about(turn, "failed") | errors.describe(error)[1]

    def _commit(self, committed: Committed) -> Iterator[Json]:
        if committed.cleared:
            yield {"type": "input_audio_buffer.cleared"}
            return
        conversation, id = self._conversation, self._ids[committed.turn]
        after = {"previous_item_id": conversation.last_item}
        conversation.last_item = id
        yield {"type": "input_audio_buffer.committed", "item_id": id, **after}
        item = {
            "id": id,
            "object": "realtime.item",
            "type": "message",
            "status": "completed",
            "role": "user",
            "content": [{"type": "input_audio", "transcript": None}],
        }
        for verb in ("created",) if conversation.beta else ("added", "done"):
            yield {"type": f"conversation.item.{verb}", "item": item, **after}

    def _delta(self, delta: TextDelta) -> Json:
        text = delta.text if self._has_text else delta.text.lstrip()
        self._has_text = True
        event: Json = self._about(self._turn, "delta") | {"delta": text}
        if self._tokenizer:
            event["logprobs"] = token_logprobs(self._tokenizer, delta.token_ids, delta.logprobs)
            self._logprobs += event["logprobs"]
        return event

    def _complete(self, turn: Turn) -> Iterator[Json]:
        # Clients gather deltas until an item completes, so one that had some must, even if cleared.
        if self._has_text or not turn.cleared:
            kept = bool(turn.text) and not turn.cleared
            event = self._about(turn.id, "completed") | {
                "transcript": turn.text if kept else "",
                "languages": [{"code": turn.language}] if kept else [],
                "usage": {"type": "duration", "seconds": round(turn.end - turn.start, 3)},
            }
            if self._tokenizer:
                event["logprobs"] = self._logprobs if kept else []
            if turn.warnings:
                event["warnings"] = list(turn.warnings)
            yield event
        self._ids.pop(turn.id, None)
        self.turns_end = turn.end
        self._turn, self._has_text, self._logprobs = turn.id + 1, False, []

    def _about(self, turn: int, verb: str) -> Json:
        return {"type": f"{_TRANSCRIPTION}.{verb}", "item_id": self._ids[turn], "content_index": 0}

    def _milliseconds(self, time: float) -> int:
        """Counts over all of the connection's audio."""
        return round(1000 * min(max(self._offset + time, 0), self._conversation.seconds))
