"""A worker that a child process can import quickly."""

import os
import subprocess


class ToyWorker:
    async def variable(self, name):
        return os.environ.get(name)

    async def fail(self, error):
        raise error

    async def crash(self):
        os._exit(1)

    async def start_a_process(self):
        return subprocess.Popen(["sleep", "300"]).pid
