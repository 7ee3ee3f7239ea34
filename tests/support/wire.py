"""A TCP relay on loopback, with which a test makes a healthy service look hung or dead."""

import asyncio
import contextlib


class Wire:
    """Runs in the stack's loop. Use it as a context manager."""

    def __init__(self, stack, target):
        self._stack = stack
        self._target = target.rsplit(":", 1)
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._writers = []
        self._server = stack.run(asyncio.start_server(self._relay, "127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cut()

    def pause(self):
        self._do(self._flowing.clear)

    def resume(self):
        self._do(self._flowing.set)

    def cut(self):
        self._do(self._server.close)
        self.reset()

    def reset(self):
        """Breaks the connections of the moment, and takes new ones."""
        self._do(lambda: [writer.transport.abort() for writer in self._writers])
        self.resume()

    def _do(self, action):
        async def act():
            action()

        self._stack.run(act())

    async def _relay(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*self._target)
        self._writers += [writer, far_writer]
        await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader, writer):
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            while data := await reader.read(1 << 18):
                await self._flowing.wait()
                writer.write(data)
                await writer.drain()
