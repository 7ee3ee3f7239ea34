"""Reads a recording of any length as blocks of 16 kHz samples, in constant memory."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import BinaryIO, Self

import av
import numpy as np

from model_runtime.families.whisper import SAMPLE_RATE
from slotstream.errors import SlotstreamError, invalid
from slotstream.gateway.media.clock import Clock
from slotstream.gateway.media.container import choose_track, open_container, unused_tracks
from slotstream.gateway.media.damage import lacks_its_end, tag_bytes
from slotstream.gateway.media.samples import Mixer, Resampler, Samples, finite
from slotstream.gateway.media.track import Lost, format_name, read_frames, read_packets, seconds_of
from slotstream.gateway.media.upload import Upload

BLOCK_SAMPLES = 10 * SAMPLE_RATE
MAX_CHANNELS = 64
# Far below this, one packet would resample to gigabytes.
_SAMPLE_RATES = range(2_000, 3_072_001)
# Formats whose header states the duration. For the others FFmpeg estimates it.
_STATED_DURATION = ("aiff", "flac", "matroska", "mov", "w64", "wav")


class AudioReader:
    """A context manager. `warnings` is complete once `blocks` has ended."""

    def __init__(
        self,
        file: BinaryIO,
        *,
        track: int | None = None,
        split_channels: bool = False,
        max_seconds: float,
    ) -> None:
        whole = Upload(file)
        # A large cover picture would hide the format behind it.
        self._upload = whole.after(tag_bytes(whole, 0)) if whole.peek(0, 3) == b"ID3" else whole
        self._max_seconds = max_seconds
        self._damaged_at: list[float] = []  # the first few places
        with contextlib.ExitStack() as stack:
            self._container = stack.enter_context(open_container(self._upload))
            self._format = format_name(self._container)
            self._stream = choose_track(self._container, self._upload, track)
            self._check_duration(track)
            self.warnings = unused_tracks(self._container, self._stream) if track is None else []
            self._frames, first = self._peek()
            self.channels = first.layout.nb_channels if split_channels and first else 1
            stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._container.close()

    def blocks(self) -> Iterator[Samples]:
        """float32 [channels, samples], from 0 on the container's clock, with silence in gaps."""
        held, count = [], 0
        for piece in self._pieces():
            held.append(piece)
            count += piece.shape[1]
            while count >= BLOCK_SAMPLES:
                joined = np.concatenate(held, axis=1)
                held, count = [joined[:, BLOCK_SAMPLES:]], count - BLOCK_SAMPLES
                yield np.ascontiguousarray(joined[:, :BLOCK_SAMPLES])
        if count:
            yield np.concatenate(held, axis=1)

    def _pieces(self) -> Iterator[Samples]:
        clock = Clock(self._format, (self._container.start_time or 0) / av.time_base)
        run: _Run | None = None
        for frame in self._frames:
            if isinstance(frame, Lost):
                clock.expect_a_gap()
                pause, damage = frame.seconds, frame.damage
            elif placed := clock.place(frame.time):
                pause, damage = placed[0], placed[1] and run is not None
            else:
                continue
            if damage:
                self._note_damage(clock.position)
            clock.position += pause
            if isinstance(frame, av.AudioFrame):
                clock.position += frame.samples / frame.sample_rate
            if clock.position > self._max_seconds:
                raise self._too_long()
            if run and (pause or not (isinstance(frame, Lost) or run.takes(frame))):
                yield from run.add(None)
                run = None
            if pause:
                yield from self._silence(pause)
            if isinstance(frame, av.AudioFrame):
                run = run or _Run(frame, self.channels)
                yield from run.add(frame)
        if run:
            yield from run.add(None)
        self._warn_of_damage(clock.position)

    def _silence(self, seconds: float) -> Iterator[Samples]:
        for left in range(round(seconds * SAMPLE_RATE), 0, -BLOCK_SAMPLES):
            yield np.zeros((self.channels, min(left, BLOCK_SAMPLES)), np.float32)

    def _peek(self) -> tuple[Iterator[av.AudioFrame | Lost], av.AudioFrame | None]:
        """All frames, and the first with sound: a header may not know the channels."""
        frames = read_frames(self._container, self._stream, self._upload)
        lost: Lost | None = None
        for frame in frames:
            if isinstance(frame, av.AudioFrame):
                return itertools.chain([lost, frame] if lost else [frame], frames), frame
            lost = Lost(frame.seconds + (lost.seconds if lost else 0))
        if lost:
            raise invalid("cannot read the audio: all of it is damaged or encrypted")
        raise invalid("cannot read the audio: the file has a header, but no sound after it")

    def _check_duration(self, track: int | None) -> None:
        seconds = (self._container.duration or 0) / av.time_base
        if self._format == "matroska":  # It states when it ends.
            seconds -= (self._container.start_time or 0) / av.time_base
        elif self._stream.duration and self._stream.time_base:
            seconds = float(self._stream.duration * self._stream.time_base)
        if 0 < seconds <= self._max_seconds:
            return
        if seconds > 0 and self._format in _STATED_DURATION:
            raise self._too_long()
        # Adding up packets is far quicker than finding out by transcribing up to the limit.
        upload = self._upload.after(0)
        with open_container(upload) as container:
            packets = read_packets(container, choose_track(container, upload, track))
            totals = itertools.accumulate(map(seconds_of, filter(None, packets)))
            if any(total > self._max_seconds for total in totals):
                raise self._too_long()

    def _too_long(self) -> SlotstreamError:
        return invalid(
            f"the recording is longer than the limit (max_audio_seconds) of {self._max_seconds:g} s"
        )

    def _note_damage(self, seconds: float) -> None:
        places = self._damaged_at
        if len(places) < 6 and (not places or seconds > places[-1] + 1):
            places.append(seconds)

    def _warn_of_damage(self, seconds: float) -> None:
        if places := [f"{place:.1f} s" for place in self._damaged_at]:
            where = ", ".join(places[:5]) + (" and later" if places[5:] else "")
            self.warnings.append(
                f"the audio is damaged or missing at {where}; silence was put in its place"
            )
        if lacks_its_end(self._upload, self._format, self._stream):
            self.warnings.append(f"the file is cut short: its audio ends early, at {seconds:.1f} s")


