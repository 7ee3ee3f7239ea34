"""Opens a recording, and nothing that it names; chooses its track; tells if it was cut short."""

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Iterator
from typing import TypeAlias

import av
from av.container import InputContainer
from av.stream import Discard, Disposition

from slotstream.errors import SlotstreamError, invalid
from slotstream.gateway.media.upload import Upload

# Formats that hold their own sound. Playlists (hls, concat, dash, sdp) are not among them.
_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dsf,dss,dts,dv,eac3,flac,flv,live_flv,loas,matroska,mov,"
    "mp3,mpc,mpc8,mpeg,mpegts,mxf,nistsphere,nut,ogg,oma,qcp,rm,tak,truehd,tta,voc,w64,wav,wtv,wv,"
    "amrnb,amrwb,gsm,ilbc,ircam,mlp,shn,sox"
)
# Formats whose header states the duration. For the others FFmpeg estimates it.
_STATED_DURATION = ("aiff", "flac", "matroska", "mov", "w64", "wav")
_READ_ERRORS_IN_A_ROW = 100
_PACKETS_BEFORE_PICTURE = 64
_MONO_PCM_WAV = rb"RIFF....WAVEfmt ....\x01\0\x01\0"

AudioPacket: TypeAlias = "av.Packet[av.AudioStream]"


class Track:
    """One audio track of an open file. `number` counts audio tracks; None is a player's choice."""

    def __init__(self, upload: Upload, number: int | None) -> None:
        self.upload = upload
        self._number = number
        self._container = _open_container(upload)
        try:
            self.stream = _choose_stream(self._container, upload, number)
        except SlotstreamError:
            self.close()
            raise
        self.format = self._container.format.name.split(",")[0]
        # What a player shows as 0:00: the start of the earliest stream, picture or sound.
        self.origin = (self._container.start_time or 0) / av.time_base
        if self.origin > 0 and self._container.streams.video:
            self.origin = min(self.origin, _first_picture(upload.view()))

    def close(self) -> None:
        self._container.close()

    def packets(self) -> Iterator["AudioPacket | None"]:
        """None stands where the container could not be read."""
        for other in self._container.streams:
            if other.index != self.stream.index:
                other.discard = Discard.all
        errors = 0
        while errors < _READ_ERRORS_IN_A_ROW:
            try:
                for packet in self._container.demux(self.stream):
                    if packet.size:
                        errors = 0
                        yield packet
            except av.FFmpegError:
                errors += 1
                yield None
            else:
                return

    @property
    def stated_seconds(self) -> float:
        """Its length by the header, or by FFmpeg's estimate. 0 if there is neither."""
        seconds = (self._container.duration or 0) / av.time_base
        if self.format == "matroska":  # It states when it ends.
            return max(0.0, seconds - self.origin)
        if self.stream.duration and self.stream.time_base:
            return float(self.stream.duration * self.stream.time_base)
        return seconds

    def is_longer_than(self, limit: float) -> bool:
        """Found without decoding. A header that claims too little is believed."""
        seconds = self.stated_seconds
        if seconds > 0 and (seconds <= limit or self.format in _STATED_DURATION):
            return seconds > limit
        with contextlib.closing(Track(self.upload.view(), self._number)) as again:
            totals = itertools.accumulate(map(seconds_of, filter(None, again.packets())))
            return any(total > limit for total in totals)

    def unused_tracks(self) -> list[str]:
        """A warning for each other audio track."""
        return [
            f"audio {_name((number, stream))} was not transcribed; choose it with track={number}"
            for number, stream in enumerate(self._container.streams.audio)
            if stream.index != self.stream.index
        ]


def seconds_of(packet: AudioPacket) -> float:
    return max(float((packet.duration or 0) * packet.time_base), 0)


def container_options() -> dict[str, str]:
    """Returns the options with which FFmpeg opens nothing but the sound that it is given."""
    return {
        "protocol_whitelist": "none",
        "format_whitelist": _FORMATS,
        # Or else probing would decode video and cover art, of any size.
        "codec_whitelist": _audio_decoders(),
    }


def _open_container(upload: Upload) -> InputContainer:
    options = container_options()
    if re.match(_MONO_PCM_WAV, upload.peek(0, 24), re.S):
        # FFmpeg searches a WAV's first packets for DTS, which poses only as stereo. That takes
        # longer than decoding, whose cost goes by the packet.
        options |= {"max_probe_packets": "1", "max_size": "8192"}
    try:
        return av.open(upload, "r", container_options=options, metadata_errors="replace")
    except av.FFmpegError as error:
        raise _unreadable(upload) from error


def _first_picture(upload: Upload) -> float:
    """Returns its time. FFmpeg misses it for reordered video whose decoder it may not open."""
    with contextlib.suppress(av.FFmpegError), _open_container(upload) as container:
        for packet in itertools.islice(container.demux(), _PACKETS_BEFORE_PICTURE):
            cover = Disposition.attached_pic in packet.stream.disposition
            shown = packet.stream.type == "video" and not (cover or packet.is_discard)
            if shown and packet.pts is not None:
                return float(packet.pts * packet.time_base)
    return math.inf


def _choose_stream(container: InputContainer, upload: Upload, track: int | None) -> av.AudioStream:
    tracks = container.streams.audio
    if not tracks:
        if container.streams.video and upload.kind() != "an image":
            raise invalid("the file is a video without sound: it has no audio track")
        raise _unreadable(upload)
    if track is None:
        chosen = max(tracks, key=lambda s: (_decodable(s), Disposition.default in s.disposition))
    elif 0 <= track < len(tracks):
        chosen = tracks[track]
    else:
        names = ", ".join(map(_name, enumerate(tracks)))
        raise invalid(f"there is no audio track {track}; the file has {names}")
    if not _decodable(chosen):
        raise invalid("the audio track is encrypted, or in a codec that cannot be decoded")
    return chosen


def _decodable(stream: av.AudioStream) -> bool:
    return stream.codec_context is not None


def _name(track: tuple[int, av.AudioStream]) -> str:
    number, stream = track
    tags = [stream.metadata.get(key, "")[:60] for key in ("title", "language")]
    described = ", ".join(repr(tag) for tag in tags if tag not in ("", "und"))
    return f"track {number} ({described})" if described else f"track {number}"


def _unreadable(upload: Upload) -> SlotstreamError:
    kind = upload.kind()
    if kind is None:
        return invalid(
            "cannot read the audio: the file is in no known audio or video format; raw samples "
            "need a WAV header, or can be sent as live audio"
        )
    if kind.startswith("an MP4"):
        return invalid(
            "cannot read the audio: the MP4 file's index (moov) is missing or damaged, as when a "
            "recording or a copy is interrupted"
        )
    if kind.endswith("recording"):
        return invalid("cannot read the audio: the file's header is damaged or cut short")
    return invalid(f"cannot read the audio: the file is {kind}")


@functools.cache
def _audio_decoders() -> str:
    names = []
    for name in av.codecs_available:
        try:
            codec = av.Codec(name, "r")
        except ValueError:  # It only encodes.
            continue
        if codec.type == "audio":
            names.append(codec.name)
    return ",".join(names)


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
