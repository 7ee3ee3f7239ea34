"""Rewrites a caption as a sentence for an `alt` attribute, while its text arrives."""

import re

# A screen reader has already said that there is an image. "There is a picture of" keeps its
# picture, which may hang on a wall.
_OPENINGS = (
    *(
        f"{start}{medium} of "
        for start in ("this is ", "it is ", "it's ")
        for medium in ("a picture", "a photo", "a photograph")
    ),
    *("there is ", "there are ", "there's ", "this is ", "these are "),
    *("an image of ", "image of "),
)
_TRAILING = re.compile(r"[\s,;:-]+$")
_STOPPED = re.compile(r"[.!?…][\"'”’)]*$")
_FIRST_LETTER = re.compile(r"^(\W*)(\w)")


class AltTextEditor:
    """Holds back what it may yet have to change, so that what it has returned always stands."""

    def __init__(self) -> None:
        self._caption = ""
        self._returned = 0  # characters

    def add(self, text: str, last: bool) -> str:
        """Returns what this text adds to the sentence."""
        self._caption += text
        sentence = _sentence(self._caption, whole=last)
        added, self._returned = sentence[self._returned :], len(sentence)
        return added


def _sentence(caption: str, *, whole: bool) -> str:
    text = caption.lstrip() + " " * whole
    while True:
        if not whole and any(opening.startswith(text.lower()) for opening in _OPENINGS):
            return ""
        opening = next((each for each in _OPENINGS if text.lower().startswith(each)), "")
        if not opening:
            break
        text = text[len(opening) :].lstrip()
    text = _FIRST_LETTER.sub(lambda first: first[1] + first[2].title(), _TRAILING.sub("", text))
    return f"{text}." if whole and text and not _STOPPED.search(text) else text
