import pytest

from model_runtime.checkpoint import open_checkpoint
from slotstream.gateway.text.detokenizer import TextStream, decode_text


@pytest.fixture(scope="module")
def tokenizer():
    return open_checkpoint("openai/whisper-tiny", weights=False).tokenizer


@pytest.mark.parametrize(
    "text", ["復興努力に対する", "桥下垂直净空", " 닭볶음탕을 먹었다", " a 🙂 b"]
)
def test_pieces_hold_whole_characters_and_the_tokens_that_spell_them(tokenizer, text):
    tokens = tokenizer.encode(text, add_special_tokens=False).ids
    stream = TextStream(tokenizer)
    answers = [stream.add([token], [-index]) for index, token in enumerate(tokens)]
    pieces = [piece for piece in answers if piece]
    assert len(pieces) < len(tokens)  # Some token did end inside a character.
    assert "".join(piece.text for piece in pieces) == text
    assert all(tokenizer.decode(list(piece.token_ids)) == piece.text for piece in pieces)
    assert [-logprob for piece in pieces for logprob in piece.logprobs] == [*range(len(tokens))]


def test_a_character_that_is_never_finished_is_left_out(tokenizer):
    half, _ = tokenizer.encode("努", add_special_tokens=False).ids
    tokens = [half, *tokenizer.encode(" yes", add_special_tokens=False).ids, half]
    assert TextStream(tokenizer).add(tokens, [0.0] * len(tokens)).text == " yes"
    assert decode_text(tokenizer, tokens) == " yes"
