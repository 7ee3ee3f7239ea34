"""BLIP's prompts, and the spacing of its word pieces."""

import re
from collections.abc import Sequence

from tokenizers import Tokenizer

from slotstream.gateway.vision import Detokenizer, VisionAdapter
from slotstream_protos.internal.decoder_pb2 import Phrase

_JOIN_LEFT = frozenset(".,!?;:%)]}-/_@°’”")
_JOIN_RIGHT = frozenset("([{$€£#-/_@‘’“")
_AFTER_APOSTROPHE = frozenset({"s", "t", "d", "m", "re", "ve", "ll", "clock"})
# After any other word that ends in s, a lone apostrophe is taken for a possessive.
_BEFORE_QUOTATION = frozenset({"says", "reads", "spells", "states", "words", "letters", "is", "as"})
# BLIP-large begins many captions with a word of its own invention.
_INVENTED_WORD = re.compile(r"araf\w*", re.IGNORECASE)


class BlipAdapter(VisionAdapter):
    invented_words = ("arafed",)

    def prompt(self, text: str) -> list[int]:
        tokens = self.tokenizer.encode(text, add_special_tokens=False).ids
        return [self.spec.decoder_start_token_id, *tokens]

    def suppressed(self, words: Sequence[str]) -> list[Phrase]:
        """Bans the invented word, which the model spells a ##raf ##ed and not ara ##fed.

        Denied that ending it takes another ("araffe", "arafly"), and denied ##raf after a first "a"
        it goes on with nonsense ("a located boat"). So the word must not even begin.
        """
        a, raf = map(self.tokenizer.token_to_id, ("a", "##raf"))
        if a is None or raf is None or not any(_INVENTED_WORD.fullmatch(w.strip()) for w in words):
            return []
        return [Phrase(tokens=[a, raf]), Phrase(tokens=[self.spec.decoder_start_token_id, a])]

    def detokenizer(self) -> Detokenizer:
        return Spacer(self.tokenizer).add


class Spacer:
    """Joins word pieces as a person writes: "anna's t-shirt", not "anna ' s t - shirt"."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._earlier = self._last = ""  # the two latest words or marks
        self._joins_next = True
        self._open_quotes: set[str] = set()
        self._apostrophe_waits = False

    def add(self, tokens: Sequence[int], last: bool) -> str:
        # One token decodes to its piece, "##" included, and a special token to nothing.
        pieces = (self._tokenizer.decode([token], skip_special_tokens=True) for token in tokens)
        text = "".join(map(self._add, filter(None, pieces)))
        return text + self._settle_apostrophe("") if last else text

    def _add(self, piece: str) -> str:
        text = self._settle_apostrophe(piece)
        if piece == "'":  # Only the next piece tells what it is.
            self._apostrophe_waits = True
            return text
        if piece == '"':
            return text + self._quote(piece)
        if piece.startswith("##"):
            self._last += piece[2:]
            self._joins_next = False
            return text + piece[2:]
        joins = piece in _JOIN_LEFT or self._continues_figure(piece)
        return text + self._write(piece, left=joins, right=piece in _JOIN_RIGHT)

    def _settle_apostrophe(self, following: str) -> str:
        if not self._apostrophe_waits:
            return ""
        self._apostrophe_waits = False
        if following in _AFTER_APOSTROPHE:
            return self._write("'", left=True, right=True)
        plural = self._last.endswith("s") and self._last not in _BEFORE_QUOTATION
        if "'" not in self._open_quotes and plural:
            return self._write("'", left=True, right=False)
        return self._quote("'")

    def _quote(self, mark: str) -> str:
        self._open_quotes ^= {mark}
        opens = mark in self._open_quotes
        return self._write(mark, left=not opens, right=opens)

    def _continues_figure(self, piece: str) -> bool:
        """As in 3.5, 10:30, 1,000 and u.s."""
        if self._earlier[-1:].isdigit() and piece[0].isdigit():
            return self._last in (".", ":") or (self._last == "," and len(piece) == 3)
        initials = self._earlier + piece
        return self._last == "." and len(initials) == 2 and initials.isalpha()

    def _write(self, piece: str, *, left: bool, right: bool) -> str:
        text = piece if left or self._joins_next else " " + piece
        self._earlier, self._last, self._joins_next = self._last, piece, right
        return text
