"""Turns media that is in memory into bytes: a lossless file, or the samples of live audio.

NumPy, torch and Pillow are known by their objects alone, because the client depends on none.
"""

import io
import struct
from typing import Any, Protocol, runtime_checkable

from slotstream.errors import invalid

# WAV's format tag, by the type of a sample. Other floats become float32.
_WAV_FORMATS = {"uint8": 1, "int16": 1, "int32": 1, "float32": 3}
# The struct format of a sample, by the encoding of live audio.
_PCM_FORMATS = {"pcm_s16le": "h", "pcm_f32le": "f"}
_BYTE_FORMATS = ("B", "b", "c")
# Decoders and filters overshoot 1. Floats far beyond it are integers that were never scaled.
_MAX_PEAK = 100
_MAX_CHANNELS = 64
_MAX_SAMPLE_RATE = 1_000_000
_UNKNOWN_SIZE = 0xFFFFFFFF
_ORIENTATION = 0x0112  # the EXIF tag
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_TIFF_MODES = ("CMYK", "I", "F", "I;16B", "I;16L")


@runtime_checkable
class SampleArray(Protocol):
    """A NumPy array or a tensor: [samples], [channels, samples] or [samples, channels]."""

    @property
    def dtype(self) -> Any: ...

    def __array__(self) -> Any: ...


@runtime_checkable
class SavableImage(Protocol):
    """A PIL image."""

    def getexif(self) -> Any: ...


def wav_of(audio: Any, sample_rate: int | None) -> bytes:
    import numpy as np

    if sample_rate is None:
        raise invalid("an array of samples needs its rate, as in sample_rate=16000")
    if not 0 < sample_rate <= _MAX_SAMPLE_RATE or sample_rate % 1:
        raise invalid(f"sample_rate is a whole number of samples a second, not {sample_rate}")
    samples = np.asarray(_untensored(audio))
    kind = "float32" if samples.dtype.kind == "f" else samples.dtype.name
    if kind not in _WAV_FORMATS:
        raise invalid(f"samples are floats from -1 to 1, or int16, int32 or uint8; not {kind}")
    if not samples.size:
        raise invalid("the array holds no samples")
    if kind == "float32" and not (peak := max(samples.max(), -samples.min())) <= _MAX_PEAK:
        raise invalid(f"float samples run from -1 to 1, and these reach {peak:g}")
    if samples.ndim == 1:
        samples = samples[:, None]
    if samples.ndim != 2 or min(samples.shape) > _MAX_CHANNELS:
        raise invalid(
            f"audio is [samples], or has a second axis of up to {_MAX_CHANNELS} channels;"
            f" its shape is {list(samples.shape)}"
        )
    frames = samples.T if samples.shape[0] < samples.shape[1] else samples  # [samples, channels]
    frames = np.ascontiguousarray(frames, np.dtype(kind).newbyteorder("<"))
    rate, channels, width = int(sample_rate), frames.shape[1], frames.itemsize
    header = struct.pack(
        "<4sI8sIHHIIHH4sI",
        *(b"RIFF", min(frames.nbytes + 36, _UNKNOWN_SIZE), b"WAVEfmt ", 16, _WAV_FORMATS[kind]),
        *(channels, rate, rate * channels * width, channels * width, 8 * width),
        *(b"data", min(frames.nbytes, _UNKNOWN_SIZE)),
    )
    return header + frames.data.cast("B")


def pcm_of(chunk: Any, encoding: str) -> bytes:
    """Copies a chunk of live audio. One that states its type must be what `encoding` says."""
    try:
        view = memoryview(_untensored(chunk))
    except TypeError:
        raise TypeError(
            f"live audio is an iterable of bytes or arrays, not of {type(chunk).__name__}"
        ) from None
    if view.format.lstrip("@=<") not in (*_BYTE_FORMATS, _PCM_FORMATS.get(encoding)):
        raise invalid(
            f"a chunk's samples are not {encoding};"
            ' give int16 with encoding="pcm_s16le", or float32 with "pcm_f32le"'
        )
    shape = list(view.shape or ())
    if sum(length > 1 for length in shape) > 1:
        raise invalid(f"live audio has one channel, and a chunk's shape is {shape}")
    return view.tobytes()


def _untensored(audio: Any) -> Any:
    if not hasattr(audio, "detach"):
        return audio
    # NumPy has no bfloat16, and cannot read a GPU.
    return (audio.float() if audio.is_floating_point() else audio).detach().cpu().numpy()


def image_file_of(image: Any) -> bytes:
    """Keeps what changes how the picture looks: orientation, transparency and colour profile."""
    if not (image.width and image.height):
        raise invalid("the image holds no pixels")
    # Saving keeps its options on the image, which other threads may be sending too.
    kept = image.mode in _PNG_MODES + _TIFF_MODES
    picture = image.copy() if kept else image.convert("RGBA" if "A" in image.mode else "RGB")
    exif = type(image.getexif())()
    exif[_ORIENTATION] = image.getexif().get(_ORIENTATION, 1)
    file = io.BytesIO()
    if picture.mode in _TIFF_MODES:
        picture.save(file, "TIFF", exif=exif, compression="raw")
    else:
        picture.save(file, "PNG", exif=exif, compress_level=1)
    return file.getvalue()
