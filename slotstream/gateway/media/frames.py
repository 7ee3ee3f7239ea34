"""Decodes an audio track as far as it can be read, and keeps its sound at the right times."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import av

from slotstream.gateway.media.track import AudioPacket, Track, seconds_of
from slotstream.gateway.media.upload import tag_bytes

# Streams of frames with no clock, where only bytes tell what is missing. For each: the first byte
# of a frame, and the part of its header that decides its length.
_BARE_STREAMS = {
    "mp3": (b"\xff", slice(1, 3)),
    "aac": (b"\xff", slice(3, 6)),
    "ac3": (b"\x0b", slice(4, 5)),
    "eac3": (b"\x0b", slice(2, 4)),
}
# In these codecs a packet of zeros is sound like any other.
_SAMPLE_CODECS = ("pcm_", "adpcm_", "dsd_", "g72", "gsm")
# No longer than this, a packet only marks a pause, as telephone codecs do.
_EMPTY_PACKET_BYTES = 8
_LONGEST_MP3_FRAME = 1_441
_LONGEST_PADDING = 16_384  # More zeros than this at the end are a download that stopped.


@dataclass(frozen=True)
class Lost:
    seconds: float
    damage: bool = True


class _Decoder:
    def __init__(self, stream: av.AudioStream) -> None:
        self._context = stream.codec_context
        self._zeros_are_sound = self._context.name.startswith(_SAMPLE_CODECS)
        self._setup = (self._context.extradata, self._context.sample_rate)

    def decode(self, packet: "AudioPacket | None") -> list[av.AudioFrame] | None:
        """None if the packet is damaged."""
        # Opus and Vorbis would decode a packet of zeros without complaint.
        if packet and not self._zeros_are_sound and not any(memoryview(packet)):
            return None
        try:
            return self._context.decode(packet)
        except av.FFmpegError:
            # Bad bits can leave this decoder adding noise to every later frame.
            if self._context.name == "aac":
                context = av.CodecContext.create("aac", "r")
                assert isinstance(context, av.AudioCodecContext)
                context.extradata, context.sample_rate = self._setup
                self._context = context
            return None


def read_frames(track: Track) -> Iterator[av.AudioFrame | Lost]:
    decoder = _Decoder(track.stream)
    read = _read_bare_stream if track.format in _BARE_STREAMS else _read_container
    yield from read(track, decoder)
    yield from decoder.decode(None) or ()


def _read_container(track: Track, decoder: _Decoder) -> Iterator[av.AudioFrame | Lost]:
    steps_over_zeros = track.stream.name in ("mp2", "mp3float")
    for packet in _ogg_packets(track) if track.format == "ogg" else track.packets():
        if packet is None:
            yield Lost(0)
        elif (frames := decoder.decode(packet)) is None:
            yield Lost(seconds_of(packet), damage=packet.size > _EMPTY_PACKET_BYTES)
        else:
            if steps_over_zeros and not memoryview(packet)[0]:
                yield Lost(0)
            yield from frames


def _read_bare_stream(track: Track, decoder: _Decoder) -> Iterator[av.AudioFrame | Lost]:
    upload = track.upload
    sync, length_code = _BARE_STREAMS[track.format]
    good_bytes, good_seconds = 0, 0.0
    searched = expected = 0  # the ends of the last packet, and of the last good one
    lengths: dict[bytes, int] = {}
    whole = True
    for packet in filter(None, track.packets()):
        data = bytes(packet)
        # packet.pos leaves out the bytes that the demuxer skipped.
        start = upload.find(data[:64], searched) or searched
        searched = start + len(data)
        tags = tag_bytes(upload, expected) if good_bytes and start != expected else 0
        if not data.startswith(sync) or start < expected + tags:
            continue
        if not (frames := decoder.decode(packet)):
            continue
        if good_bytes and (missing := start - expected - tags):
            # Where files were joined, the frame after the tags goes with them.
            damage = not tags or missing > _LONGEST_MP3_FRAME
            yield Lost(missing * good_seconds / good_bytes, damage)
        for frame in frames:
            frame.pts = None
            good_seconds += frame.samples / frame.sample_rate
            yield frame
        good_bytes += len(data)
        expected = searched
        whole = len(data) >= lengths.setdefault(data[length_code], len(data))
    unread = upload.peek(expected, _LONGEST_PADDING)
    if not whole or unread.startswith(sync) or unread == bytes(_LONGEST_PADDING):
        yield Lost(0)


def _ogg_packets(track: Track) -> Iterator["AudioPacket | None"]:
    """An Ogg page is stamped with its end, so FFmpeg sees a lost page only one page late."""
    held: list[AudioPacket] = []
    for position, packets in itertools.groupby(track.packets(), lambda p: p and p.pos):
        page = list(filter(None, packets))
        if page:
            yield from _ending_at(held, page[0].pts)
            held = page
        elif position is None:
            yield None
    stream = track.stream
    yield from _ending_at(held, stream.duration and (stream.start_time or 0) + stream.duration)


def _ending_at(page: list[AudioPacket], end: int | None) -> Iterable[AudioPacket]:
    if page and end is not None and page[-1].pts is not None:
        late = end - page[-1].pts - (page[-1].duration or 0)
        if late * page[-1].time_base > 0.1:  # Less is Vorbis's overlap, or Opus's delay.
            for packet in page:
                packet.pts = None if packet.pts is None else packet.pts + late
    return page


# Recorders stamp packets as they arrive, so times waver by this much with nothing missing.
_JITTER_SECONDS = 0.1
# Where a format's times are exact, or just after damage.
_ROUNDING_SECONDS = 0.005
# In a broadcast stream, a longer jump is another clock and not a pause.
_RESET_SECONDS = 60.0
# Sound that outruns the clock gives up at most one frame in this time.
_CATCH_UP_SECONDS = 2.0


class Clock:
    """`position` is the seconds that were played so far, silence included."""

    def __init__(self, container: str, origin: float) -> None:
        self.position = 0.0
        self._usual_slack = _ROUNDING_SECONDS if container == "flac" else _JITTER_SECONDS
        self._slack = self._usual_slack
        self._may_reset = container in ("mpegts", "mpeg")
        self._first_origin = self._origin = origin
        self._lag = 0.0  # of the sound behind the clock, at the last frame
        self._last_skip = 0.0

    def place(self, time: float | None) -> tuple[float, bool] | None:
        """The silence due before a frame, and whether the clock jumped there. None: skip it."""
        if time is None:
            return 0, False
        slack, self._slack = self._slack, self._usual_slack
        if abs(time - self._first_origin - self.position) <= slack:
            self._origin = self._first_origin  # It was only a bad timestamp that moved it.
        lag = time - self._origin - self.position
        jump, self._lag = lag - self._lag, lag
        if jump < -_JITTER_SECONDS or (self._may_reset and self.position and jump > _RESET_SECONDS):
            # Recordings were joined, and play one after the other.
            self._origin, self._lag = time - self.position, 0
        elif lag > slack:
            self._lag = 0
            return lag, jump > slack
        elif lag < -_JITTER_SECONDS and self.position > self._last_skip + _CATCH_UP_SECONDS:
            self._last_skip = self.position
            return None
        return 0, False

    def expect_a_gap(self) -> None:
        self._slack = _ROUNDING_SECONDS
