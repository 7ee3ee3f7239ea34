"""Where lines and cues end."""

import pytest

from slotstream import to_vtt
from tests.support.subtitles import lines_of, read_back, segment, spoken


def cut(*segments, **options):
    return [cue.lines for cue in read_back(to_vtt(segments, **options))]


def test_a_cue_crosses_segments_to_finish_its_sentence():
    first = spoken("We walked along the river to the old")
    assert cut(first, spoken("bridge.", first.end), max_line_width=50) == [
        ["We walked along the river to the old bridge."]
    ]


def test_cues_end_with_sentences_and_lines_with_clauses():
    text = (
        "When the rain had stopped, we all went down to the harbour."
        " Dr. Lee stayed behind, because somebody had to feed the cat."
    )
    assert cut(spoken(text)) == [
        ["When the rain had stopped,", "we all went down to the harbour."],
        ["Dr. Lee stayed behind,", "because somebody had to feed the cat."],
    ]


def test_without_punctuation_a_pause_decides():
    assert cut(spoken("red green blue _ _ black white pink grey"), max_line_width=24) == [
        ["red green blue", "black white pink grey"]
    ]


def test_no_cue_spans_a_long_pause():
    assert cut(spoken("Wait for", 0), spoken("it.", 3)) == [["Wait for"], ["it."]]


def test_lines_are_even():
    assert cut(segment("red green blue black white pink"), max_line_width=26) == [
        ["red green blue", "black white pink"]
    ]


@pytest.mark.parametrize("named", [True, False], ids=["as spoken", "translated"])
@pytest.mark.parametrize(
    ("language", "first", "second"),
    [
        ("en", "Children played", "in the old school garden"),
        ("de", "Kinder spielten", "auf dem großen Schulhof"),
        ("fr", "Pierre attendait", "dans la vieille voiture"),
        ("es", "Pedro esperaba", "con los amigos mayores"),
        ("ru", "Дети долго играли", "на школьном дворе утром"),
    ],
)
def test_a_preposition_and_an_article_stay_with_their_noun(language, first, second, named):
    text = spoken(f"{first} {second}", language=language if named else "ja")
    assert cut(text, max_line_width=30) == [[first, second]]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("今日は天気がいいので、公園へ散歩に行きましょう。", "今日 天気 公園 散歩 行きましょう。"),
        ("今天天气很好，我们一起去公园散步吧！", "今天 天气 我们 一起 公园"),
        ("今天天氣很好，我們一起去公園散步吧！", "今天 天氣 我們 一起 公園"),
        ("วันนี้อากาศดีมากเราไปเดินเล่นที่ตลาดกัน", "อากาศ เดิน เล่น ตลาด"),
        ("新しいiPhone15を東京で買いました。", "iPhone15 東京 買いました。"),
    ],
)
@pytest.mark.parametrize("width", [16, 19, 22])
def test_text_without_spaces_is_cut_between_words(text, words, width):
    lines = lines_of(read_back(to_vtt([segment(text)], max_line_width=width)))
    assert len(lines) > 1 and "".join(lines) == text
    assert [word for word in words.split() if not any(word in line for line in lines)] == []


def test_wide_characters_take_two_columns_and_keep_their_punctuation():
    text = "今天天气，很好。我们「出去」吧！"
    lines = lines_of(read_back(to_vtt([segment(text)], max_line_width=8)))
    assert "".join(lines) == text
    assert all(len(line) <= 4 and line[0] not in "，。！」" and line[-1] != "「" for line in lines)


def test_french_punctuation_stays_with_its_word_across_the_space():
    lines = lines_of(read_back(to_vtt([segment("Il dit « bonjour » ici !")], max_line_width=11)))
    assert lines == ["Il dit", "« bonjour »", "ici !"]


def test_only_a_word_that_is_wider_than_a_line_is_split():
    lines = lines_of(read_back(to_vtt([segment("Donaudampfschiff ahoi")], max_line_width=10)))
    assert "".join(lines).replace(" ", "") == "Donaudampfschiffahoi"
    assert lines[-1].endswith("ahoi") and max(map(len, lines)) <= 10
