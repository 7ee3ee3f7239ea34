"""OpenAI's routes for audio and models, and a route for captions in their shape."""

import asyncio
import math
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import asdict
from typing import Annotated, Any, Literal

import grpc
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from pydantic import Field
from tokenizers import Tokenizer

from slotstream import subtitles
from slotstream.client.messages import read
from slotstream.client.options import (
    CaptionOptions,
    TranscribeOptions,
    caption_options,
    transcribe_options,
)
from slotstream.client.results import Caption, Segment, Transcript
from slotstream.errors import SlotstreamError
from slotstream.gateway.auth import Caller
from slotstream.gateway.core import Gateway
from slotstream.gateway.http import forms, replies
from slotstream.gateway.http.access import TheCaller, TheGateway
from slotstream.gateway.http.errors import BadField
from slotstream.gateway.requests.results import collect_caption, collect_transcript
from slotstream.gateway.speech.options import language_code, language_name
from slotstream.subtitles.rules import LINE_WIDTH, SubtitleOptions, SubtitleRules
from slotstream_protos.v1 import events_pb2
from slotstream_protos.v1.events_pb2 import Event

_Format = Literal["json", "text", "srt", "vtt", "verbose_json"]
_Granularities = Sequence[Literal["word", "segment"]]
_LineWidth = Annotated[int, Field(ge=2, le=1000)]
_Include = Sequence[Literal["logprobs"]]
# OpenAI's fields for telling speakers apart.
_REFUSED = ("known_speaker_names", "known_speaker_references")

router = APIRouter()


@router.post("/v1/audio/transcriptions")
async def transcriptions(
    request: Request, gateway: TheGateway, caller: TheCaller, cleanup: forms.Cleanup
) -> Response:
    form = await forms.receive(request, gateway, caller, cleanup)
    return await _answer(form, form.take_options(TranscribeOptions), gateway, caller, cleanup)


@router.post("/v1/audio/translations")
async def translations(
    request: Request, gateway: TheGateway, caller: TheCaller, cleanup: forms.Cleanup
) -> Response:
    form = await forms.receive(request, gateway, caller, cleanup)
    options = {**form.take_options(TranscribeOptions), "task": "translate"}
    return await _answer(form, options, gateway, caller, cleanup)


async def _answer(
    form: forms.Form,
    options: dict[str, Any],
    gateway: Gateway,
    caller: Caller,
    cleanup: AsyncExitStack,
) -> Response:
    format = form.take("response_format", _Format, "json")
    streamed = form.take("stream", bool, False)
    rules = _take_subtitle_rules(form)
    names = form.take("channel_names", Sequence[str], ())
    if names and not options["split_channels"]:
        raise BadField("channel_names", "needs split_channels")
    names = names if options["split_channels"] else None
    if streamed and format not in ("json", "text"):
        raise BadField("response_format", f"must be json or text when streaming, not {format}")
    _take_openai_fields(form, format, options)
    tokenizer = None
    if form.take("include", _Include):
        if format not in ("json", "verbose_json") and not streamed:
            raise BadField("include", "needs response_format json or verbose_json")
        tokenizer = gateway.tokenizer(options["model"] or "")

    events = gateway.transcribe(caller, transcribe_options(options), form.chunks(), form.size)
    if streamed:
        translate = _FinalText(tokenizer).translate
        return await replies.stream(events, translate, cleanup, form.warnings())
    transcript = read(Transcript, await collect_transcript(events))
    response: Response
    match format:
        case "text":
            response = PlainTextResponse(
                subtitles.to_text(transcript.segments, channel_names=names)
            )
        case "srt" | "vtt":
            write = subtitles.to_srt if format == "srt" else subtitles.to_vtt
            # An hour of speech takes about a second.
            text = await asyncio.to_thread(write, transcript.segments, channel_names=names, **rules)
            response = Response(text, media_type="text/plain" if format == "srt" else "text/vtt")
        case _:
            body = _brief(transcript) if format == "json" else _verbose(transcript, options)
            response = JSONResponse(body | _logprobs(tokenizer, transcript.segments))
    warnings = transcript.warnings + form.warnings()
    return replies.with_headers(response, transcript.request_id, warnings)


def _take_subtitle_rules(form: forms.Form) -> dict[str, Any]:
    kinds = SubtitleOptions.__annotations__.items()
    given = {name: value for name, kind in kinds if (value := form.take(name, kind)) is not None}
    try:
        return asdict(SubtitleRules(form.take("max_line_width", _LineWidth, LINE_WIDTH), **given))
    except ValueError as error:
        name, _, problem = str(error).partition(" ")
        raise BadField(name, problem) from None


