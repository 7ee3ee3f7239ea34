"""What the tests of transcripts share."""

import functools
import json
import queue
import re

import numpy as np

from model_runtime.checkpoint import open_checkpoint
from slotstream import Retract, Segment, TextDelta
from slotstream.gateway.media.audio import AudioReader
from tests.support.media import audio_bytes, pcm16

A = "the morning train left the station in heavy rain"
B = "nobody on board seemed to mind because the coffee was hot and the view was beautiful"


class Microphone:
    def __init__(self, client, **options):
        self._chunks = queue.SimpleQueue()
        self._stream = client.transcribe_live(iter(self._chunks.get, None), timeout=120, **options)
        self.events = [next(self._stream)]

    def say(self, samples, until=None):
        self.send(pcm16(samples), until)

    def send(self, item, until=None):
        self._chunks.put(item)
        while until:
            self.events.append(next(self._stream))
            if isinstance(self.events[-1], until):
                return

    def close(self):
        self._chunks.put(None)
        self.events += self._stream


@functools.cache
def tiny():
    return open_checkpoint("openai/whisper-tiny", weights=False)


def encode(text):
    return tiny().tokenizer.encode(text, add_special_tokens=False).ids


def wav(*parts):
    return audio_bytes(np.concatenate(parts, axis=-1), codec="pcm_f32le")


def plain(text):
    """Lower case, without punctuation. The model spells "on board" both ways."""
    return " ".join(re.findall(r"\w+", text.lower())).replace("onboard", "on board")


def read_samples(path):
    with path.open("rb") as file, AudioReader(file, max_seconds=3600) as reader:
        return np.concatenate([block[0] for block in reader.blocks()])


def manifest(folder):
    return [json.loads(line) for line in (folder / "manifest.jsonl").read_text().splitlines()]


def of_type(events, kind):
    return [event for event in events if isinstance(event, kind)]


def final_text(events):
    """Also checks that the deltas left standing say just what the segments do, window by window."""
    standing, final = {}, {}
    for event in events:
        if isinstance(event, TextDelta):
            assert event.window not in final
            standing[event.window] = standing.get(event.window, "") + event.text
        elif isinstance(event, Retract):
            assert event.window not in final
            del standing[event.window]
        elif isinstance(event, Segment):
            final[event.window] = final.get(event.window, "") + event.text
    assert standing == final
    segments = of_type(events, Segment)
    assert [segment.id for segment in segments] == list(range(len(segments)))
    return "".join(segment.text for segment in segments)
