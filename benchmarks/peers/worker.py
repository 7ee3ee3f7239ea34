"""The inside of a peer's process: requests come on standard input, one JSON object a line.

Only the standard library is imported here, so that a peer is charged no memory but its own.
"""

import itertools
import json
import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    model: str
    workers: int
    threads: int  # for each worker
    batched: bool
    batch: int  # the most requests that a worker takes at once
    compiled: bool


@dataclass(frozen=True)
class Request:
    id: int
    path: str
    language: str  # empty to have it detected
    prompt: str


# The text, and when its first token was made, on the clock of time.monotonic.
Answer = tuple[str, float | None]
Worker = Callable[[list[Request]], list[Answer]]


def serve(load: Callable[[Options], list[Worker]]) -> None:
    """Runs each worker in a thread, until standard input closes."""
    options = Options(**json.loads(sys.argv[1]))
    answers = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Libraries print.
    requests: queue.SimpleQueue[Request] = queue.SimpleQueue()
    gathering = threading.Lock()

    def gather(most: int) -> list[Request]:
        with gathering:
            batch = [requests.get()]
            with suppress(queue.Empty):
                while len(batch) < most:
                    batch.append(requests.get(timeout=0.02))
            return batch

    def work(worker: Worker) -> None:
        try:
            for most in itertools.chain([1], itertools.repeat(options.batch)):
                batch = gather(most)
                for request, answer in zip(batch, worker(batch), strict=True):
                    os.write(answers, f"{json.dumps([request.id, *answer])}\n".encode())
        except Exception:
            traceback.print_exc()
            os._exit(1)

    for worker in load(options):
        threading.Thread(target=work, args=[worker], daemon=True).start()
    os.write(answers, b"loaded\n")
    for line in sys.stdin:
        requests.put(Request(**json.loads(line)))
    os._exit(0)
