import json
import subprocess

import pytest

from slotstream import Client
from tests.support.processes import COMMAND, SPEECH, TINY


@pytest.mark.parametrize(
    ("options", "requests_logged"),
    [(["--gateways", "2"], 1), (["--log-level", "WARNING"], 0)],
    ids=["from a child", "warnings only"],
)
def test_every_line_of_a_json_log_is_an_object(options, requests_logged):
    command = [*COMMAND, "serve", *TINY, "--executor", "thread", "--log-format", "json", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as server:
        try:
            lines = map(json.loads, server.stderr)
            with Client(
                next(line for line in lines if "http_address" in line)["address"]
            ) as client:
                client.transcribe(SPEECH, request_id="mine", max_new_tokens=1)
        finally:
            server.terminate()
        ended = [line for line in lines if line.get("request_id") == "mine"]
    assert [(line["level"], line["status"]) for line in ended] == [("info", "OK")] * requests_logged
