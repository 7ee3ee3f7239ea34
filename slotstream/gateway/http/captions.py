"""The route for captions, shaped like the audio routes."""

from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse

from slotstream.client.messages import read
from slotstream.client.options import CaptionOptions, caption_options
from slotstream.client.results import Caption
from slotstream.gateway.http import forms, replies
from slotstream.gateway.http.access import TheCaller, TheGateway
from slotstream.gateway.results import collect_caption

router = APIRouter()


@router.post("/v1/images/captions")
async def captions(
    request: Request, gateway: TheGateway, caller: TheCaller, cleanup: forms.Cleanup
) -> Response:
    form = await forms.receive(request, gateway, cleanup, "caption")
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
