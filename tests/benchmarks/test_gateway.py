import json

from benchmarks.audio import write_wav
from benchmarks.data import Data
from benchmarks.machine import Machine
from benchmarks.peers.install import ROOT
from benchmarks.sections import gateway
from tests.support.media import speech


async def test_the_section_compares_two_checkouts(tmp_path, monkeypatch):
    monkeypatch.setattr(gateway, "_STREAMS", (2,))
    monkeypatch.setattr(gateway, "_CLIPS_PER_ROUND", 8)
    (tmp_path / "speech").mkdir()
    seconds = write_wav(tmp_path / "speech/a.wav", [speech(), speech()])
    entry = {"file": "a.wav", "seconds": seconds, "text": ""}
    (tmp_path / "speech/manifest.jsonl").write_text(json.dumps(entry))

    data = Data(tmp_path, tmp_path, limit=1, other_checkout=ROOT)
    findings = await gateway.measure(Machine(tmp_path), data)
    assert [row[0] for row in findings.tables[0].rows] == ["WAV, 2 at once", "FLAC, 2 at once"]
    assert [each.measured > 0 for each in findings.targets] == [True, True]
