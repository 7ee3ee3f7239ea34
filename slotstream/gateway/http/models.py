"""OpenAI's routes that list models. Every name that a request may use is an entry."""

import grpc
from fastapi import APIRouter

from slotstream.errors import SlotstreamError
from slotstream.gateway.core import Gateway
from slotstream.gateway.http.access import TheCaller, TheGateway
from slotstream.gateway.http.replies import Json

router = APIRouter(prefix="/v1/models")


@router.get("")
async def list_models(gateway: TheGateway, _: TheCaller) -> Json:
    return {"object": "list", "data": list(_entries(gateway).values())}


@router.get("/{name:path}")
async def retrieve_model(name: str, gateway: TheGateway, _: TheCaller) -> Json:
    entries = _entries(gateway)
    if name not in entries:
        message = f"model {name[:100]!r} is not served; served: {', '.join(entries)}"
        raise SlotstreamError(grpc.StatusCode.NOT_FOUND, message)
    return entries[name]


def _entries(gateway: Gateway) -> dict[str, Json]:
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
        }
        for model in gateway.list_models().models
        for name in (model.name, *model.aliases)
    }