class _Run:
    """Unbroken frames of one rate, format and layout, turned into the reader's channels."""

    def __init__(self, first: av.AudioFrame, channels: int) -> None:
        if first.sample_rate not in _SAMPLE_RATES:
            raise invalid(f"the audio's sample rate, {first.sample_rate} Hz, is not a usable one")
        if first.layout.nb_channels > MAX_CHANNELS:
            raise invalid(f"the audio has more channels than the limit of {MAX_CHANNELS}")
        self._kind = _kind(first)
        self._channels = channels
        self._resampler = Resampler()
        # The last of the reader's channels takes all that are left over.
        self._mixer = Mixer([channel.name for channel in first.layout.channels][channels - 1 :])
        self._held: list[Samples] = []
        self._count = 0

    def takes(self, frame: av.AudioFrame) -> bool:
        return _kind(frame) == self._kind

    def add(self, frame: av.AudioFrame | None) -> Iterator[Samples]:
        """Gives about a second at a time. None ends the run."""
        if frame:
            frame.pts = None  # The clock has dealt with time.
        for piece in self._resampler.resample(frame):
            self._held.append(piece)
            self._count += piece.shape[1]
        if self._count >= (SAMPLE_RATE if frame else 1):
            samples = finite(np.concatenate(self._held, axis=1))
            self._held, self._count = [], 0
            yield self._fit(samples)

    def _fit(self, samples: Samples) -> Samples:
        if len(samples) <= self._channels:
            return np.pad(samples, ((0, self._channels - len(samples)), (0, 0)))
        apart = self._channels - 1
        return np.concatenate([samples[:apart], self._mixer.mix(samples[apart:])])


def _kind(frame: av.AudioFrame) -> tuple[int, str, av.AudioLayout]:
    return frame.sample_rate, frame.format.name, frame.layout
