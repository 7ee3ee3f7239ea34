"""Tells a file that was cut short, which FFmpeg reads to its end without complaint."""

from slotstream.gateway.media.track import Track

_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
_LONGEST_OGG_PAGE = 65_307
_TS_PACKET_SIZES = (188, 192, 204)
# What programs that write to a pipe put where the size belongs: about 2, or 4, GiB.
_UNSET_SIZES = (range(0x7F00_0000, 0x8001_0000), range(0xFFFF_0000, 1 << 32))


def lacks_its_end(track: Track, seconds: float) -> bool:
    """Whether the file, of which `seconds` were decoded, is shorter than its structure says."""
    upload, container, stream = track.upload, track.format, track.stream
    head = upload.peek(0, 256)
    if head.startswith((b"RIFF", b"FORM")):
        size = int.from_bytes(head[4:8], "little" if head.startswith(b"RIFF") else "big")
        # Writers disagree on whether the first 8 bytes and a padding byte count.
        return size > upload.size + 8 and not any(size in unset for unset in _UNSET_SIZES)
    if container == "matroska" and (found := head.find(_MATROSKA_SEGMENT, 0, 128)) >= 0:
        width = 9 - head[found + 4].bit_length()
        start = found + 4 + width
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(head[found + 4 : start]) & unknown
        return size != unknown and start + size > upload.size
    if container == "mov" and len(stream.index_entries):
        last = stream.index_entries[len(stream.index_entries) - 1]
        return last.pos + last.size > upload.size
    if container == "ogg":
        tail = upload.peek(max(upload.size - _LONGEST_OGG_PAGE, 0), _LONGEST_OGG_PAGE)
        page = tail[tail.rfind(b"OggS\0") :]
        # Many recorders never mark their last page as such, so only a part of a page counts.
        return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    if container == "flac" and stream.duration and stream.time_base:
        return seconds < stream.duration * stream.time_base - 0.01
    if container == "mpegts":
        return all(upload.size % size for size in _TS_PACKET_SIZES)
    if container == "mp3" and (found := max(head.find(b"Xing"), head.find(b"Info"))) >= 0:
        counts_frames_and_bytes = head[found + 4 : found + 8] in (b"\0\0\0\x0f", b"\0\0\0\x07")
        size = int.from_bytes(head[found + 12 : found + 16])
        # Some writers count the tags before the first frame too.
        return counts_frames_and_bytes and size > upload.size + upload.start
    return False
