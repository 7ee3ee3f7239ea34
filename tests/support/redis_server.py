"""A real Redis on a free loopback port, which a test may stop and start again, empty."""

import os
import shutil
import socket
import subprocess
import tempfile
import time

import pytest
import redis

PASSWORD = "only-for-tests"


class RedisServer:
    def __init__(self):
        if not shutil.which("redis-server"):
            (pytest.fail if os.environ.get("CI") else pytest.skip)("redis-server is not installed")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self._port}"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self._port), "--save", ""]
        self._folder = tempfile.TemporaryDirectory()  # A replica writes files whatever `save` says.
        self.process = subprocess.Popen(
            [*command, "--requirepass", PASSWORD], stdout=subprocess.DEVNULL, cwd=self._folder.name
        )
        while True:
            try:
                with redis.Redis.from_url(self.url) as connection:
                    return connection.ping()
            except redis.ConnectionError:
                assert self.process.poll() is None, "redis-server did not start"
                time.sleep(0.02)

    def stop(self):
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()
