"""A plain client of /v1/realtime, which can also send what no SDK would."""

import base64
import json

from websockets.sync.client import connect

from tests.support.media import raw

TRANSCRIPTION = "conversation.item.input_audio_transcription"


class Socket:
    """Events are named by the last word of their type. `events` has all that were read."""

    def __init__(self, server, query="", path="/v1/realtime", **options):
        self.wire = connect(f"ws://{server.http_address}{path}?{query}", **options).__enter__()
        self.events = []
        self.until("created")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wire.close()

    def send(self, kind, **fields):
        self.wire.send(json.dumps({"type": kind, **fields}))

    def update(self, include=None, **settings):
        session = {"type": "transcription", "audio": {"input": settings}, "include": include}
        self.send("session.update", session=session)
        return self.until("updated")["session"]

    def say(self, samples, format="s16le", rate=24_000):
        self.send("input_audio_buffer.append", audio=encode(raw(samples, format, rate)))

    def commit(self):
        self.send("input_audio_buffer.commit")
        return self.until("completed")["transcript"]

    def until(self, name):
        while True:
            self.events.append(event := json.loads(self.wire.recv(timeout=120)))
            if name_of(event) == name:
                return event
            assert name_of(event) not in ("error", "failed"), event

    def all(self, name):
        return [event for event in self.events if name_of(event) == name]


def encode(audio):
    return base64.b64encode(audio).decode()


def name_of(event):
    return event["type"].rpartition(".")[2]
