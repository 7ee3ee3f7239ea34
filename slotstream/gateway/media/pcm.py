"""Raw samples of live audio, in chunks that may end anywhere."""

import av
import numpy as np

from slotstream.errors import invalid
from slotstream.gateway.media.samples import Resampler, Samples, mute_nonsense
from slotstream_protos.v1 import speech_pb2

MIN_SAMPLE_RATE = 8_000
MAX_SAMPLE_RATE = 192_000

# FFmpeg's decoder, and the bytes of one sample.
_ENCODINGS = {
    speech_pb2.ENCODING_UNSPECIFIED: ("pcm_s16le", 2),
    speech_pb2.ENCODING_PCM_S16LE: ("pcm_s16le", 2),
    speech_pb2.ENCODING_PCM_F32LE: ("pcm_f32le", 4),
    speech_pb2.ENCODING_MULAW: ("pcm_mulaw", 1),
}


class PcmDecoder:
    """Gives float32 [samples] at 16 kHz, the same however the bytes are cut into chunks."""

    def __init__(self, sample_rate: int, encoding: speech_pb2.Encoding.ValueType) -> None:
        if not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE:
            rates = f"from {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE}"
            raise invalid(f"sample_rate must be {rates}, not {sample_rate}")
        if encoding not in _ENCODINGS:
            raise invalid(f"encoding must be PCM_S16LE, PCM_F32LE or MULAW, not {encoding}")
        codec, self._width = _ENCODINGS[encoding]
        decoder = av.CodecContext.create(codec, "r")
        assert isinstance(decoder, av.AudioCodecContext)
        decoder.sample_rate = sample_rate
        decoder.layout = av.AudioLayout("mono")
        self._decoder = decoder
        self._resampler = Resampler()
        self._partial_sample = b""

    def feed(self, chunk: bytes) -> Samples:
        data = self._partial_sample + chunk
        whole = len(data) - len(data) % self._width
        self._partial_sample = data[whole:]
        frames = self._decoder.decode(av.Packet(data[:whole])) if whole else []
        return _join([piece for frame in frames for piece in self._resampler.resample(frame)])

    def flush(self) -> Samples:
        """The last few samples, once the input has closed."""
        return _join(self._resampler.resample(None))


def _join(pieces: list[Samples]) -> Samples:
    return mute_nonsense(np.concatenate(pieces, axis=1)[0]) if pieces else np.zeros(0, np.float32)
