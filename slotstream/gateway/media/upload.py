"""An upload as the decoding libraries see it: its bytes, its kind, and the files joined in it."""

import io
import re
from collections.abc import Iterator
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


# Headers that set the sample rate once, so that FFmpeg would drop or garble what follows a second
# one: bytes to search for, and a pattern too long to occur by chance.
_HEADERS = (
    (b"RIFF", rb"RIFF....WAVE(fmt |JUNK|LIST|bext)"),
    (b"fLaC", rb"fLaC[\0\x80]\0\0\x22"),
    (b"OggS\0\x02", rb"OggS\0\x02\0{8}"),
    (b"\x1aE\xdf\xa3", rb"\x1aE\xdf\xa3.{1,8}\x42\x86\x81\x01"),
    (b"FLV\x01", rb"FLV\x01.\0\0\0\x09\0{4}"),
)
_OGG_HEADER_BYTES = 27


def split_joined_files(upload: Upload) -> Iterator[Upload]:
    """Gives at least one. MP3, AAC and MPEG-TS need no splitting: every frame has a header."""
    if upload.peek(0, 3) == b"ID3":  # A large cover picture would hide the format behind it.
        upload = upload.view(tag_bytes(upload, 0))
    start = 0
    for wanted, pattern in _HEADERS:
        if re.match(pattern, upload.peek(0, 32), re.S):
            offset = _past_header(upload, 0)
            while (found := upload.find(wanted, offset)) is not None:
                offset = _past_header(upload, found)
                if re.match(pattern, upload.peek(found, 32), re.S):
                    yield upload.view(start, found)
                    start = found
    yield upload.view(start)


def _past_header(upload: Upload, offset: int) -> int:
    """An Ogg file opens with one first page for each of its streams."""
    end = offset
    while upload.peek(end, 6) == b"OggS\0\x02":
        segments = int.from_bytes(upload.peek(end + _OGG_HEADER_BYTES - 1, 1))
        end += _OGG_HEADER_BYTES + segments + sum(upload.peek(end + _OGG_HEADER_BYTES, segments))
    return max(end, offset + 1)


def tag_bytes(upload: Upload, offset: int) -> int:
    """The length of the ID3 and APE tags that start at `offset`."""
    end = offset
    while True:
        head = upload.peek(end, 32)
        if re.match(rb"ID3[\2-\4]\0.[\0-\x7f]{4}", head, re.S):
            size = sum(byte << 7 * place for place, byte in enumerate(head[9:5:-1]))
            end += size + (20 if head[5] & 0x10 else 10)
        elif head.startswith(b"APETAGEX"):
            end += int.from_bytes(head[12:16], "little") + 32
        elif head.startswith(b"TAG"):
            end += 128
        else:
            return end - offset
