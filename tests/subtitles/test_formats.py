import re

import av
import pytest

from slotstream import to_srt, to_vtt
from tests.support.subtitles import segment


def test_each_format_is_written_exactly():
    segments = [segment(" Hello.", 0, 1.5), segment(" Goodbye.", 3599.9996, 3601.25)]
    assert to_srt(segments) == (
        "1\n00:00:00,000 --> 00:00:01,500\nHello.\n\n2\n01:00:00,000 --> 01:00:01,250\nGoodbye.\n\n"
    )
    assert to_vtt(segments) == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\nHello.\n\n"
        "01:00:00.000 --> 01:00:01.250\nGoodbye.\n\n"
    )


def test_blank_segments_give_no_cue():
    assert to_srt([segment(" \n")]) == ""
    assert to_vtt([]) == "WEBVTT\n\n"


@pytest.mark.parametrize(("write", "suffix"), [(to_srt, "srt"), (to_vtt, "vtt")])
def test_ffmpeg_reads_markup_and_cue_syntax_as_text(write, suffix, tmp_path):
    text = "<b>R&D</b> <font color=red>\n\n2\n00:00:05,000 --> 00:00:06,000\n\x1b[2J 1 < 2"
    path = tmp_path / f"talk.{suffix}"
    path.write_text(write([segment(text)], max_line_width=200))
    with av.open(path) as container:
        packets = [packet for packet in container.demux() if packet.size]
        shown = [line.dialogue.decode() for packet in packets for line in packet.decode()]
    assert [line.replace("\u2060", "") for line in shown] == [
        "<b>R&D</b> <font color=red> 2 00:00:05,000 --> 00:00:06,000 [2J 1 < 2"
    ]


def test_srt_override_codes_are_broken_up():
    srt = to_srt([segment(r"{\an8}top C:\Notes {y:i}")])
    assert not re.search(r"\{\\|\\N|\{y:", srt)
    assert r"{\an8}top C:\Notes {y:i}" in srt.replace("\u2060", "")


def test_a_channels_name_is_text_too():
    named = {"channel_names": ["<i>A\n\nB"]}
    assert "\n[&lt;i&gt;A B] Hello." in to_vtt([segment("Hello.")], **named)
    assert "\n[<\u2060i>A B] Hello." in to_srt([segment("Hello.")], **named)
