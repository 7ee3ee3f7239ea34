"""A model hub on loopback, with just the routes that a download uses."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

OPEN = """
import sys
from model_runtime.checkpoint import open_checkpoint
from model_runtime.config import StartupError
try:
    print(open_checkpoint(sys.argv[1], weights=sys.argv[2] == "True").folder.path)
except StartupError as error:
    print(error)
"""


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Hub(ThreadingHTTPServer):
    """`add` gives it a repository. Those of the owner `gated` are gated."""

    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.files, self.fetched, self.broken = {}, {}, [], None
        self.url = f"http://127.0.0.1:{self.server_port}"
        kept = {k: v for k, v in os.environ.items() if not re.match(r"(?i)HF_|\w+_proxy", k)}
        self.environment = kept | {"HF_ENDPOINT": self.url, "HF_HOME": str(cache)}
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def add(self, repository, files, revision="main"):
        commit = digest(f"{repository} {revision} {len(self.files)}".encode())
        self.commits[repository, revision] = self.commits[repository, commit] = commit
        self.files[commit] = files
        return commit

    def open(self, source, weights=False, **variables):
        """Returns the folder that a new process gets, or its refusal."""
        command = [sys.executable, "-c", OPEN, source, str(weights)]
        run = subprocess.run(command, env=self.environment | variables, capture_output=True)
        assert run.returncode == 0, run.stderr.decode()
        [line] = run.stdout.decode().splitlines()
        return line


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        route = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        if not (match := re.fullmatch(route, path)):
            return self.answer(404, b"{}")
        repository, kind, revision, name = match.groups()
        if not any(known == repository for known, _ in hub.commits):
            return self.answer(401, b"{}", **{"X-Error-Code": "RepoNotFound"})
        if not (commit := hub.commits.get((repository, revision or "main"))):
            return self.answer(404, b"{}", **{"X-Error-Code": "RevisionNotFound"})
        files = hub.files[commit]
        if kind == "tree":
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
            ]
            return self.answer(200, json.dumps(listing).encode())
        if kind != "resolve":
            siblings = [{"rfilename": name} for name in files]
            info = {"id": repository, "sha": commit, "siblings": siblings}
            return self.answer(200, json.dumps(info).encode())
        if repository.startswith("gated/"):
            return self.answer(401, b"{}", **{"X-Error-Code": "GatedRepo"})
        hub.fetched.append(name)
        headers = {"ETag": f'"{digest(files[name])}"', "X-Repo-Commit": commit}
        if name == hub.broken:
            headers["Content-Encoding"] = "gzip"
        return self.answer(200, files[name], **headers)

    do_HEAD = do_GET

    def do_CONNECT(self):
        """As a proxy, it refuses."""
        self.answer(403, b"")

    def answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
