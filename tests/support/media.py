"""Makes recordings and images, in any container, from the project's own samples."""

import functools
import io
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

RATE = 16_000
SAMPLES = Path(__file__).parents[2] / "samples"
SPEECH = SAMPLES / "speech.flac"
PHOTO = SAMPLES / "photo.jpg"
# The sample's two sentences, which are also clips by themselves.
TEXT_A = "The morning train left the station in heavy rain."
TEXT_B = "Nobody on board seemed to mind, because the coffee was hot and the view was beautiful."
TEXT = f"{TEXT_A} {TEXT_B}"
_PAUSE_SECONDS = 3.0  # in the silence between them


@functools.cache
def speech():
    """Both sentences: read-only float32 [samples] at 16 kHz."""
    with av.open(SPEECH) as container:
        pcm = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    samples = pcm.astype(np.float32) / 32_768
    samples.flags.writeable = False
    return samples


def clip_a():
    return speech()[: round(_PAUSE_SECONDS * RATE)]


def clip_b():
    return speech()[round(_PAUSE_SECONDS * RATE) :]


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def noise(seconds, level=0.003, seed=0):
    return np.random.default_rng(seed).normal(0, level, round(seconds * RATE)).astype(np.float32)


def pcm16(samples):
    return (np.clip(samples, -1, 32_767 / 32_768) * 32_768).round().astype("<i2").tobytes()


def two_turns():
    """Each sentence, and a pause after it."""
    return np.concatenate([silence(0.5), clip_a(), silence(1.5), clip_b(), silence(1.5)])


def raw(samples, format="s16le", rate=24_000):
    """Samples without a header, as "s16le", "mulaw" or "alaw"."""
    return audio_bytes(samples, format, f"pcm_{format}", rate)


@dataclass
class Track:
    """`samples` are [samples] or [channels, samples] at 16 kHz, and are stored at `rate`."""

    samples: np.ndarray
    codec: str = "pcm_s16le"
    rate: int = RATE
    layout: str | None = None
    start: float = 0.0  # on the container's clock
    bit_rate: int | None = None
    default: bool = False
    tags: dict = field(default_factory=dict)


def audio_bytes(samples, format="wav", codec="pcm_s16le", rate=RATE, **muxing):
    """A file with one track."""
    return mux(format, [Track(samples, codec, rate)], **muxing)


def mux(format, tracks, *, video=None, options=None, tags=None, piped=False):
    """`video` is the picture's (start, end). A `piped` file has no sizes in its header."""
    file = _Pipe() if piped else io.BytesIO()
    with av.open(file, "w", format=format, options=options) as container:
        container.metadata.update(tags or {})
        sources = [_video_packets(container, *video)] if video else []
        sources += [_audio_packets(container, track) for track in tracks]
        for _ in map(next, sources):  # Every stream is added before any is encoded.
            pass
        packets = [packet for source in sources for packet in source]
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return file.getvalue()


class _Pipe(io.BytesIO):
    def seekable(self):
        return False


def _audio_packets(container, track):
    samples = np.atleast_2d(np.asarray(track.samples, np.float32))
    layout = track.layout or f"{len(samples)}c"
    stream = container.add_stream(track.codec, track.rate, layout=layout)
    stream.codec_context.options = {"strict": "experimental"}
    stream.metadata.update(track.tags)
    if track.bit_rate:
        stream.bit_rate = track.bit_rate
    if track.default:
        stream.disposition = av.stream.Disposition.default
    yield
    for start in range(0, samples.shape[1], RATE // 10):
        piece = np.ascontiguousarray(samples[:, start : start + RATE // 10])
        frame = av.AudioFrame.from_ndarray(piece, "fltp", layout)
        frame.sample_rate, frame.time_base = RATE, Fraction(1, RATE)
        frame.pts = round(track.start * RATE) + start
        yield from stream.encode(frame)
    yield from filter(lambda packet: packet.size, stream.encode(None))


def _video_packets(container, start, end):
    codec = "libvpx" if container.format.name == "webm" else "mpeg4"
    stream = container.add_stream(codec, 5, width=64, height=48)
    yield
    for number in range(round(start * 5), round(end * 5)):
        frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), number % 256, np.uint8))
        frame.pts, frame.time_base = number, Fraction(1, 5)
        yield from stream.encode(frame)
    yield from stream.encode(None)


def photo():
    with Image.open(PHOTO) as image:
        return image.convert("RGB")


def image_bytes(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()
