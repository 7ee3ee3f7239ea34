"""How long a voice agent waits for an utterance's final text, and how long a peer would take."""

import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

import numpy as np

from benchmarks.audio import read_audio, silence
from benchmarks.data import Sample
from benchmarks.lag import paced
from benchmarks.peers.process import PeerProcess
from benchmarks.server import Server
from slotstream import Commit, SpeechStopped, Turn

PAUSE_SECONDS = 0.5  # the Realtime protocol's default


@dataclass(frozen=True)
class Wait:
    seconds: float
    text: str


async def after_commit(server: Server, clip: Sample) -> Wait:
    """The client ends the turn, with the clip's last sample."""
    began = time.monotonic()

    async def inputs() -> AsyncIterator[bytes | Commit]:
        async for chunk in paced(read_audio(clip.path), began):
            yield chunk
        yield Commit()

    events = server.client.transcribe_live(
        inputs(), language=clip.language, committed_text=True, turn_events=True, manual_turns=True
    )
    ((arrived, turn),) = [(time.monotonic(), e) async for e in events if isinstance(e, Turn)]
    return Wait(arrived - began - turn.end, turn.text)


async def after_pause(server: Server, clip: Sample) -> Wait:
    """The server ends the turn. Of several in one clip, the last counts."""
    samples = np.concatenate([read_audio(clip.path), silence(3 * PAUSE_SECONDS)])
    began = time.monotonic()
    events = server.client.transcribe_live(
        paced(samples, began),
        language=clip.language,
        committed_text=True,
        turn_events=True,
        silence_seconds=PAUSE_SECONDS,
    )
    texts, due, arrived = [], began, began
    async for event in events:
        if isinstance(event, SpeechStopped):
            due = began + event.time + PAUSE_SECONDS
        elif isinstance(event, Turn):
            arrived = time.monotonic()
            texts.append(event.text)
    return Wait(arrived - due, " ".join(texts))


async def of_peer(peer: PeerProcess, clip: Sample) -> Wait:
    """A peer cannot begin before it has the whole utterance."""
    began = time.monotonic()
    reply = await peer.send(clip)
    return Wait(time.monotonic() - began, reply.text)
