"""Reads the commonest upload, a 16 kHz mono 16-bit WAV, without FFmpeg's cost for each packet."""

import io
import struct
from collections.abc import Iterator
from typing import BinaryIO, Self

from model_runtime.config import SAMPLE_RATE
from slotstream.gateway.media.audio import BLOCK_SAMPLES
from slotstream.gateway.media.samples import Samples, from_pcm16

# Its size; integers; one channel; samples and bytes a second; bytes and bits a sample.
_FORMAT = b"WAVEfmt " + struct.pack("<IHHIIHH", 16, 1, 1, SAMPLE_RATE, 2 * SAMPLE_RATE, 2, 16)
_HEADER_BYTES = 1024  # at most, with tags


class PlainWavReader:
    """Gives the blocks that an AudioReader would, from the file's present position."""

    channels = 1

    def __init__(self, file: BinaryIO, seconds: float) -> None:
        self.stated_seconds: float | None = seconds
        self._file = file
        self.warnings: list[str] = []

    @classmethod
    def open(cls, file: BinaryIO, max_seconds: float) -> Self | None:
        """Returns None for any other file, and for one that is cut short, joined or too long."""
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        header = file.read(_HEADER_BYTES)
        expected = b"RIFF" + _uint32(size - 8) + _FORMAT
        if not header.startswith(expected):
            return None
        start = len(expected)
        if header.startswith(b"LIST", start):  # FFmpeg writes its name there.
            start += 8 + int.from_bytes(header[start + 4 : start + 8], "little")
        length = size - start - 8
        whole = length % 2 == 0 and header.startswith(b"data" + _uint32(length), start)
        if not whole or not 0 < length <= 2 * SAMPLE_RATE * max_seconds:
            return None
        file.seek(start + 8)
        return cls(file, length / 2 / SAMPLE_RATE)

    def blocks(self) -> Iterator[Samples]:
        while data := self._file.read(2 * BLOCK_SAMPLES):
            yield from_pcm16(data)


def _uint32(value: int) -> bytes:
    return (value % 2**32).to_bytes(4, "little")
