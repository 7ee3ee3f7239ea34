"""The messages of a streaming call: a config, then the media in chunks.

These are generators, so that files are opened and read by the thread that sends them.
"""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from slotstream.client.arrays import SampleArray, SavableImage, image_file_of, pcm_of, wav_of
from slotstream.errors import invalid
from slotstream_protos.v1 import speech_pb2, vision_pb2


@dataclass(frozen=True)
class Commit:
    """Among the chunks of live audio: ends the turn here, and makes its text final."""


@dataclass(frozen=True)
class Clear:
    """Among the chunks of live audio: ends the turn, and discards what has no segment yet."""


Buffer = bytes | bytearray | memoryview
Media = str | os.PathLike[str] | Buffer | IO[bytes]
LiveInput = Buffer | SampleArray | Commit | Clear
Audio = Media | SampleArray
Picture = Media | SavableImage

_CHUNK_BYTES = 1 << 20


def audio_file(
    audio: Audio, sample_rate: int | None, options: speech_pb2.TranscribeOptions
) -> Iterator[speech_pb2.StreamingTranscribeRequest]:
    if isinstance(audio, SampleArray):
        audio = wav_of(audio, sample_rate)
    elif sample_rate is not None:
        raise invalid(
            f"sample_rate is for a NumPy array or a tensor, not for {type(audio).__name__};"
            " a file states its own"
        )
    with _opened(audio) as (size, chunks):
        mode = speech_pb2.FileMode(size_bytes=size)
        config = speech_pb2.StreamingConfig(options=options, file=mode)
        yield speech_pb2.StreamingTranscribeRequest(config=config)
        for chunk in chunks:
            yield speech_pb2.StreamingTranscribeRequest(chunk=chunk)


def live_audio(
    inputs: Iterable[LiveInput], encoding: str, config: speech_pb2.StreamingConfig
) -> Iterator[speech_pb2.StreamingTranscribeRequest]:
    yield speech_pb2.StreamingTranscribeRequest(config=config)
    for item in inputs:
        match sendable(item, encoding):
            case Commit():
                yield speech_pb2.StreamingTranscribeRequest(commit=speech_pb2.Commit())
            case Clear():
                yield speech_pb2.StreamingTranscribeRequest(clear=speech_pb2.Clear())
            case data:
                for chunk in _chunks([data]):
                    yield speech_pb2.StreamingTranscribeRequest(chunk=chunk)


def sendable(item: LiveInput, encoding: str) -> bytes | Commit | Clear:
    """Copies samples, because sound libraries fill the same buffer again."""
    return item if isinstance(item, Commit | Clear) else pcm_of(item, encoding)


def image_file(
    image: Picture, options: vision_pb2.CaptionOptions
) -> Iterator[vision_pb2.StreamingCaptionRequest]:
    if isinstance(image, SavableImage):
        image = image_file_of(image)
    with _opened(image) as (size, chunks):
        config = vision_pb2.StreamingCaptionConfig(options=options, size_bytes=size)
        yield vision_pb2.StreamingCaptionRequest(config=config)
        for chunk in chunks:
            yield vision_pb2.StreamingCaptionRequest(chunk=chunk)


@contextmanager
def _opened(media: Media) -> Iterator[tuple[int | None, Iterator[bytes]]]:
    """The size, where it is known, lets a server refuse a file before it is sent."""
    if isinstance(media, bytes | bytearray | memoryview):
        yield memoryview(media).nbytes, _chunks([media])
    elif isinstance(media, str | os.PathLike):
        with Path(media).open("rb") as file, _opened(file) as content:
            yield content
    elif isinstance(media, io.TextIOBase):
        raise TypeError('cannot send a file that is open as text: open it with "rb"')
    elif hasattr(media, "read"):
        yield _remaining(media), _chunks(iter(partial(media.read, _CHUNK_BYTES), b""))
    else:
        raise TypeError(
            f"cannot send this {type(media).__name__}: give a path, bytes or a binary file,"
            " an array of samples to transcribe, or a PIL image to caption"
        )


def _remaining(file: IO[bytes]) -> int | None:
    if not (hasattr(file, "seekable") and file.seekable()):
        return None
    start = file.tell()
    file.seek(0, os.SEEK_END)
    end = file.tell()
    file.seek(start)
    return max(end - start, 0)


def _chunks(buffers: Iterable[Buffer]) -> Iterator[bytes]:
    for buffer in buffers:
        data = buffer if isinstance(buffer, bytes) else memoryview(buffer).tobytes()
        for start in range(0, len(data), _CHUNK_BYTES):
            yield data[start : start + _CHUNK_BYTES]
