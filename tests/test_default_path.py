"""`slotstream serve` as users get it: both default models, in the default precision, compiled."""

import os
import re
import subprocess

import pytest

from slotstream import Client
from tests.support.media import PHOTO, SPEECH, TEXT
from tests.support.processes import COMMAND, READY, eventually

# A first start downloads two models, and builds the kernels and both steps.
START_SECONDS = 900


@pytest.mark.timeout(2 * START_SECONDS)
def test_serve_without_tuning_flags_is_right_compiled_and_silent(tmp_path):
    log = tmp_path / "serve.log"
    untuned = {name: value for name, value in os.environ.items() if "SLOTSTREAM_" not in name}
    untuned["CUDA_VISIBLE_DEVICES"] = ""  # A GPU's default path is tested in tests/gpu.
    with log.open("w") as file:
        command = [*COMMAND, "serve", "--port", "0", "--http-port", "0"]
        server = subprocess.Popen(command, env=untuned, stdout=file, stderr=file)
    try:
        eventually(lambda: READY.search(log.read_text()) or server.poll(), START_SECONDS)
        assert server.poll() is None, log.read_text()
        with Client(READY.search(log.read_text())[1], timeout=300) as client:

            def decoders():
                return [replica.decoder for replica in client.stats().replicas]

            def settled():
                return all(each.mode == "compiled" or each.warnings for each in decoders())

            early = client.transcribe(SPEECH)  # On a first start, the step is still compiling.
            eventually(settled, START_SECONDS)
            transcript, caption = client.transcribe(SPEECH), client.caption(PHOTO)
            stats = client.stats()
        server.terminate()
        assert server.wait(60) == 0
    finally:
        server.kill()

    assert [(r.decoder.mode, r.decoder.warnings) for r in stats.replicas] == [("compiled", [])] * 2
    assert [replica.decoder.recompilations for replica in stats.replicas] == [0, 0]
    # The comma before "because" is a near tie, which each backend's rounding settles its own way.
    assert transcript.text in (TEXT, TEXT.replace("mind,", "mind"))
    assert (early.text, early.warnings, transcript.warnings) == (transcript.text, [], [])
    assert {"cup", "coffee", "saucer"} <= set(caption.text.split()), caption.text
    assert caption.warnings == []
    assert log.read_text().count("now runs compiled") == 2
    lines = log.read_text().splitlines()
    assert [x for x in lines if not (READY.match(x) or re.match(r"\S+ \S+ INFO ", x))] == []
