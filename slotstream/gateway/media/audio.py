"""Reads a recording of any length as blocks of 16 kHz samples, in constant memory."""

import itertools
import math
from collections.abc import Generator, Iterator
from typing import BinaryIO, Self

import av
import numpy as np

from model_runtime.config import SAMPLE_RATE
from slotstream.errors import SlotstreamError, invalid
from slotstream.gateway.media.frames import Clock, Lost, read_frames
from slotstream.gateway.media.samples import FullScale, Mixer, Resampler, Samples, from_pcm16
from slotstream.gateway.media.track import Track, lacks_its_end
from slotstream.gateway.media.upload import Upload, split_joined_files

BLOCK_SAMPLES = 10 * SAMPLE_RATE
MAX_CHANNELS = 64
# Far below this, one packet would resample to gigabytes.
_SAMPLE_RATES = range(2_000, 3_072_001)
_BATCH_SECONDS = 2
_PLACES_NAMED = 5  # in the warning about damage


class AudioReader:
    """A context manager. `warnings` covers what `blocks` has read so far."""

    def __init__(
        self,
        file: BinaryIO,
        *,
        track: int | None = None,
        split_channels: bool = False,
        max_seconds: float,
    ) -> None:
        self._track_number = track
        self._max_seconds = max_seconds
        self._seconds = 0.0  # of the joined files before the present one
        self._damaged_at: list[float] = []
        self._files = split_joined_files(Upload(file))
        self._track = Track(next(self._files), track)
        try:
            self._check_stated_duration()
            self._frames, first = _peek(read_frames(self._track))
        except SlotstreamError:
            self._track.close()
            raise
        self.channels = first.layout.nb_channels if split_channels else 1
        self.stated_seconds = self._track.stated_seconds or None
        self._unused_tracks = self._track.unused_tracks() if track is None else []
        self._cut_short = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._track.close()

    def blocks(self) -> Iterator[Samples]:
        """float32 [channels, samples], from 0 on the container's clock, with silence in gaps."""
        held, count = [], 0
        for piece in self._pieces():
            held.append(piece)
            count += piece.shape[1]
            while count >= BLOCK_SAMPLES:
                joined = np.concatenate(held, axis=1) if held[1:] else held[0]
                held, count = [joined[:, BLOCK_SAMPLES:]], count - BLOCK_SAMPLES
                yield np.ascontiguousarray(joined[:, :BLOCK_SAMPLES])
        if count:
            yield np.concatenate(held, axis=1) if held[1:] else held[0]

    def _pieces(self) -> Iterator[Samples]:
        cut_short = yield from self._play(self._frames)
        for file in self._files:
            if cut_short:
                self._note_damage(self._seconds)
            self._track.close()
            try:
                self._track = Track(file, self._track_number)
            except SlotstreamError:
                cut_short = True
                break
            self._check_stated_duration()
            cut_short = yield from self._play(read_frames(self._track))
        self._cut_short = cut_short

    @property
    def warnings(self) -> list[str]:
        warnings = list(self._unused_tracks)
        # The broken last frame of a file that was cut is no news.
        end = self._seconds - 0.5 if self._cut_short else math.inf
        if places := [f"{place:.1f} s" for place in self._damaged_at if place < end]:
            more = " and later" if places[_PLACES_NAMED:] else ""
            warnings.append(
                f"the audio is damaged or missing at {', '.join(places[:_PLACES_NAMED])}{more}; "
                "silence was put in its place"
            )
        if self._cut_short:
            warnings.append(f"the file is cut short: it ends early, at {self._seconds:.1f} s")
        return warnings

    def _play(self, frames: Iterator[av.AudioFrame | Lost]) -> Generator[Samples, None, bool]:
        """The present track's sound. Returns whether its file was cut short."""
        track = self._track
        clock = Clock(track.format, track.origin)
        stored = track.stream.codec_context.name.startswith(("pcm_", "wavpack"))
        run: FrameRun | _Pcm16Run | None = None
        for frame in frames:
            if isinstance(frame, Lost):
                clock.expect_a_gap()
                pause, damage, length = frame.seconds, frame.damage, 0.0
            elif placed := clock.place(frame.time):
                pause, jumped = placed
                damage, length = jumped and clock.position > 0, frame.samples / frame.sample_rate
            else:
                continue
            if damage:
                self._note_damage(self._seconds + clock.position)
            clock.position += pause + length
            if round(self._seconds + clock.position, 3) > self._max_seconds:
                raise too_long(self._max_seconds)
            if run and (pause or isinstance(frame, Lost) or not run.takes(frame)):
                yield from run.end()
                run = None
            for left in range(round(pause * SAMPLE_RATE), 0, -BLOCK_SAMPLES):
                yield np.zeros((self.channels, min(left, BLOCK_SAMPLES)), np.float32)
            if not isinstance(frame, Lost):
                run = run or _start_run(frame, self.channels, stored=stored)
                yield from run.add(frame)
        if run:
            yield from run.end()
        self._seconds += clock.position
        return lacks_its_end(track, clock.position)

    def _check_stated_duration(self) -> None:
        if self._track.is_longer_than(self._max_seconds - self._seconds):
            raise too_long(self._max_seconds)

    def _note_damage(self, seconds: float) -> None:
        places = self._damaged_at
        if len(places) <= _PLACES_NAMED and (not places or seconds > places[-1] + 1):
            places.append(seconds)


