import subprocess
import sys

import numpy as np
import pytest

from slotstream.gateway.speech.vad import SileroVad, speech_spans
from tests.support.media import RATE, clip_a, clip_b, noise, silence, speech


def heard(samples, after=0.0):
    spans = speech_spans(SileroVad().feed(samples))
    return sum(max(0, span.overlap(after, np.inf)) for span in spans)


def test_probabilities_do_not_depend_on_how_the_audio_arrives():
    detector = SileroVad()
    pieces = np.split(speech(), [0, 1, 100, 700, 20_000, 20_001, 90_000])
    joined = np.concatenate([detector.feed(piece) for piece in pieces])
    np.testing.assert_allclose(joined, SileroVad().feed(speech()), atol=1e-4)


@pytest.mark.parametrize("level", [0, 0.0003, 0.003, 0.2])
def test_silence_and_noise_hold_no_speech(level):
    assert heard(noise(10, level)) == 0
    assert not SileroVad().speaks_throughout(noise(10, level))


def test_faint_speech_is_heard_even_after_loud_speech():
    samples = np.concatenate([clip_a(), silence(1), clip_b() / 500])
    assert heard(samples, after=len(clip_a()) / RATE + 0.5) > 0.9 * heard(clip_b())


def test_speech_is_heard_in_noise_as_loud_as_itself():
    noisy = speech() + noise(len(speech()) / RATE, speech().std())
    assert heard(noisy) > 0.9 * heard(speech())


def test_a_glance_passes_steady_speech_and_never_a_long_pause():
    assert SileroVad().speaks_throughout(speech())
    for cut in range(0, len(speech()), 2_003):
        paused = np.concatenate([speech()[:cut], noise(2), speech()[cut:]])
        assert not SileroVad().speaks_throughout(paused)


def test_the_pipeline_loads_no_torch():
    code = (
        "import sys, slotstream.gateway.core, slotstream.gateway.speech.vad as vad;"
        "vad.warm_up(); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
