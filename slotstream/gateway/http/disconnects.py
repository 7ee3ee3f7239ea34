"""Cancels a handler whose client has gone, which an ASGI server does not do by itself."""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send


class CancelOnDisconnect:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        body_read = asyncio.Event()
        answered = False

        async def receive_body() -> Message:
            if not body_read.is_set():
                message = await receive()
                if not message.get("more_body"):
                    body_read.set()
                if message["type"] == "http.request":
                    return message
            # What follows the body is the watcher's to hear.
            return await asyncio.Future[Message]()

        async def send_answer(message: Message) -> None:
            nonlocal answered
            answered = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        async def watch() -> None:
            await body_read.wait()
            await receive()
            if not answered:
                handler.cancel()

        async def handle() -> None:
            try:
                await self._app(scope, receive_body, send_answer)
            finally:
                watcher.cancel()

        async with asyncio.TaskGroup() as tasks:
            watcher = tasks.create_task(watch())
            handler = tasks.create_task(handle())
