"""Spells cues as SRT or WebVTT, such that no player reads their text as markup."""

import html
import re

from slotstream.subtitles.timing import Cue

VTT_HEADER = "WEBVTT\n\n"

# SRT has no escapes. An invisible word joiner keeps players from reading these as markup.
_SRT_MARKUP = re.compile(r"<(?=\s*[/a-zA-Z])|\{(?=\\|[a-zA-Z]:)|\\(?=[Nnh])|--(?=>)")


def srt_block(cue: Cue, number: int) -> str:
    text = _SRT_MARKUP.sub("\\g<0>\u2060", "\n".join(cue.lines))
    return f"{number}\n{_clock(cue.start, ',')} --> {_clock(cue.end, ',')}\n{text}\n\n"


def vtt_block(cue: Cue) -> str:
    text = html.escape("\n".join(cue.lines), quote=False)
    return f"{_clock(cue.start, '.')} --> {_clock(cue.end, '.')}\n{text}\n\n"


def _clock(milliseconds: int, decimal_mark: str) -> str:
    seconds, milliseconds = divmod(milliseconds, 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{milliseconds:03}"
