"""Damage, limits, and what is not audio at all."""

import functools
import io
import socket

import av
import grpc
import numpy as np
import pytest

from slotstream.errors import SlotstreamError
from slotstream.gateway.media.audio import AudioReader
from tests.support.hearing import assert_heard, read
from tests.support.media import (
    PHOTO,
    RATE,
    SPEECH,
    Track,
    audio_bytes,
    clip_a,
    image_bytes,
    mux,
    photo,
    silence,
    speech,
)

COMPRESSED = [
    ("mp3", "libmp3lame"),
    ("adts", "aac"),
    ("flac", "flac"),
    ("mp4", "aac"),
    ("ogg", "libopus"),
    ("webm", "libopus"),
    ("matroska", "aac"),
    ("mpegts", "aac"),
    ("ac3", "ac3"),
]


@functools.cache
def recording(format, codec):
    track = Track(np.stack([speech(), speech()]), codec, 48_000, bit_rate=96_000)
    return mux(format, [track])


def assert_second_is_heard(second, samples, **options):
    assert_heard(speech()[second * RATE : (second + 1) * RATE], samples[0], at=second, **options)


def refusal(data, **options):
    with pytest.raises(SlotstreamError) as raised:
        AudioReader(io.BytesIO(data), **{"max_seconds": 3600} | options)
    assert raised.value.code == grpc.StatusCode.INVALID_ARGUMENT
    assert "\n" not in raised.value.message
    return raised.value.message


