"""Internal: the HTTP port, a thin layer over the gateway's own calls, keys and limits."""

from fastapi import FastAPI, HTTPException, Response, WebSocket
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from slotstream.gateway.core import Gateway
from slotstream.gateway.http import conversions, errors, openai, page, realtime


def create_app(gateway: Gateway) -> FastAPI:
    # FastAPI's documentation pages would load their scripts from other hosts.
    app = FastAPI(title="Slotstream", openapi_url=None)
    app.state.gateway = gateway
    app.add_middleware(errors.CancelOnDisconnect)
    errors.install(app)
    for router in (openai.router, realtime.router, page.router, conversions.router):
        app.include_router(router)

    @app.api_route("/healthz", methods=["GET", "HEAD"])
    async def alive() -> Response:
        return PlainTextResponse("ok\n")

    @app.api_route("/readyz", methods=["GET", "HEAD"])
    async def ready(model: str = "") -> Response:
        if model == "*":
            served = gateway.serves("speech") or gateway.serves("vision")
        else:
            served = gateway.serves_model(model) if model else gateway.ready
        return PlainTextResponse("ready\n") if served else PlainTextResponse("not ready\n", 503)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(await gateway.metrics_text(), media_type=CONTENT_TYPE_LATEST)

    @app.websocket("/{_:path}")
    async def unknown(socket: WebSocket) -> None:
        raise HTTPException(404, "there is no WebSocket here; OpenAI's is at /v1/realtime")

    return app
