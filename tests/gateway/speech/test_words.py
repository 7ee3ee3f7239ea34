import pytest

from slotstream.gateway.speech.segments import TimedWord, group_words, tighten, time_words
from slotstream.gateway.speech.vad import Span
from tests.support.speech import encode, tiny


def group(text):
    tokens = encode(text)
    words = group_words(tiny().tokenizer, tokens)
    assert sum(word.token_count for word in words) == len(tokens)
    return [word.text for word in words]


@pytest.mark.parametrize(
    "expected",
    [
        ' It\'s| 3.5| "forty-two"| (or| so),| unquestionably.',
        " Il| dit :| « non »| ça| va ?",
        " ¿Cierto?| ¡Sí!",
        " 그는| 이리저리| 피하면서",
        " नमस्ते| दुनिया।",
        "桥|下，|「净|空」|2011|年| iPhone。",
        " ...",
    ],
)
def test_words_keep_their_punctuation(expected):
    assert group(expected.replace("|", "")) == expected.split("|")


@pytest.mark.parametrize("text", ["復興努力に対するリベラル派", "สวัสดีครับยินดีต้อนรับ"])
def test_a_script_without_spaces_is_split_between_whole_characters(text):
    words = group(text)
    assert "".join(words) == text
    assert len(words) > 3
    assert all(word[0].isalpha() for word in words)  # A vowel sign stays with its letter.


def test_tokens_of_an_unfinished_character_stay_with_the_last_word():
    tokens = encode(" yes努")[:-1]
    assert group_words(tiny().tokenizer, tokens) == [TimedWord(" yes", len(tokens))]


def test_a_word_runs_from_its_first_token_to_the_next_word():
    timed = time_words(
        [TimedWord(" a", 2), TimedWord(" b", 1)], [0.0, 0.2, 0.5, 0.9], [0.5, 1.0, 0.25]
    )
    assert timed == [TimedWord(" a", 2, 0.0, 0.5, 0.75), TimedWord(" b", 1, 0.5, 0.9, 0.25)]


def test_a_word_ends_where_its_closing_punctuation_starts():
    words = group_words(tiny().tokenizer, encode(" Yes, I'm"))
    timed = time_words(words, [0.0, 0.3, 0.9, 1.0, 1.2], [1.0, 0.0, 1.0, 0.5])
    assert [(w.start, w.end, w.probability) for w in timed] == [(0.0, 0.3, 1.0), (0.9, 1.2, 0.75)]


def times(words, speech):
    tight = tighten([TimedWord(text, 1, start, end) for text, start, end in words], speech)
    return [(word.start, word.end) for word in tight]


def test_a_pause_belongs_to_no_word_wherever_alignment_put_it():
    speech = [Span(1.0, 2.0), Span(4.0, 5.0)]
    early = times([(" Yes.", 0.0, 1.7), (" I", 1.7, 4.1), (" do.", 4.1, 6.0)], speech)
    assert early == [(1.0, 1.7), (4.0, 4.1), (4.1, 5.0)]
    late = times([(" Oh", 0.0, 1.9), (" yes.", 1.9, 4.2), (" I", 4.2, 4.3)], speech)
    assert late == [(1.0, 1.9), (1.9, 2.0), (4.2, 4.3)]


def test_a_word_that_the_detector_missed_keeps_its_times():
    assert times([(" so", 2.5, 3.0)], [Span(1.0, 2.0)]) == [(2.5, 3.0)]
