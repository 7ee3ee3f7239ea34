"""A process that outlives the launcher just long enough to clear away its workers.

It runs as a script and waits for its standard input to close, which happens however the
launcher ends. So an orderly exit and `kill -9` are cleaned up by the same code.
"""

import contextlib
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import psutil


@contextlib.contextmanager
def guarded_folder(mark: str, parent: str | None = None) -> Iterator[str]:
    """Gives a new folder. At the end it goes, with each process whose variable `mark` names it."""
    folder = tempfile.mkdtemp(prefix="slotstream-", dir=parent)
    command, pipe = [sys.executable, "-P", __file__, mark, folder], subprocess.PIPE
    # Leaving the block closes the janitor's input, and waits for it.
    with subprocess.Popen(command, stdin=pipe, stdout=subprocess.DEVNULL, start_new_session=True):
        yield folder


def _marked(mark: str, folder: str) -> list[psutil.Process]:
    processes = psutil.process_iter(["environ"], ad_value={})
    return [process for process in processes if (process.info["environ"] or {}).get(mark) == folder]


def _clean_up(mark: str, folder: str) -> None:
    # A process may start another while it is being killed.
    while processes := _marked(mark, folder):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=0.2)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.stdin.read()
    _clean_up(*sys.argv[1:])
