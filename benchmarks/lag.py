"""How long after each word is spoken a live stream first shows it.

Deltas carry no times. So the text on show is matched, after every event, against a transcript of
the same audio whose words have times.
"""

import asyncio
import bisect
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from difflib import SequenceMatcher

from benchmarks.audio import RATE, Samples, to_pcm
from benchmarks.scoring import plain_words
from slotstream import Event, Retract, Segment, TextDelta, Word

# Seconds since the audio began, and the event that came then.
TimedEvent = tuple[float, Event]
_CONTEXT_WORDS = 30
_CHUNK_SAMPLES = RATE // 10


async def paced(samples: Samples, began: float) -> AsyncIterator[bytes]:
    """Like a microphone, gives each chunk when its last sample is due."""
    for start in range(0, len(samples), _CHUNK_SAMPLES):
        chunk = samples[start : start + _CHUNK_SAMPLES]
        await asyncio.sleep(began + (start + len(chunk)) / RATE - time.monotonic())
        yield to_pcm(chunk)


def word_lags(spoken: Sequence[Word], events: Sequence[TimedEvent]) -> list[float]:
    """One lag for each word. A word that is misheard counts as shown when a later one is.

    Words that are never reached count with the time of the last event.
    """
    words = [text for word in spoken for text in plain_words(word.word)]
    ends = [word.end for word in spoken for _ in plain_words(word.word)]
    lags: list[float] = []
    for now, text in _text_on_show(events):
        first = max(0, len(lags) - _CONTEXT_WORDS)
        # Only what has been said by now, so that a lucky guess earns nothing.
        said = words[first : bisect.bisect(ends, now)]
        shown = plain_words(text[-20 * _CONTEXT_WORDS :])[-_CONTEXT_WORDS:]
        blocks = SequenceMatcher(None, said, shown, autojunk=False).get_matching_blocks()
        # One word alone may match by chance, unless it is the very next.
        sure = [each for each in blocks[:-1] if each.size > 1 or first + each.a == len(lags)]
        reached = first + max((each.a + each.size for each in sure), default=0)
        lags += [now - end for end in ends[len(lags) : reached]]
    return lags + [events[-1][0] - end for end in ends[len(lags) :]]


def _text_on_show(events: Sequence[TimedEvent]) -> Iterator[tuple[float, str]]:
    final = ""
    provisional: defaultdict[int, str] = defaultdict(str)
    for now, event in events:
        match event:
            case TextDelta():
                provisional[event.window] += event.text
            case Retract():
                provisional.pop(event.window, None)
            case Segment():
                provisional.pop(event.window, None)
                final += event.text
        yield now, final + "".join(text for _, text in sorted(provisional.items()))
