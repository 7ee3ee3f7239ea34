"""Decodes audio as it arrives: raw samples, or the container that a browser records."""

import asyncio
import contextlib
import queue
import re
import threading
from collections.abc import AsyncIterator, Iterator

import av
from av.container import InputContainer

from model_runtime.config import SAMPLE_RATE
from slotstream.errors import invalid
from slotstream.gateway.media.audio import FrameRun
from slotstream.gateway.media.samples import PcmDecoder, Samples
from slotstream.gateway.media.track import container_options
from slotstream_protos.v1.speech_pb2 import Encoding

# WebM, Ogg and MP4. No sound begins with these samples.
_CONTAINER = re.compile(rb"\x1aE\xdf\xa3|OggS\0\x02|\0\0\0.ftyp", re.S)
HEAD_BYTES = 8
# Bytes of raw samples decoded at a time: at most a second, which holds up the loop for 2 ms.
_SLICE = 8_000
# FFmpeg would otherwise read 5 s before it gives the first frame.
_AT_ONCE = {"probesize": "32", "analyzeduration": "1"}


def is_container(head: bytes) -> bool:
    return _CONTAINER.match(head) is not None


def plays_as_it_arrives(head: bytes) -> bool:
    """For a container. An MP4 does only if it is fragmented, which its `mvex` box announces."""
    return head[4:HEAD_BYTES] != b"ftyp" or b"mvex" in head


class LiveDecoder:
    """Gives float32 [samples] at 16 kHz, in pieces of about a second at most."""

    def __init__(self, sample_rate: int, encoding: Encoding.ValueType) -> None:
        self._pcm = PcmDecoder(sample_rate, encoding)
        self._container: _ContainerDecoder | None = None
        self._head: bytes | None = b""  # None once the kind of input is known

    async def feed(self, chunk: bytes) -> AsyncIterator[Samples]:
        if self._head is not None:
            self._head += chunk
            if len(self._head) < HEAD_BYTES:
                return
            chunk, self._head = self._head, None
            self._container = _ContainerDecoder() if is_container(chunk) else None
        if self._container:
            async for samples in self._container.feed(chunk):
                yield samples
        else:
            for first in range(0, len(chunk), _SLICE):
                yield self._pcm.feed(chunk[first : first + _SLICE])

    async def flush(self) -> AsyncIterator[Samples]:
        """The last few samples, once the input has closed."""
        if self._container:
            async for samples in self._container.feed(b""):
                yield samples
        else:
            yield self._pcm.feed(self._head or b"")
            yield self._pcm.flush()

    def close(self) -> None:
        if self._container:
            self._container.close()


class _ContainerDecoder:
    """FFmpeg pulls its input, so it gets a thread, which runs only while `feed` waits for it."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        # The answer to each message of the thread: the next chunk, or any bytes to go on.
        self._replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        # Samples; True when it needs a chunk; False, or the cause, when it has ended.
        self._messages: asyncio.Queue[Samples | bool | Exception] = asyncio.Queue()
        self._unread = memoryview(b"")
        self._run: FrameRun | None = None
        self._input_ended = self._ended = self._closed = False
        threading.Thread(target=self._decode, name="live-media", daemon=True).start()

    async def feed(self, chunk: bytes) -> AsyncIterator[Samples]:
        """Gives all the sound that this chunk completes. An empty one ends the input."""
        self._replies.put(chunk)
        while not self._ended and (message := await self._messages.get()) is not True:
            if isinstance(message, Exception):
                raise message
            if message is False:
                self._ended = True
            else:
                yield message
                self._replies.put(b"")
        if self._ended:
            self._replies = queue.SimpleQueue()  # Nothing reads what follows the container's end.

    def close(self) -> None:
        self._closed = True
        self._replies.put(b"")

    def read(self, size: int) -> bytes:
        """FFmpeg's input."""
        if not self._unread and not self._input_ended:
            if self._run:
                self._give(self._run.drain())
            self._take(self._ask(True))
        data, self._unread = self._unread[:size], self._unread[size:]
        return bytes(data)

    def _take(self, chunk: bytes) -> None:
        self._unread, self._input_ended = memoryview(chunk), not chunk

    def _decode(self) -> None:
        self._take(self._replies.get())
        outcome: bool | Exception = False
        try:
            options = container_options() | _AT_ONCE
            with av.open(self, "r", container_options=options, metadata_errors="replace") as file:
                assert isinstance(file, InputContainer)
                self._play(file)
        except av.FFmpegError:
            if not (self._run and self._input_ended):  # A recorder may stop anywhere.
                outcome = invalid(
                    "cannot read the live audio: its container is damaged, or is an MP4 that is "
                    "not fragmented"
                )
        except Exception as error:
            outcome = error
        if self._run:
            self._give(self._run.end())
        self._post(outcome)

    def _play(self, file: InputContainer) -> None:
        streams = [stream for stream in file.streams.audio if stream.codec_context is not None]
        if not streams:
            raise invalid("cannot read the live audio: its container has no audio track")
        for packet in file.demux(streams[0]):
            if self._closed:
                return
            # A damaged packet costs its own few milliseconds.
            with contextlib.suppress(av.FFmpegError):
                for frame in packet.decode():
                    if self._run and not self._run.takes(frame):
                        self._give(self._run.end())
                        self._run = None
                    self._run = self._run or FrameRun(frame, channels=1, stored=False)
                    self._give(self._run.add(frame))

    def _give(self, blocks: Iterator[Samples]) -> None:
        for (samples,) in blocks:
            for first in range(0, len(samples), SAMPLE_RATE):
                self._ask(samples[first : first + SAMPLE_RATE])

    def _ask(self, message: Samples | bool) -> bytes:
        self._post(message)
        return b"" if self._closed else self._replies.get()

    def _post(self, message: Samples | bool | Exception) -> None:
        if not self._closed:
            self._loop.call_soon_threadsafe(self._messages.put_nowait, message)
