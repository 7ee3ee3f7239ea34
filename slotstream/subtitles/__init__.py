"""Writes segments as SRT or WebVTT subtitles.

`pieces` cuts text into what no line may split, `cuts` groups the pieces into lines and cues,
`timing` puts the cues on the clock, and `formats` spells them.
"""

from slotstream.subtitles.formats import VTT_HEADER
from slotstream.subtitles.rules import LINE_WIDTH
from slotstream.subtitles.writer import SubtitleWriter, to_srt, to_text, to_vtt

__all__ = ["LINE_WIDTH", "VTT_HEADER", "SubtitleWriter", "to_srt", "to_text", "to_vtt"]
