"""Lets urgent windows interrupt a pass between two layers, on the encoder's one thread.

On a CPU a pass takes all the cores for a good part of a second, or for seconds. A second thread
would do too, but OpenMP stops spinning once a process has more threads than cores.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from model_runtime.priority import Priority

Result = TypeVar("Result")

# A pass gives way this long before each layer at most, so it is slowed and never stopped.
_LONGEST_PAUSE = 0.5


@dataclass(eq=False)
class _EncoderPass:
    priority: Priority
    run: Callable[[Callable[[], None]], Any]
    result: Future[Any] = field(default_factory=Future)


class PreemptibleThread:
    def __init__(self, thread: Executor) -> None:
        self._thread = thread
        self._waiting: list[_EncoderPass] = []
        self._yield_to = Priority.LOW
        self._changed = threading.Condition()

    def yield_to(self, priority: Priority) -> None:
        """Makes less urgent passes pause, also while the urgent work is the decoder's."""
        with self._changed:
            self._yield_to = priority
            self._changed.notify()

    def submit(
        self, priority: Priority, run: Callable[[Callable[[], None]], Result]
    ) -> Future[Result]:
        """Runs `run(pause)`, which calls `pause` wherever it may be interrupted."""
        with self._changed:
            self._waiting.append(work := _EncoderPass(priority, run))
            self._changed.notify()
        self._thread.submit(self._run, work)
        return work.result

    def _run(self, work: _EncoderPass) -> None:
        with self._changed:
            if work not in self._waiting:  # It has run in another's pause.
                return
            self._waiting.remove(work)
        if work.result.set_running_or_notify_cancel():
            try:
                work.result.set_result(work.run(lambda: self._pause(work.priority)))
            except Exception as error:
                work.result.set_exception(error)

    def _pause(self, own: Priority) -> None:
        deadline = time.monotonic() + _LONGEST_PAUSE
        while (left := deadline - time.monotonic()) > 0:
            with self._changed:
                urgent = [work for work in self._waiting if work.priority < own]
                if not urgent and self._yield_to >= own:
                    return
                if not urgent:
                    self._changed.wait(left)
            if urgent:
                self._run(min(urgent, key=lambda work: work.priority))
