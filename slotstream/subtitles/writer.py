"""Writes a transcript's segments as subtitles, at once or as they arrive, or as labelled text."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from typing import Literal, Unpack

from slotstream.client.results import Segment
from slotstream.subtitles.formats import VTT_HEADER, srt_block, vtt_block
from slotstream.subtitles.pieces import plain
from slotstream.subtitles.rules import LINE_WIDTH, SubtitleOptions, SubtitleRules, channel_name
from slotstream.subtitles.timing import LEAD, Cue, CueTrack

SubtitleFormat = Literal["srt", "vtt"]

_SHORTEST_FLUSH_PAUSE = 600  # milliseconds that `flush` counts on, for the last cue to be read in


class SubtitleWriter:
    """Writes subtitles while segments arrive. Joined, what its methods return is the file.

    The options are those of `to_srt`. For several channels give `channel_names`, if only `[]`.
    """

    def __init__(
        self,
        format: SubtitleFormat,
        *,
        max_line_width: int = LINE_WIDTH,
        channel_names: Sequence[str] | None = None,
        **options: Unpack[SubtitleOptions],
    ) -> None:
        if format not in ("srt", "vtt"):
            raise ValueError(f"format must be srt or vtt, not {format!r}")
        self._format = format
        self._rules = SubtitleRules(max_line_width, **options)
        self._names = channel_names
        self._header = VTT_HEADER if format == "vtt" else ""
        self._tracks: dict[int, CueTrack] = {}
        self._latest_starts: dict[int, int] = {}  # of each channel's segments, in milliseconds
        self._waiting: list[Cue] = []  # Another channel's cue may still come before or into them.
        self._written = 0

    def add(self, *segments: Segment) -> str:
        """Takes segments in the order of their start, and returns the cues that are now settled."""
        for segment in segments:
            self._take(segment)
        now = max(self._latest_starts.values(), default=0)
        for track in self._tracks.values():
            fell_silent = now - track.spoken_until > self._rules.longest + self._rules.gap
            self._waiting += track.take_all(math.inf) if fell_silent else track.take_settled()
        if self._names is None:
            return self._write(before=math.inf)
        return self._write(min([now, *(track.held_from for track in self._tracks.values())]) - LEAD)

    def flush(self) -> str:
        """Returns the cues that were held back. Call it when live speech pauses."""
        return self._write_all(_SHORTEST_FLUSH_PAUSE)

    def finish(self, *segments: Segment) -> str:
        """Takes any last segments, and returns the rest of the file."""
        for segment in segments:
            self._take(segment)
        return self._write_all(math.inf)

    def _take(self, segment: Segment) -> None:
        channel, names = segment.channel, self._names
        if channel and names is None:
            raise ValueError("the segments have several channels: give channel_names, if only []")
        if channel not in self._tracks:
            label = "" if names is None else f"[{plain(channel_name(channel, names))}]"
            self._tracks[channel] = CueTrack(self._rules, label)
        track = self._tracks[channel]
        others = (start for other, start in self._latest_starts.items() if other != channel)
        answered = any(track.spoken_until <= at < 1000 * segment.start for at in others)
        track.add(segment, begins_turn=answered)
        self._latest_starts[channel] = round(1000 * segment.start)

    def _write_all(self, quiet_for: float) -> str:
        for track in self._tracks.values():
            self._waiting += track.take_all(quiet_for)
        return self._write(before=math.inf)

    def _write(self, before: float) -> str:
        """No cue that is still to be made starts before this time."""
        cues, gap = sorted(self._waiting, key=attrgetter("start")), self._rules.gap
        blocks = []
        for after, cue in enumerate(cues, 1):
            if cue.end + gap > before:
                break
            # Cues of two channels overlap only where their speech does, or one would be too short.
            ends = (cues[later].start - gap for later in range(after, len(cues)))
            end = next((end for end in ends if end >= cue.earliest_end), cue.end)
            blocks.append(self._spell(replace(cue, end=min(cue.end, end))))
        self._waiting = cues[len(blocks) :]
        header, self._header = self._header, ""
        return header + "".join(blocks)

    def _spell(self, cue: Cue) -> str:
        self._written += 1
        return srt_block(cue, self._written) if self._format == "srt" else vtt_block(cue)


def to_srt(
    segments: Iterable[Segment],
    *,
    max_line_width: int = LINE_WIDTH,
    channel_names: Sequence[str] | None = None,
    **options: Unpack[SubtitleOptions],
) -> str:
    """Returns SubRip text, cut at sentence ends, clauses and pauses. Word times make it exact.

    Cues say which channel speaks if there are several, or if `channel_names` is given.
    """
    ordered, names = _in_order(segments, channel_names)
    writer = SubtitleWriter("srt", max_line_width=max_line_width, channel_names=names, **options)
    return writer.finish(*ordered)


def to_vtt(
    segments: Iterable[Segment],
    *,
    max_line_width: int = LINE_WIDTH,
    channel_names: Sequence[str] | None = None,
    **options: Unpack[SubtitleOptions],
) -> str:
    """Returns WebVTT text, with the cues of `to_srt`."""
    ordered, names = _in_order(segments, channel_names)
    writer = SubtitleWriter("vtt", max_line_width=max_line_width, channel_names=names, **options)
    return writer.finish(*ordered)


def to_text(segments: Iterable[Segment], *, channel_names: Sequence[str] | None = None) -> str:
    """Returns a line of text or, where `to_srt` names channels, a labelled line for each turn."""
    ordered, names = _in_order(segments, channel_names)
    if names is None:
        return "".join(segment.text for segment in ordered).strip() + "\n"
    turns = groupby((s for s in ordered if plain(s.text)), key=attrgetter("channel"))
    return "".join(
        plain(f"{channel_name(channel, names)}: {''.join(segment.text for segment in turn)}") + "\n"
        for channel, turn in turns
    )


def _in_order(
    segments: Iterable[Segment], names: Sequence[str] | None
) -> tuple[list[Segment], Sequence[str] | None]:
    """Sorts the segments by their start. The names are None if none is to be said."""
    ordered = sorted(segments, key=attrgetter("start"))
    return ordered, () if names is None and any(each.channel for each in ordered) else names
