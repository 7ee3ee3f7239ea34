import itertools
import tracemalloc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slotstream.gateway.families.whisper import FILE, UNTIMED_FILE
from slotstream.gateway.speech.file import Recording
from slotstream.gateway.speech.vad import FRAME, FRAME_SECONDS, Span
from slotstream.gateway.speech.windows import (
    LIVE,
    LONG_PAUSE,
    Segmenter,
    Window,
)
from tests.support.media import RATE, clip_a, clip_b, noise, silence, speech


def script(*seconds):
    """Samples and probabilities of silence, speech, silence and so on, of these lengths."""
    frames = [round(length / FRAME_SECONDS) for length in seconds]
    probabilities = np.repeat(np.arange(len(frames)) % 2, frames).astype(np.float32)
    loudness = np.repeat(probabilities, FRAME)
    return loudness * np.resize(np.float32([0.1, -0.1]), len(loudness)), probabilities


def cut(samples, probabilities, endpointing=FILE, block=300):
    segmenter, windows = Segmenter(endpointing), []
    for first in range(0, len(samples) // FRAME + 1, block):
        heard = None if probabilities is None else probabilities[first : first + block]
        windows += segmenter.feed(samples[first * FRAME : (first + block) * FRAME], heard)
    return [*windows, last] if (last := segmenter.unfinished()) else windows


def bounds(windows):
    return [time for window in windows for time in (window.start, window.start + window.seconds)]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.floats(0.2, 3) | st.floats(3, 45), min_size=2, max_size=10),
    st.sampled_from([FILE, UNTIMED_FILE, LIVE]),
    st.integers(20, 2_000),
)
def test_all_speech_is_in_exactly_one_window(lengths, endpointing, block):
    samples, probabilities = script(*lengths)
    covered = np.zeros(len(samples), np.int8)
    for window in cut(samples, probabilities, endpointing, block):
        place = slice(window.offset, window.offset + len(window.samples))
        covered[place] += 1
        assert np.array_equal(window.samples, samples[place])
        assert window.seconds <= endpointing.longest
        assert window.speech[0].start < LONG_PAUSE
        assert window.seconds - window.speech[-1].end < LONG_PAUSE
    assert covered.max() == 1
    assert covered[samples != 0].all()


def test_windows_are_cut_at_the_last_pause_that_fits():
    windows = cut(*script(0, *[3, 0.5] * 40))
    assert all(27 < window.seconds <= 30 for window in windows[:-1])
    assert not any(window.samples[-FRAME:].any() for window in windows)


def test_a_clear_pause_is_worth_a_shorter_window():
    first, _ = cut(*script(0, 23, 0.6, 5, 0.04, 10))
    assert 23 < first.seconds < 23.6


def test_a_short_clip_is_left_as_it_is():
    samples, probabilities = script(1.5, 3, 1, 3, 1.5)
    (window,) = cut(samples, probabilities)
    assert np.array_equal(window.samples, samples)


def test_long_silence_is_left_out():
    windows = cut(*script(40, 3, 30, 4, 20))
    assert bounds(windows) == pytest.approx([39.5, 43.5, 72.5, 77.5], abs=0.05)


def test_a_window_holds_a_middling_pause_unless_it_is_one_cue():
    assert len(cut(*script(0, 3, 3, 3))) == 1
    assert len(cut(*script(0, 3, 3, 3), UNTIMED_FILE)) == 2


def test_a_click_is_not_speech():
    assert cut(*script(3, 0.06, 3)) == []


@pytest.mark.parametrize("length", [1, 511, 30 * RATE])
def test_without_the_detector_a_clip_that_fits_is_untouched(length):
    samples = noise(30)[:length]
    (window,) = cut(samples, None)
    assert np.array_equal(window.samples, samples)


def test_without_the_detector_nothing_is_left_out_and_cuts_are_in_the_quiet():
    samples, _ = script(0, 26, 0.4, 20, 70)
    windows = cut(samples, None)
    assert 26 < windows[0].seconds < 26.4
    assert np.array_equal(np.concatenate([window.samples for window in windows]), samples)


@pytest.mark.parametrize("lengths", [(10,), (0, 9.6, 0.4)])
def test_memory_does_not_grow_with_the_recording(lengths):
    block, segmenter = script(*lengths), Segmenter(FILE)
    tracemalloc.start()
    for _ in range(360):
        segmenter.feed(*block)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * (30 * RATE * 4)  # An hour is 120 windows.


def test_the_rest_of_a_window_starts_near_its_next_speech():
    window = Window(silence(20), RATE, speech=(Span(0, 5), Span(9, 19)))
    assert bounds([window.after(3), window.after(5)]) == [4, 21, 9.5, 21]
    assert window.after(5).speech == (Span(0.5, 10.5),)


def read(samples, glance=True):
    samples = np.atleast_2d(samples)
    blocks = np.split(samples, range(10 * RATE, samples.shape[1], 10 * RATE), axis=1)
    recording = Recording(blocks, len(samples), FILE, vad=True, glance=glance)
    windows = list(itertools.chain.from_iterable(recording.steps()))
    assert recording.seconds == samples.shape[1] / RATE
    return windows


@pytest.mark.parametrize("glance", [True, False])
def test_a_spoken_clip_reaches_the_model_untouched(glance):
    (window,) = read(speech(), glance)
    assert np.array_equal(window.samples, speech())


def test_no_block_is_kept_once_it_has_been_cut():
    alive = []

    def blocks():
        for _ in range(6):
            block = np.zeros((1, 10 * RATE), np.float32)
            alive.append(weakref.ref(block))
            yield block

    steps = Recording(blocks(), 1, FILE, vad=True, glance=True).steps()
    assert list(itertools.islice(steps, 6)) == [[]] * 6
    assert not any(block() is not None for block in alive[:-1])


def test_windows_of_all_channels_come_in_order_of_their_start():
    talk = np.tile(speech(), 5)
    asides = np.concatenate([silence(3), clip_a(), silence(7), clip_b(), silence(60)])
    windows = read(np.stack([talk, asides[: len(talk)]]))
    assert [window.channel for window in windows] == [0, 1, 1, 0]
    assert windows == sorted(windows, key=lambda window: window.offset)
