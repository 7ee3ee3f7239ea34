"""Opens a recording, and nothing that it names, and chooses its audio track."""

import functools

import av
from av.container import InputContainer
from av.stream import Disposition

from slotstream.errors import SlotstreamError, invalid
from slotstream.gateway.media.upload import Upload

# Formats that hold their own sound. Playlists (hls, concat, dash, sdp) are not among them.
_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dsf,dss,dts,dv,eac3,flac,flv,live_flv,loas,matroska,mov,"
    "mp3,mpc,mpc8,mpeg,mpegts,mxf,nistsphere,nut,ogg,oma,qcp,rm,tak,truehd,tta,voc,w64,wav,wtv,wv"
)


def open_container(upload: Upload) -> InputContainer:
    options = {
        "protocol_whitelist": "none",
        "format_whitelist": _FORMATS,
        # Or else probing would decode video and cover art, of any size.
        "codec_whitelist": _audio_decoders(),
    }
    try:
        return av.open(upload, "r", container_options=options, metadata_errors="replace")
    except av.FFmpegError as error:
        raise _unreadable(upload) from error


def choose_track(container: InputContainer, upload: Upload, track: int | None) -> av.AudioStream:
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


def unused_tracks(container: InputContainer, chosen: av.AudioStream) -> list[str]:
    """A warning for each audio track but the chosen one."""
    return [
        f"audio {_name((number, stream))} was not transcribed; choose it with track={number}"
        for number, stream in enumerate(container.streams.audio)
        if stream.index != chosen.index
    ]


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
        return invalid("cannot read the audio: the file is in no known audio or video format")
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
