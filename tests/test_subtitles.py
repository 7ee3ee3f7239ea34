import html
import re

import av
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slotstream import Segment, Word, to_srt, to_vtt


def segment(text, start=0.0, end=10.0, **fields):
    return Segment(id=0, start=start, end=end, text=text, **fields)


def cues(vtt):
    """(start, end, lines) of each."""
    found = []
    for block in vtt.split("\n\n")[1:-1]:
        times, *lines = block.split("\n")
        clocks = re.findall(r"(\d+):(\d\d):(\d\d\.\d{3})", times)
        start, end = (int(h) * 3600 + int(m) * 60 + float(s) for h, m, s in clocks)
        found.append((start, end, [html.unescape(line) for line in lines]))
    return found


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


def test_a_long_segment_is_cut_at_its_words_times():
    words = [Word(f" word{n}", n * n, n * n + 0.5, 1.0) for n in range(4)]
    long = segment("".join(word.word for word in words), 0, 9.5, words=words)
    assert cues(to_vtt([long], max_line_width=6)) == [
        (0, 1.5, ["word0", "word1"]),
        (4, 9.5, ["word2", "word3"]),
    ]


def test_lines_are_even():
    (cue,) = cues(to_vtt([segment("one two three four five six")], max_line_width=24))
    assert cue[2] == ["one two three", "four five six"]


def test_wide_characters_take_two_columns_and_keep_their_punctuation():
    found = cues(to_vtt([segment("今天天气，很好。我们出去吧！")], max_line_width=8))
    lines = [line for _, _, shown in found for line in shown]
    assert "".join(lines) == "今天天气，很好。我们出去吧！"
    assert all(len(line) <= 4 and line[0] not in "，。！" for line in lines)


def test_the_cues_of_two_channels_are_in_the_order_of_time():
    left, right = segment("aaaa bbbb cccc dddd", 0, 8), segment("eeee", 1, 2, channel=1)
    assert [start for start, _, _ in cues(to_vtt([left, right], max_line_width=4))] == [0, 1, 4]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text("ab<>&-.é\n\t "), st.integers(2, 20))
def test_wrapping_keeps_every_letter_within_the_width_and_the_time(text, width):
    found = cues(to_vtt([segment(text, 5, 15)], max_line_width=width))
    lines = [line for _, _, shown in found for line in shown]
    assert "".join(lines).replace(" ", "") == "".join(text.split())
    assert all(0 < len(line) <= width for line in lines)
    assert all(len(shown) <= 2 for _, _, shown in found)
    times = [time for start, end, _ in found for time in (start, end)]
    assert times == sorted(times)
    assert all(5 <= time <= 15 for time in times)
