import importlib.metadata

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from slotstream.gateway.speech import silero
from tests.support.media import noise, silence, speech


def test_the_probabilities_and_the_state_are_those_of_sileros_own_graph():
    samples = np.concatenate([noise(1, 0.1), speech(), silence(1), speech() / 100])
    frames = sliding_window_view(samples, 576)[::512].copy()
    hidden, cell = silero.initial_state()
    probabilities, state = silero.speech_probabilities(frames, (hidden, cell))

    import onnxruntime  # Only now, when its telemetry has been switched off.

    package = importlib.metadata.distribution("silero-vad")
    path = package.locate_file("silero_vad/data/silero_vad_16k_sequence.onnx")
    oracle = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    expected = oracle.run(["speech_probs", "hn", "cn"], {"input": frames, "h": hidden, "c": cell})
    assert probabilities.min() < 0.01 and probabilities.max() > 0.99
    for ours, theirs in zip([probabilities, *state], expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, strict=True)
