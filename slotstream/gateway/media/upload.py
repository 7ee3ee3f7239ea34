"""An upload as the decoding libraries see it, and what to call one that they cannot read."""

import io
import re
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_KINDS = {
    "an image": rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0"
    rb"|....ftyp(avi[fs]|hei[cxms]|mif1)",
    "a JPEG XL image": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "an SVG drawing": rb"(\xef\xbb\xbf)?\s*(<[?!][^>]*>\s*)*<svg",
    "an MP4 or QuickTime recording": rb"....(ftyp|mdat|moov|wide)",
    "an audio or video recording": rb"RIFF....(WAVE|AVI )|RF64|FORM....AIF|fLaC|OggS|ID3|#!AMR"
    rb"|\x1aE\xdf\xa3|caff|FLV\x01|\xff[\xe2\xe3\xf1-\xf3\xf9-\xfb]|(G.{187}){3}",
    "a playlist, and the files that it names are never opened": rb"(\xef\xbb\xbf)?\s*"
    rb"(#EXTM3U|ffconcat |\[playlist\]|(<\?[^>]*>\s*)?<MPD)",
    "a PDF document": rb"%PDF",
    "a compressed archive": rb"PK\x03\x04|\x1f\x8b",
    "text": rb"(\xff\xfe|\xfe\xff)|[^\0-\x08\x0e-\x1a]+\Z",
}
_SEARCH_BYTES = 1 << 18


class Upload(io.RawIOBase):
    """A stretch of a file, with a position of its own and no name to guess a format from."""

    def __init__(self, file: BinaryIO, start: int = 0, end: int | None = None) -> None:
        self._file = file
        self._position = 0
        self.start = start
        self.size = max((file.seek(0, io.SEEK_END) if end is None else end) - start, 0)
        self.read_past_end = False

    def view(self, start: int = 0, end: int | None = None) -> "Upload":
        end = self.size if end is None else end
        return Upload(self._file, self.start + start, self.start + end)

    def find(self, wanted: bytes, offset: int) -> int | None:
        if self.peek(offset, len(wanted)) == wanted:
            return offset
        for start in range(offset, self.size, _SEARCH_BYTES):
            if (found := self.peek(start, _SEARCH_BYTES + len(wanted)).find(wanted)) >= 0:
                return start + found
        return None

    def peek(self, offset: int, size: int) -> bytes:
        if offset >= self.size:
            return b""
        self._file.seek(self.start + offset)
        return self._file.read(min(size, self.size - offset))

    def kind(self) -> str | None:
        """What the first bytes say that this is. It words refusals, and decides nothing."""
        head = self.peek(0, 1024)
        if not head:
            return "empty"
        return next((kind for kind, start in _KINDS.items() if re.match(start, head, re.S)), None)

    def read(self, size: int = -1, /) -> bytes:
        data = self.peek(self._position, self.size if size < 0 else size)
        self._position += len(data)
        self.read_past_end |= size != 0 and not data
        return data

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        view = memoryview(buffer)
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        base = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.size}[whence]
        self._position = max(base + offset, 0)
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
