import pytest

from slotstream.gateway.families.whisper import fit_to_window, split_at_timestamps
from slotstream.gateway.speech.segments import (
    TimedWord,
    TokenSegment,
    fit_to_speech,
    long_pauses,
    split_at_pauses,
)
from slotstream.gateway.speech.vad import Span
from tests.support.speech import tiny


def split(*items, seconds=10.0):
    """Floats are timestamps, and integers are tokens."""
    spec = tiny().spec
    tokens = [spec.timestamps.first + round(i * 50) if isinstance(i, float) else i for i in items]
    return split_at_timestamps(spec, tokens, [-token for token in tokens], seconds)


def cue(start, end, *tokens, closed=True):
    return TokenSegment(start, end, list(tokens), [-token for token in tokens], closed)


def test_text_between_two_timestamps_is_a_cue():
    assert split(0.5, 1, 2, 3.0, 4.0, 3, 6.0, 6.0) == [cue(0.5, 3, 1, 2), cue(4, 6, 3)]


def test_text_without_a_last_timestamp_runs_to_the_end_of_the_window():
    assert split(0.0, 1, 3.0, 3.0, 2) == [cue(0, 3, 1), cue(3, 10, 2, closed=False)]
    assert split(1, 2) == [cue(0, 10, 1, 2, closed=False)]


def test_special_tokens_are_not_text():
    assert split(0.0, 1, tiny().spec.decoder_start_token_id, 2, 1.0) == [cue(0, 1, 1, 2)]


def test_text_past_the_end_is_kept_and_its_times_are_not():
    assert fit_to_window([cue(0, 4, 1), cue(4, 8, 2), cue(8, 9, 3)], 7.0) == [
        cue(0, 4, 1),
        cue(4, 7, 2, 3),
    ]
    assert fit_to_window([cue(0.8, 2, 1)], 0.6) == [cue(0, 0.6, 1)]


@pytest.mark.parametrize(
    ("given", "fitted"), [((0, 5), (1, 4)), ((2, 3), (2, 3)), ((4, 9), (7, 9)), ((5, 6), (5, 6))]
)
def test_a_cue_loses_the_silence_at_its_ends(given, fitted):
    assert fit_to_speech(cue(*given, 1), [Span(1, 4), Span(7, 10)]) == cue(*fitted, 1)


def test_a_cue_is_split_only_at_long_pauses():
    words = [TimedWord(" a", 1, 0, 1), TimedWord(" b", 2, 2, 3), TimedWord(" c", 1, 6, 7)]
    pauses = long_pauses([Span(0, 1), Span(2, 3), Span(6, 7)])
    parts = split_at_pauses(cue(0, 8, 1, 2, 3, 4), words, pauses)
    assert [(part.start, part.end, part.tokens) for part in parts] == [
        (0, 3, [1, 2, 3]),
        (6, 7, [4]),
    ]
    assert [word for part in parts for word in part.words] == words
