"""Finds the files in an upload that was made by joining them, and the tags between them."""

import re
from collections.abc import Iterator

from slotstream.gateway.media.upload import Upload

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