def _take_openai_fields(form: forms.Form, format: str, options: dict[str, Any]) -> None:
    for name in _REFUSED:
        if form.take(name, str):
            raise BadField(name, "is not supported by this server's models")
    form.take("chunking_strategy", str)  # Audio is always cut at pauses.
    options["hotwords"] = form.take("keywords", Sequence[str], options["hotwords"])
    candidates = form.take("languages", Sequence[str], options["language_candidates"])
    options["language_candidates"] = candidates
    if "word" in form.take("timestamp_granularities", _Granularities, ()):
        if format in ("json", "text"):
            raise BadField("timestamp_granularities", "needs response_format verbose_json")
        options["word_timestamps"] = True
    if format in ("srt", "vtt") and options["word_timestamps"] is None:
        options["word_timestamps"] = True


def _brief(transcript: Transcript) -> replies.Json:
    usage = {"type": "duration", "seconds": math.ceil(transcript.duration)}
    return {"text": transcript.text, "languages": _languages(transcript.language), "usage": usage}


def _languages(code: str) -> list[replies.Json]:
    return [{"code": code}] if code else []


def _logprobs(
    tokenizer: Tokenizer | None, segments: Sequence[Segment | events_pb2.Segment]
) -> replies.Json:
    """Returns the field `logprobs`, if there is a tokenizer to make it with."""
    if tokenizer is None:
        return {}
    scored = (replies.token_logprobs(tokenizer, s.tokens, s.logprobs) for s in segments)
    return {"logprobs": [entry for entries in scored for entry in entries]}


def _verbose(transcript: Transcript, options: dict[str, Any]) -> replies.Json:
    target = language_code(options["target_language"] or "")
    translated = options["task"] == "translate" or bool(target)
    body = {
        "task": "translate" if translated else "transcribe",
        "language": language_name((target or "en") if translated else transcript.language),
        "duration": transcript.duration,
        **_brief(transcript),
        "segments": [_segment(segment) for segment in transcript.segments],
        "warnings": transcript.warnings,
    }
    if options["word_timestamps"]:
        body["words"] = [{**asdict(word), "word": word.word.strip()} for word in transcript.words]
    return body


def _segment(segment: Segment) -> replies.Json:
    fields = vars(segment).items()
    return {name: value for name, value in fields if name not in ("words", "window", "logprobs")}


class _FinalText:
    """OpenAI's events cannot take text back, so its deltas are our segments."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._segments: list[events_pb2.Segment] = []

    def translate(self, event: Event) -> replies.Json | None:
        if event.HasField("done"):
            return {
                "type": "transcript.text.done",
                "text": "".join(segment.text for segment in self._segments).strip(),
                "languages": _languages(event.done.language),
                "warnings": list(event.done.warnings),
                **_logprobs(self._tokenizer, self._segments),
            }
        if delta := event.segment.text if self._segments else event.segment.text.lstrip():
            self._segments.append(event.segment)
            logprobs = _logprobs(self._tokenizer, [event.segment])
            return {"type": "transcript.text.delta", "delta": delta, **logprobs}
        return None


@router.post("/v1/images/captions")
async def captions(
    request: Request, gateway: TheGateway, caller: TheCaller, cleanup: forms.Cleanup
) -> Response:
    form = await forms.receive(request, gateway, caller, cleanup, "caption")
    options = caption_options(form.take_options(CaptionOptions))
    format = form.take("response_format", Literal["json", "text"], "json")
    streamed = form.take("stream", bool, False)
    events = gateway.caption(caller, options, form.chunks(), form.size)
    if streamed:
        return await replies.stream(events, replies.event_json, cleanup, form.warnings())
    caption = read(Caption, await collect_caption(events))
    texts = [segment.text for segment in caption.captions]
    response = (
        JSONResponse({**vars(caption), "captions": texts})
        if format == "json"
        else PlainTextResponse("".join(f"{text}\n" for text in texts))
    )
    return replies.with_headers(response, caption.request_id, caption.warnings + form.warnings())


@router.get("/v1/models")
async def list_models(gateway: TheGateway, _: TheCaller) -> replies.Json:
    return {"object": "list", "data": list(_entries(gateway).values())}


@router.get("/v1/models/{name:path}")
async def retrieve_model(name: str, gateway: TheGateway, _: TheCaller) -> replies.Json:
    entries = _entries(gateway)
    if name not in entries:
        message = f"model {name[:100]!r} is not served; served: {', '.join(entries)}"
        raise SlotstreamError(grpc.StatusCode.NOT_FOUND, message)
    return entries[name]


def _entries(gateway: Gateway) -> dict[str, replies.Json]:
    return {
        name: {
            "id": name,
            "object": "model",
            # The SDKs require a date, and a checkpoint has none.
            "created": 0,
            "owned_by": "slotstream",
            "root": model.name,
            "kind": model.kind,
            "abilities": list(model.abilities),
            "languages": list(model.languages),
            "target_languages": list(model.target_languages),
        }
        for model in gateway.list_models().models
        for name in (model.name, *model.aliases)
    }
