"""When cues are shown: alone, as segments arrive, and beside another channel's."""

import dataclasses

import pytest

from slotstream import SubtitleWriter, to_srt, to_text, to_vtt
from tests.support.subtitles import broken_limits, read_back, segment, spoken

SENTENCE = "The ferry leaves at nine, and it takes about an hour."


def times(*segments, **options):
    return [(cue.start, cue.end) for cue in read_back(to_srt(segments, **options))]


@pytest.mark.parametrize(
    "text",
    [
        "Hi there. See you Ann.",
        "Hello over there. See you Ann.",
        "Hello there. See you Anne.",
        "Hello there. See you soon, Ann.",
        "Hello there. See Ann.",
    ],
)
def test_a_correction_leaves_the_other_words_their_times(text):
    heard = spoken("Hello there. _ _ _ _ _ _ _ _ See you Ann.", pace=0.5)
    corrected = dataclasses.replace(heard, text=text)
    assert times(corrected, max_chars_per_second=40) == [(0, 1), (5, 6.5)]


def test_segments_that_are_given_out_of_order_keep_their_times():
    assert times(segment(" Later.", 10, 12), segment(" First.", 0, 2)) == [(0, 2), (10, 12)]


def test_cues_are_timed_by_their_words_or_else_by_their_share_of_the_text():
    uneven = spoken("Hello. _ _ _ Again.", pace=1)
    assert times(uneven) == [(0, 1), (4, 5)]
    assert times(dataclasses.replace(uneven, words=[]), max_lines=1, max_line_width=8) == [
        (0, 2.416),
        (2.5, 5),
    ]


def test_a_fast_cue_stays_to_be_read_if_a_pause_allows_it():
    fast = spoken(SENTENCE, pace=0.2)
    assert times(fast) == [(0, pytest.approx(len(SENTENCE) / 17, abs=0.001))]
    assert times(fast, max_chars_per_second=10) == [(0, len(SENTENCE) / 10)]
    assert times(fast, spoken(SENTENCE, 2.5))[0] == (0, 2.416)


def test_a_blank_too_short_to_rest_in_is_closed():
    assert times(spoken(SENTENCE), spoken(SENTENCE, 4.2))[0] == (0, 4.116)
    assert times(spoken(SENTENCE), spoken(SENTENCE, 4.5))[0] == (0, 3.85)


def test_a_brief_cue_comes_early_rather_than_delay_the_next():
    first, second = spoken("Yes.", 5, pace=0.5), spoken("Unquestionably.", 5.5, pace=2)
    rules = {"max_lines": 1, "max_line_width": 15, "min_duration": 5 / 6}
    assert times(first, second, **rules) == [(4.582, 5.416), (5.5, 7.5)]


def test_small_cues_keep_up_with_the_speech():
    speech = spoken(f"{SENTENCE} " * 20, pace=0.3)
    assert times(speech, max_lines=1, max_line_width=10)[-1][1] < speech.end + 0.5


def test_a_drawn_out_word_leaves_the_screen_in_time():
    assert times(segment("Goal!", 1, 30)) == [(1, 8)]


@pytest.mark.parametrize(
    "option",
    [
        {"max_line_width": 1},
        {"max_lines": 0},
        {"min_duration": -1},
        {"max_duration": 0.5},
        {"min_gap": float("nan")},
        {"max_chars_per_second": 0},
    ],
)
def test_an_impossible_limit_is_refused_by_name(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))} must"):
        to_srt([], **option)


def test_a_writer_holds_back_only_the_last_two_cues():
    segments = [spoken(SENTENCE, 4 * number) for number in range(6)]
    writer = SubtitleWriter("vtt")
    parts = [writer.add(each) for each in segments]
    assert [part.count("-->") for part in parts] == [0, 0, 1, 1, 1, 1]
    assert "".join(parts) + writer.finish() == to_vtt(segments)


def test_a_flush_gives_every_word_and_keeps_the_gap_to_the_next():
    writer = SubtitleWriter("srt")
    first = writer.add(spoken(SENTENCE, pace=0.1)) + writer.flush()
    assert [cue.text for cue in read_back(first)] == [SENTENCE]
    cues = read_back(first + writer.finish(spoken(SENTENCE, 1.2)))
    assert len(cues) == 2 and not broken_limits(cues)


CALL = [
    spoken("Hello?", 0, pace=0.9),
    spoken("Is that the harbour office?", 1, pace=0.2, channel=1),
    spoken("Yes,", 2.1),
    spoken("it is.", 2.5),
]


@pytest.mark.parametrize("write", [to_srt, to_vtt])
def test_cues_name_their_channel_and_make_way_for_an_answer(write):
    cues = read_back(write(CALL))
    assert [cue.text for cue in cues] == [
        "[Channel 0] Hello?",
        "[Channel 1] Is that the harbour office?",
        "[Channel 0] Yes, it is.",
    ]
    assert not broken_limits(cues)


def test_text_has_a_line_for_each_turn():
    assert to_text(CALL, channel_names=["Office"]).splitlines() == [
        "Office: Hello?",
        "Channel 1: Is that the harbour office?",
        "Office: Yes, it is.",
    ]
    assert to_text(CALL[2:]) == "Yes, it is.\n"


def test_channels_that_speak_at_once_are_shown_at_once():
    left, right = segment("aaaa bbbb cccc dddd", 0, 8), segment("eeee", 1, 2, channel=1)
    assert times(left, right, max_line_width=4) == [(0, 3.916), (1, 2), (4, 8)]


def test_a_silent_channel_does_not_hold_up_a_writer():
    writer = SubtitleWriter("srt", channel_names=[])
    segments = [spoken("Go on.", channel=1), *(spoken(SENTENCE, 1 + 4 * n) for n in range(6))]
    assert "".join(map(writer.add, segments)).count("-->") >= 4


def test_a_writer_must_be_told_of_several_channels():
    with pytest.raises(ValueError, match="channel_names"):
        SubtitleWriter("srt").add(*CALL)
