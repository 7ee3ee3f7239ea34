import subprocess
import sys

import numpy as np

from tests.support.media import clip_a, clip_b, raw, silence
from tests.support.speech import A, B, plain


def test_the_agent_answers_each_turn_and_ends_with_its_input(speech_server, pytestconfig):
    audio = raw(np.concatenate([clip_a(), silence(1.5), clip_b()]))
    script = pytestconfig.rootpath / "examples/voice_agent.py"
    command = [sys.executable, script, f"http://{speech_server.http_address}/v1"]
    done = subprocess.run(command, input=audio, capture_output=True, timeout=120, check=True)
    lines = done.stdout.decode().splitlines()
    assert [plain(line) for line in lines if line.startswith("You")] == [f"you {A}", f"you {B}"]
    assert "Agent: That was 9 words." in lines
    assert lines.count("(the agent stops talking)") == 2