def too_long(limit: float) -> SlotstreamError:
    return invalid(f"the recording is longer than the limit (max_audio_seconds) of {limit:g} s")


def _peek(
    frames: Iterator[av.AudioFrame | Lost],
) -> tuple[Iterator[av.AudioFrame | Lost], av.AudioFrame]:
    """All the frames, and the first that has sound: a header may not know the channels."""
    lost: Lost | None = None
    for frame in frames:
        if isinstance(frame, av.AudioFrame):
            return itertools.chain([lost] if lost else [], [frame], frames), frame
        lost = Lost(frame.seconds + (lost.seconds if lost else 0))
    if lost:
        raise invalid("cannot read the audio: all of it is damaged or encrypted")
    raise invalid("cannot read the audio: the file has a header, but is empty of sound")


class FrameRun:
    """Unbroken frames of one rate, format and layout, turned into the reader's channels."""

    def __init__(self, first: av.AudioFrame, channels: int, *, stored: bool) -> None:
        if first.sample_rate not in _SAMPLE_RATES:
            raise invalid(f"the audio's sample rate, {first.sample_rate} Hz, is not a usable one")
        if first.layout.nb_channels > MAX_CHANNELS:
            raise invalid(f"the audio has more channels than the limit of {MAX_CHANNELS}")
        self._kind = _kind(first)
        self._channels = channels
        self._full_scale = FullScale(stored=stored)
        self._resampler = Resampler()
        # The last of the reader's channels takes all that are left over.
        self._mixer = Mixer([channel.name for channel in first.layout.channels][channels - 1 :])
        self._held = av.AudioFifo()

    def takes(self, frame: av.AudioFrame) -> bool:
        return _kind(frame) == self._kind

    def add(self, frame: av.AudioFrame) -> Iterator[Samples]:
        frame.pts = None  # The clock has dealt with time.
        self._held.write(frame)
        # Resampling costs by the call more than by the sample.
        if self._held.samples >= _BATCH_SECONDS * frame.sample_rate:
            yield from self.drain()

    def drain(self) -> Iterator[Samples]:
        if self._held.samples:
            yield from map(self._fit, self._resampler.resample(self._held.read()))

    def end(self) -> Iterator[Samples]:
        yield from self.drain()
        yield from map(self._fit, self._resampler.resample(None))

    def _fit(self, samples: Samples) -> Samples:
        samples = self._full_scale(samples)
        if len(samples) == self._channels:
            return samples
        if len(samples) < self._channels:
            return np.pad(samples, ((0, self._channels - len(samples)), (0, 0)))
        apart = self._channels - 1
        return np.concatenate([samples[:apart], self._mixer.mix(samples[apart:])])


class _Pcm16Run:
    """Unbroken 16 kHz mono 16-bit frames, which need no filter, mixing or muting."""

    def __init__(self) -> None:
        self._held = bytearray()

    @staticmethod
    def takes(frame: av.AudioFrame) -> bool:
        kind = frame.sample_rate, frame.format.name, frame.layout.nb_channels
        return kind == (SAMPLE_RATE, "s16", 1)

    def add(self, frame: av.AudioFrame) -> Iterator[Samples]:
        self._held += memoryview(frame.planes[0])[: 2 * frame.samples]
        if len(self._held) >= 2 * BLOCK_SAMPLES:
            yield from self.end()

    def end(self) -> Iterator[Samples]:
        held, self._held = self._held, bytearray()
        if held:
            yield from_pcm16(held)


def _start_run(first: av.AudioFrame, channels: int, *, stored: bool) -> FrameRun | _Pcm16Run:
    plain = channels == 1 and _Pcm16Run.takes(first)
    return _Pcm16Run() if plain else FrameRun(first, channels, stored=stored)


def _kind(frame: av.AudioFrame) -> tuple[int, str, av.AudioLayout]:
    return frame.sample_rate, frame.format.name, frame.layout
