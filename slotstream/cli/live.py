"""`slotstream transcribe - --live`: audio in, a line out at each pause."""

import os
import select
import signal
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager

import typer

from slotstream.cli.target import RetryPolicy, Target
from slotstream.cli.terminal import Display
from slotstream.cli.transcripts import LiveFormatter
from slotstream.client.blocking import Client
from slotstream.client.options import Encoding, LiveOptions
from slotstream.client.results import Done, Segment, Started
from slotstream.errors import SlotstreamError

_FILE_HEADERS = (b"RIFF", b"fLaC", b"ID3")


def transcribe_live(
    target: Target,
    sample_rate: int,
    encoding: Encoding,
    options: LiveOptions,
    formatter: LiveFormatter,
) -> None:
    if sys.stdin.isatty():
        raise typer.BadParameter("--live needs a pipe, such as ffmpeg ... -f s16le - | slotstream")
    with target.open(Client) as client, client, Display() as display, _interrupt() as interrupted:
        retries = RetryPolicy(target.wait, display.say)
        while not interrupted.is_set():
            admitted, has_text = Future[bool](), False
            chunks = _standard_input(admitted, interrupted)
            events = client.transcribe_live(chunks, sample_rate, encoding, **options)
            try:
                with closing(events), display.draft("-") as draft:
                    for event in events:
                        draft.add(event)
                        match event:
                            case Started():
                                admitted.set_result(True)
                            case Segment():
                                has_text = True
                                draft.forget_final()
                            case Done():
                                for warning in event.warnings:
                                    display.say(f"warning: {warning}")
                        if final := formatter.add(event):
                            display.write(final)
                if not has_text:
                    expected = f"one channel of {encoding} at {sample_rate} Hz"
                    display.say(f"warning: no speech was found; is the input {expected}?")
                return
            except SlotstreamError as error:
                if admitted.done():
                    raise
                admitted.set_result(False)
                time.sleep(retries.delay(error))
            finally:
                if has_text:  # Whatever ended the call, the text that came before is right.
                    display.write(formatter.flush())
        raise KeyboardInterrupt


def _standard_input(admitted: Future[bool], interrupted: threading.Event) -> Iterator[bytes]:
    """Holds the samples back until the server has taken the request, so a refusal loses none."""
    first, last = True, False
    while admitted.result() and not last:
        last = interrupted.is_set()  # One more read takes what is still in the pipe.
        if not select.select([sys.stdin], [], [], 0.1)[0]:
            continue
        chunk = os.read(sys.stdin.fileno(), 1 << 16)
        if not chunk:
            return
        if first and chunk.startswith(_FILE_HEADERS):
            raise typer.BadParameter(
                "--live reads raw samples, WebM or Ogg, and this is a file with another header:"
                " leave out --live, or convert it with ffmpeg -ac 1 -ar 16000 -f s16le"
            )
        first = False
        yield chunk


@contextmanager
def _interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C closes the input, so the last words still come. A second one stops."""
    interrupted = threading.Event()

    def close_input(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, previous)

    previous = signal.signal(signal.SIGINT, close_input)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)
