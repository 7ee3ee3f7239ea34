"""Decodes one audio track as far as it can be read, and says where sound was lost."""

from collections.abc import Iterator
from dataclasses import dataclass

import av
from av.container import InputContainer
from av.stream import Discard

from slotstream.gateway.media.damage import tag_bytes
from slotstream.gateway.media.upload import Upload

# Streams of frames with no clock, by the first byte of a frame. Only bytes tell what is missing.
_BARE_STREAMS = {"mp3": 0xFF, "aac": 0xFF, "ac3": 0x0B, "eac3": 0x0B}
# In these codecs a packet of zeros is sound like any other.
_SAMPLE_CODECS = ("pcm_", "adpcm_", "dsd_", "g72", "gsm")
# No longer than this, a packet only marks a pause, as telephone codecs do.
_EMPTY_PACKET_BYTES = 8
_READ_ERRORS_IN_A_ROW = 100


@dataclass(frozen=True)
class Lost:
    seconds: float
    damage: bool = True


def format_name(container: InputContainer) -> str:
    return container.format.name.split(",")[0]


def read_packets(container: InputContainer, stream: av.AudioStream) -> Iterator[av.Packet | None]:
    """The track's packets, with None where the container could not be read."""
    for other in container.streams:
        if other.index != stream.index:
            other.discard = Discard.all
    errors = 0
    while errors < _READ_ERRORS_IN_A_ROW:
        try:
            for packet in container.demux(stream):
                if packet.size:
                    errors = 0
                    yield packet
        except av.FFmpegError:
            errors += 1
            yield None
        else:
            return


def read_frames(
    container: InputContainer, stream: av.AudioStream, upload: Upload
) -> Iterator[av.AudioFrame | Lost]:
    packets = read_packets(container, stream)
    if sync := _BARE_STREAMS.get(format_name(container)):
        yield from _read_bare_stream(packets, stream, upload, sync)
    else:
        for packet in packets:
            if packet is None:
                yield Lost(0)
            elif (frames := _decode(stream, packet)) is None:
                yield Lost(seconds_of(packet), damage=packet.size > _EMPTY_PACKET_BYTES)
            else:
                yield from frames
    yield from _decode(stream, None) or ()


def seconds_of(packet: av.Packet) -> float:
    return max(float((packet.duration or 0) * packet.time_base), 0)


def _read_bare_stream(
    packets: Iterator[av.Packet | None], stream: av.AudioStream, upload: Upload, sync: int
) -> Iterator[av.AudioFrame | Lost]:
    good_bytes, good_seconds = 0, 0.0
    expected = 0  # where the next frame should start
    for packet in packets:
        if packet is None or packet.pos is None:
            continue
        end = packet.pos + packet.size
        start = _frame_start(packet, sync)
        if good_bytes and start != expected:
            expected += tag_bytes(upload, expected)  # Joined files have tags in the middle.
        if start is None or start < expected or not (frames := _decode(stream, packet)):
            continue
        if good_bytes and start > expected:
            yield Lost((start - expected) * good_seconds / good_bytes)
        for frame in frames:
            frame.pts = None
            good_seconds += frame.samples / frame.sample_rate
            yield frame
        good_bytes += end - start
        expected = end


def _frame_start(packet: av.Packet, sync: int) -> int | None:
    return packet.pos if memoryview(packet)[0] == sync else None


def _decode(stream: av.AudioStream, packet: av.Packet | None) -> list[av.AudioFrame] | None:
    """None if the packet is damaged."""
    decoder = stream.codec_context
    # Opus and Vorbis would decode a packet of zeros without complaint.
    if packet and not any(memoryview(packet)) and not decoder.name.startswith(_SAMPLE_CODECS):
        return None
    try:
        return decoder.decode(packet)
    except av.FFmpegError:
        return None
