import re
import shutil
import subprocess
from pathlib import Path

from tests.support.command import program
from tests.support.media import SPEECH

ROOT = Path(__file__).parents[2]


def test_a_client_generated_from_the_protos_streams_a_transcript(
    speech_server, speech_client, tmp_path
):
    node, npm = program("node"), program("npm")
    example = tmp_path / "examples/node"
    made = shutil.ignore_patterns("node_modules", "gen", "package-lock.json")
    shutil.copytree(ROOT / "examples/node", example, ignore=made)
    shutil.copytree(ROOT / "protos", tmp_path / "protos")
    subprocess.run([npm, "install", "--no-audit", "--no-fund"], cwd=example, check=True)
    subprocess.run([npm, "run", "generate"], cwd=example, check=True)

    def transcribe(path):
        command = [node, "transcribe.js", path, speech_server.address]
        return subprocess.run(command, cwd=example, capture_output=True, text=True, timeout=60)

    texts = re.findall(r"^\[[\d.]+ - [\d.]+\] (.+)$", transcribe(SPEECH).stdout, re.MULTILINE)
    assert " ".join(texts) == speech_client.transcribe(SPEECH).text
    refused = transcribe(example / "package.json")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert refused.stderr.startswith("[invalid_argument]")