@pytest.mark.parametrize(("format", "codec"), [*COMPRESSED, ("mpegts", "mp2")])
def test_a_zeroed_packet_shifts_nothing_and_is_reported(format, codec):
    data = recording(format, codec)
    with av.open(io.BytesIO(data)) as container:
        packets = [bytes(packet) for packet in container.demux()]
    packet = next(packet for packet in packets[len(packets) * 2 // 5 :] if packet[:40] in data)
    start = data.index(packet[:40])
    samples, warnings = read(data[:start] + bytes(len(packet)) + data[start + len(packet) :])
    for second in 1, 5, 7:
        assert_second_is_heard(second, samples, within=0.03)
    assert len(warnings) == 1
    assert "damaged or missing at 3." in warnings[0]


@pytest.mark.parametrize("fill", [bytes, np.random.default_rng(0).bytes], ids=["zeros", "junk"])
@pytest.mark.parametrize(("format", "codec"), COMPRESSED)
def test_a_spoiled_disk_block_shifts_nothing_and_is_reported(format, codec, fill):
    data = recording(format, codec)
    start = len(data) * 2 // 5
    samples, warnings = read(data[:start] + fill(4096) + data[start + 4096 :])
    for second in 1, 5, 7:
        assert_second_is_heard(second, samples, within=0.1)
    assert "damaged or missing" in warnings[0]


@pytest.mark.parametrize(
    ("format", "codec"),
    [*(kind for kind in COMPRESSED if kind[0] != "mp4"), ("wav", "pcm_s16le"), ("avi", "mp3")],
)
def test_a_file_that_ends_early_gives_what_it_has_and_is_reported(format, codec):
    data = recording(format, codec)
    samples, warnings = read(data[: len(data) * 3 // 5 + 1])
    assert samples.shape[1] / RATE == pytest.approx(len(speech()) / RATE * 3 / 5, abs=0.5)
    assert_second_is_heard(3, samples)
    assert len(warnings) == 1


def test_an_mp3_without_a_header_that_ends_early_is_reported():
    data = audio_bytes(speech(), "mp3", "libmp3lame", 48_000, piped=True)
    assert len(read(data[: len(data) // 2 + 1])[1]) == 1


def test_an_mp4_that_ends_early_is_read_if_its_index_comes_first(tmp_path):
    path = tmp_path / "first.mp4"
    with (
        av.open(io.BytesIO(recording("mp4", "aac"))) as source,
        av.open(path, "w", options={"movflags": "faststart"}) as target,
    ):
        stream = target.add_stream_from_template(source.streams[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            target.mux(packet)
    samples, warnings = read(path.read_bytes()[: path.stat().st_size * 3 // 5])
    assert_second_is_heard(3, samples)
    assert len(warnings) == 1
    assert "cut short" in warnings[0]


def test_floats_that_are_not_numbers_spoil_nothing_else():
    spoiled = clip_a().copy()
    spoiled[[1_000, 2_000, 3_000]] = np.nan, np.inf, 1e30
    samples, _ = read(audio_bytes(spoiled, codec="pcm_f32le", rate=48_000))
    assert_heard(clip_a(), samples[0], at=0)


@pytest.mark.parametrize(("format", "codec"), [*COMPRESSED, ("wav", "pcm_f32le")])
def test_spoiled_headers_give_samples_or_a_refusal(format, codec):
    rng = np.random.default_rng(0)
    clean = audio_bytes(clip_a()[:RATE], format, codec, 48_000)
    for _ in range(20):
        data = bytearray(clean)
        for place in rng.integers(600, size=3):
            data[place] = rng.integers(256)
        try:
            assert np.isfinite(read(data, max_seconds=60)[0]).all()
        except SlotstreamError as error:
            assert error.code == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("format", "codec", "piped"),
    [
        ("flac", "flac", False),
        ("flac", "flac", True),
        ("matroska", "flac", False),
        ("matroska", "flac", True),
        ("mp3", "libmp3lame", True),
        ("wav", "pcm_u8", True),
    ],
)
def test_a_recording_past_the_limit_is_refused_before_any_is_decoded(format, codec, piped):
    data = audio_bytes(silence(30), format, codec, piped=piped)
    assert "longer than the limit (max_audio_seconds) of 29 s" in refusal(data, max_seconds=29)
    assert read(data, max_seconds=31)[0].shape[1] >= 30 * RATE


def test_the_limit_counts_decoded_samples_when_the_header_lies():
    data = bytearray(audio_bytes(silence(30), "flac", "flac"))
    data[22:26] = RATE.to_bytes(4)  # STREAMINFO's count of samples
    with pytest.raises(SlotstreamError, match="longer than the limit"):
        read(data, max_seconds=20)


def test_the_limit_counts_silence_before_the_sound():
    data = mux("mpegts", [Track(clip_a(), "aac", start=40)], video=(0, 1))
    with pytest.raises(SlotstreamError, match="longer than the limit"):
        read(data, max_seconds=20)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (bytes, "the file is empty"),
        (lambda: "Notes from the café\n".encode() * 200, "the file is text"),
        (lambda: b"<!doctype html><title>404</title>", "the file is text"),
        (lambda: b"1\n00:00:01,000 --> 00:00:02,000\nHello\n", "the file is text"),
        (lambda: b"%PDF-1.7\n\0", "a PDF document"),
        (lambda: np.random.default_rng(1).bytes(50_000), "no known audio or video format"),
        (PHOTO.read_bytes, "the file is an image"),
        (lambda: image_bytes(photo(), "GIF"), "the file is an image"),
        (lambda: image_bytes(photo().reduce(8), "AVIF"), "the file is an image"),
        (lambda: mux("mp4", [], video=(0, 1)), "a video without sound"),
        (lambda: mux("mpegts", [], video=(0, 3)), "a video without sound"),
        (lambda: recording("mp4", "aac")[:50_000], "index (moov) is missing"),
        (lambda: audio_bytes(clip_a())[:30], "header is damaged or cut short"),
        (lambda: audio_bytes(clip_a())[: -2 * len(clip_a())], "empty of sound"),
    ],
)
def test_what_is_not_audio_is_refused_with_the_cause(make, cause):
    assert cause in refusal(make())


PLAYLISTS = [
    "ffconcat version 1.0\nfile '{}'\n",
    "#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:9,\n{}\n#EXT-X-ENDLIST\n",
]


@pytest.mark.parametrize("playlist", PLAYLISTS)
def test_a_playlist_is_refused_although_its_file_exists(playlist, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "speech.flac").write_bytes(SPEECH.read_bytes())
    assert "a playlist" in refusal(playlist.format("speech.flac").encode())


@pytest.mark.parametrize("playlist", PLAYLISTS)
def test_a_playlist_contacts_no_server(playlist):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/speech.ts"
        assert "a playlist" in refusal(playlist.format(url).encode())
        with pytest.raises(BlockingIOError):
            listener.accept()
