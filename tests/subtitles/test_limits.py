"""The limits hold, and every word is there: for any text and times, and for real recordings."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slotstream import SubtitleWriter, Word, to_srt, to_vtt
from tests.support.subtitles import broken_limits, lines_of, read_back, segment

WORDS = st.one_of(
    st.sampled_from(
        ["the", "of", "and", "Mr.", "rain,", "Yes.", "«", "?", "公園へ行く。", "อากาศดี"]
    ),
    st.text("ab<>&-.é語\n ", min_size=1, max_size=25),
)
# Each word's pause and length, in seconds. A negative pause runs the clock backwards.
PAUSES = st.sampled_from([0, 0, 0, 0.01, 0.3, 1, 2.5, 20, -0.5])
LENGTHS = st.sampled_from([0, 0.02, 0.2, 0.2, 0.5, 9])
RULES = st.just({}) | st.fixed_dictionaries(
    {
        "max_line_width": st.integers(2, 60),
        "max_lines": st.integers(1, 4),
        "min_duration": st.floats(0, 2),
        "max_duration": st.floats(2.001, 10),
        "min_gap": st.floats(0, 1),
        "max_chars_per_second": st.floats(1, 40),
    }
)


@st.composite
def transcripts(draw, channels=1):
    segments, clocks = [], [0.0] * channels
    for _ in range(draw(st.integers(1, 6))):
        words, channel = [], draw(st.integers(0, channels - 1))
        for word, pause, length in draw(st.lists(st.tuples(WORDS, PAUSES, LENGTHS), min_size=1)):
            start = max(0, clocks[channel] + pause)
            words.append(Word(f" {word}", start, start + length, 1.0))
            clocks[channel] = start + length
        text, timed = "".join(word.word for word in words), words * draw(st.booleans())
        segments.append(segment(text, words[0].start, words[-1].end, words=timed, channel=channel))
    return sorted(segments, key=lambda each: each.start)


def letters(texts):
    return "".join("".join(texts).split())


@settings(derandomize=True, max_examples=150, deadline=None)
@given(transcripts(), RULES, st.lists(st.booleans(), min_size=6, max_size=6))
def test_every_file_keeps_the_limits_and_its_text(segments, rules, flushes):
    writer = SubtitleWriter("vtt", **rules)
    parts = [
        writer.add(each) + (writer.flush() if flush else "")
        for each, flush in zip(segments, flushes, strict=False)
    ]
    whole = read_back(to_vtt(segments, **rules))
    assert read_back(to_srt(segments, **rules)) == whole
    for cues in (whole, read_back("".join(parts) + writer.finish())):
        assert broken_limits(cues, **rules) == []
        assert letters(lines_of(cues)) == letters(each.text for each in segments)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(transcripts(channels=2))
def test_each_channel_keeps_the_limits_and_its_text(segments):
    cues = read_back(to_vtt(segments, channel_names="LR"))
    assert [cue.start for cue in cues] == sorted(cue.start for cue in cues)
    for channel, label in enumerate(["[L] ", "[R] "]):
        own = [cue for cue in cues if cue.text.startswith(label)]
        assert broken_limits(own) == []
        said = letters(each.text for each in segments if each.channel == channel)
        assert letters(cue.text.removeprefix(label) for cue in own) == said


# Articles, prepositions and conjunctions, apart from the product's own list.
WEAK_END = re.compile(
    r"\b(a|an|the|about|after|against|among|as|at|before|between|by|during|except|for|from|in|into"
    r"|near|of|on|over|since|than|through|to|towards|under|upon|with|without|although|and|because"
    r"|but|if|nor|or|so|that|though|unless|until|when|whether|while|yet)\W*$",
    re.IGNORECASE,
)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["voxpopuli-en-000.ogg", "ljspeech-LJ001-0001-0032-joined.flac"])
def test_subtitles_of_a_long_recording_are_fit_to_publish(speech_client, eval_data, name):
    transcript = speech_client.transcribe(eval_data / "long" / name, word_timestamps=True)
    for write in (to_srt, to_vtt):
        cues = read_back(write(transcript.segments))
        lines = lines_of(cues)
        assert cues[-1].end > 60 and broken_limits(cues) == []
        assert " ".join(lines).split() == transcript.text.split()
        assert sum(bool(WEAK_END.search(line)) for line in lines) <= 0.05 * len(lines)
        first = 0
        for cue in cues:
            assert abs(cue.start - transcript.words[first].start) <= 0.5
            first += len(cue.text.split())
