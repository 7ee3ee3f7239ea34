"""Runs each worker in a child process, and calls it over a socket pair that only the two hold.

The child runs this module. Messages are pickled: to the child its worker and then calls, and
from it their results and its log.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any

from model_runtime.config import PROCESS_ENVIRONMENT
from model_runtime.machine import usable_cores
from slotstream.launcher.executors import Spawned, WorkerLost, janitor
from slotstream.launcher.executors.thread import LocalHandle
from slotstream.launcher.plan import Place, PlacementPlan, PlannedReplica, place_on
from slotstream.launcher.workers import Role
from slotstream.logs import Line, log_to, worker_environment

logger = logging.getLogger(__name__)

# Every child, and whatever it starts, inherits this variable, by which the janitor finds it.
_MARK = "_SLOTSTREAM_FOLDER"
_LENGTH_BYTES = 4


class ProcessExecutor:
    """Runs a plan on this machine. A bundle's number is that of its GPU among the visible ones."""

    def __init__(self, plan: PlacementPlan, children: "ChildProcesses") -> None:
        self.plan = plan
        self._children = children

    async def locate(self, replica: PlannedReplica) -> Place:
        return place_on(replica, self.plan.replicas, "local", "127.0.0.1", usable_cores())

    def spawn(self, kind: Role, name: str, title: str, place: Place) -> Spawned:
        environment = PROCESS_ENVIRONMENT | {"OMP_NUM_THREADS": str(place.config.threads)}
        if place.config.device == "cuda":
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            gpu = visible.split(",")[place.bundle].strip() if visible else str(place.bundle)
            environment["CUDA_VISIBLE_DEVICES"] = gpu
        return self._children.spawn(kind, name, title, environment)


@contextlib.contextmanager
def child_processes() -> Iterator["ChildProcesses"]:
    """Gives a way to start children, none of which outlives the block or this process."""
    with janitor.guarded_folder(_MARK) as folder:
        yield ChildProcesses(folder)


class ChildProcesses:
    def __init__(self, folder: str) -> None:
        self.folder = folder  # private to this user, and removed with the children

    @contextlib.asynccontextmanager
    async def spawn(
        self, make: Callable[[], object], name: str, title: str, environment: Mapping[str, str]
    ) -> AsyncIterator["_ChildHandle"]:
        """Runs the worker that `make` returns in a child, and kills that at the end."""
        # OMP_WAIT_POLICY would overrule the replica's own settings.
        inherited = {key: value for key, value in os.environ.items() if key != "OMP_WAIT_POLICY"}
        own = {_MARK: self.folder, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                # The name is only for `ps` to show.
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), name],
                env=inherited | worker_environment() | own,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,  # Ours is for results.
                start_new_session=True,  # Ctrl-C drains, for which the workers must live.
            )
        try:
            reader, writer = await asyncio.open_connection(sock=ours)
            _send(writer, (make, title))
            with contextlib.closing(_ChildHandle(reader, writer, title)) as handle:
                yield handle
        finally:
            os.killpg(process.pid, signal.SIGKILL)  # With it goes a compiler that it has started.
            await asyncio.to_thread(process.wait)


class _ChildHandle:
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, title: str
    ) -> None:
        self.title = title
        self._writer = writer
        self._numbers = itertools.count()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._reading = asyncio.create_task(self._read(reader))

    async def call(self, method: str, *arguments: Any) -> Any:
        number = next(self._numbers)
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        try:
            if not self._reading.done():
                _send(self._writer, (number, method, arguments))
                await asyncio.wait([answer, self._reading], return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._answers[number]
        if not answer.done():
            self._reading.result()
            raise WorkerLost(f"{self.title} died (killed, crashed or out of memory)")
        if isinstance(answer.result(), WorkerLost):
            raise answer.result()
        return answer.result()

    def close(self) -> None:
        self._reading.cancel()
        self._writer.close()

    async def _read(self, reader: asyncio.StreamReader) -> None:
        async for number, value in _messages(reader):
            if number is None:
                value.log(logger)
            elif number in self._answers:
                self._answers[number].set_result(value)


def _send(writer: asyncio.StreamWriter, message: object) -> None:
    data = pickle.dumps(message)
    writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)


async def _messages(reader: asyncio.StreamReader) -> AsyncIterator[Any]:
    """Yields the other side's messages until it is gone."""
    with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
            yield pickle.loads(await reader.readexactly(length))


class _LogSender(logging.Handler):
    def __init__(self, send: Callable[[object], object]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send((None, Line.of(record)))


async def _serve_parent(connection: socket.socket) -> None:
    connection.set_inheritable(False)
    reader, writer = await asyncio.open_connection(sock=connection)
    loop = asyncio.get_running_loop()

    def send(message: object) -> None:
        """Works from any thread, and keeps a failure's log ahead of the answer that ends us."""
        loop.call_soon_threadsafe(_send, writer, message)

    async def answer(number: int, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            send((number, await worker.call(method, *arguments)))
        except WorkerLost as lost:
            send((number, lost))

    log_to(_LogSender(send))
    messages = _messages(reader)
    make, title = await anext(messages)
    worker = LocalHandle(make(), title)
    async with asyncio.TaskGroup() as calls:
        async for call in messages:
            calls.create_task(answer(*call))
        os._exit(0)  # The parent is gone, and no thread or call is worth waiting for.


if __name__ == "__main__":
    asyncio.run(_serve_parent(socket.socket(fileno=int(sys.argv[1]))))
