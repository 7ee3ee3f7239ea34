"""Containers, tags, changing streams, the clock, channels and tracks."""

import io
import json
import tracemalloc

import av
import numpy as np
import pytest

from slotstream.errors import SlotstreamError
from slotstream.gateway.media.audio import BLOCK_SAMPLES, AudioReader
from tests.support.hearing import assert_heard, locate, read
from tests.support.media import (
    PHOTO,
    RATE,
    SPEECH,
    Track,
    audio_bytes,
    clip_a,
    clip_b,
    mux,
    silence,
    speech,
)

A, B = clip_a(), clip_b()
A_SECONDS = len(A) / RATE
# A, then B on another channel.
TURNS = np.stack([np.r_[A, 0 * B], np.r_[0 * A, B]])


def id3(picture):
    body = b"\0image/jpeg\0\3\0" + picture
    frame = b"APIC" + len(body).to_bytes(4) + b"\0\0" + body
    return b"ID3\3\0\0" + bytes(len(frame) >> shift & 0x7F for shift in (21, 14, 7, 0)) + frame


def test_clean_16_khz_audio_is_read_bit_for_bit():
    samples, warnings = read(SPEECH.read_bytes())
    assert np.array_equal(samples, speech()[None])
    assert warnings == []


@pytest.mark.parametrize(
    ("format", "codec", "rate", "piped"),
    [
        ("wav", "pcm_mulaw", 8_000, False),
        ("wav", "pcm_alaw", 8_000, False),
        ("wav", "pcm_u8", 11_025, False),
        ("wav", "pcm_s24le", 96_000, False),
        ("wav", "pcm_f32le", 44_100, False),
        ("wav", "adpcm_ima_wav", 22_050, False),
        ("wav", "pcm_s16le", 48_000, True),
        ("w64", "pcm_f64le", 48_000, False),
        ("aiff", "pcm_s16be", 44_100, False),
        ("au", "pcm_mulaw", 8_000, True),
        ("caf", "alac", 44_100, False),
        ("flac", "flac", 44_100, True),
        ("wv", "wavpack", 44_100, False),
        ("mp3", "libmp3lame", 22_050, False),
        ("mp3", "libmp3lame", 44_100, True),
        ("adts", "aac", 44_100, False),
        ("ac3", "ac3", 48_000, False),
        ("ogg", "libopus", 48_000, False),
        ("webm", "libopus", 48_000, True),
        ("matroska", "aac", 44_100, False),
        ("mp4", "aac", 48_000, False),
        ("3gp", "aac", 16_000, False),
        ("mpegts", "aac", 48_000, False),
        ("mpeg", "mp2", 44_100, False),
        ("avi", "libmp3lame", 44_100, False),
        ("flv", "aac", 44_100, False),
        ("asf", "wmav2", 44_100, False),
    ],
)
def test_any_usual_container_gives_the_clip(format, codec, rate, piped):
    samples, warnings = read(mux(format, [Track(A, codec, rate, bit_rate=64_000)], piped=piped))
    assert samples.shape[1] / RATE == pytest.approx(A_SECONDS, abs=0.1)
    assert_heard(A, samples[0], at=0)
    assert warnings == []


def test_large_m4a_with_its_index_last():
    data = audio_bytes(speech(), "ipod", "alac", 44_100)
    assert data.rindex(b"moov") > 100_000
    assert_heard(B, read(data)[0][0], at=A_SECONDS, within=0)


def test_fragmented_mp4_as_safari_records_it():
    options = {"movflags": "empty_moov", "frag_duration": "500000"}
    samples, warnings = read(audio_bytes(A, "mp4", "aac", 48_000, options=options, piped=True))
    assert_heard(A, samples[0], at=0)
    assert warnings == []


@pytest.mark.parametrize("size", [0, 0x7FFF_F000, 0x7FFF_FFFF, 0xFFFF_FFFF])
def test_wav_sizes_that_a_pipe_left_unset(size):
    data = bytearray(audio_bytes(A))
    for field in 4, data.index(b"data") + 4:
        data[field : field + 4] = size.to_bytes(4, "little")
    samples, warnings = read(data, max_seconds=10)
    assert np.array_equal(samples[0], A)
    assert warnings == []


@pytest.mark.parametrize(
    ("format", "codec"), [("mp3", "libmp3lame"), ("flac", "flac"), ("adts", "aac")]
)
def test_megabytes_of_cover_art_do_not_hide_the_format(format, codec):
    data = id3(PHOTO.read_bytes() * 40) + audio_bytes(A, format, codec, 44_100)
    samples, warnings = read(data + b"TAG".ljust(128) * (format != "flac"))
    assert_heard(A, samples[0], at=0)
    assert warnings == []


@pytest.mark.parametrize("name", ["talk.m3u8", "talk.jpg", "talk.ul", "talk", "講演 №1%d.wav"])
def test_the_name_of_a_file_does_not_matter(tmp_path, name):
    (tmp_path / name).write_bytes(audio_bytes(A, "mp3", "libmp3lame"))
    with (tmp_path / name).open("rb") as file, AudioReader(file, max_seconds=10) as reader:
        assert_heard(A, next(reader.blocks())[0], at=0)


@pytest.mark.parametrize(("format", "codec"), [("wav", "pcm_s16le"), ("matroska", "flac")])
def test_tags_that_are_not_utf8_do_not_matter(format, codec):
    options = {"write_crc32": "0"} if format == "matroska" else None
    track = Track(A, codec, tags={"title": "MARK"})
    data = mux(format, [track], tags={"title": "MARK"}, options=options)
    assert np.array_equal(read(data.replace(b"MARK", b"\xe9\xff\xfe\x80"))[0][0], A)


@pytest.mark.parametrize(
    ("format", "codec", "rate"),
    [
        ("mp3", "libmp3lame", 44_100),
        ("adts", "aac", 44_100),
        ("mpegts", "aac", 44_100),
        ("flac", "flac", 44_100),
        ("wav", "pcm_s16le", 22_050),
        ("ogg", "libopus", 24_000),
        ("matroska", "aac", 44_100),
    ],
)
def test_files_of_other_rates_and_channels_joined_as_bytes_give_both_clips(format, codec, rate):
    second = audio_bytes(np.stack([B, B]), format, codec, 48_000)
    samples, warnings = read(audio_bytes(A, format, codec, rate) + second)
    assert_heard(A, samples[0], at=0)
    assert_heard(B, samples[0], at=A_SECONDS, within=0.1)
    assert warnings == []


def test_cover_art_between_joined_mp3_files_takes_no_time():
    first, second = (id3(PHOTO.read_bytes()) + audio_bytes(x, "mp3", "mp3", 44_100) for x in (A, B))
    samples, warnings = read(first + b"TAG".ljust(128) + second)
    assert_heard(B, samples[0], at=A_SECONDS, within=0.1)
    assert warnings == []


@pytest.mark.parametrize("delay", [4, 75])
@pytest.mark.parametrize(
    ("format", "codec", "clock"),
    [("mp4", "aac", 0), ("matroska", "flac", 0), ("webm", "libopus", 0), ("mpegts", "aac", 3600)],
)
def test_sound_that_starts_after_the_picture_keeps_its_time(format, codec, clock, delay):
    track = Track(A, codec, 48_000, start=clock + delay)
    samples, warnings = read(mux(format, [track], video=(clock, clock + delay + 6)))
    assert_heard(A, samples[0], at=delay)
    assert warnings == []


@pytest.mark.parametrize("clock", [3600, 2**33 // 90_000 - 1])  # The second wraps round.
def test_a_broadcast_clock_is_counted_from_its_start(clock):
    samples, warnings = read(mux("mpegts", [Track(speech(), "aac", 48_000, start=clock)]), 60)
    assert_heard(B, samples[0], at=A_SECONDS)
    assert warnings == []


def test_broadcasts_with_different_clocks_play_one_after_the_other():
    parts = [Track(A, "aac", start=10), Track(B, "aac", start=3600)]
    samples, _ = read(b"".join(mux("mpegts", [part]) for part in parts))
    assert_heard(B, samples[0], at=A_SECONDS, within=0.2)


def restamp(data, new_time):
    """The same Matroska file, with each packet's milliseconds changed."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", format="matroska") as target:
        stream = target.add_stream_from_template(source.streams[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.pts = packet.dts = round(new_time(packet.pts))
            packet.stream = stream
            target.mux(packet)
    return file.getvalue()


def test_a_gap_in_the_clock_is_silence():
    data = restamp(audio_bytes(speech(), "matroska"), lambda ms: ms + 25_000 * (ms >= 3_000))
    samples, warnings = read(data)
    assert_heard(B, samples[0], at=A_SECONDS + 25, within=0.002)
    assert "at 3.0 s" in warnings[0]


def test_wavering_timestamps_leave_the_sound_whole():
    rng = np.random.default_rng(0)
    data = restamp(audio_bytes(A, "matroska"), lambda ms: ms and ms + rng.integers(-30, 30))
    samples, warnings = read(data)
    assert np.array_equal(samples[0], A)
    assert warnings == []


@pytest.mark.parametrize("pace", [0.995, 1.005])
def test_sound_that_drifts_from_the_clock_is_kept_to_it(pace):
    clean = audio_bytes(np.r_[silence(120), A], "matroska")
    samples, warnings = read(restamp(clean, lambda ms: ms * pace))
    assert locate(A, samples[0])[0] == pytest.approx(120 * pace, abs=0.12)
    assert warnings == []


def test_equal_channels_give_that_channel():
    np.testing.assert_allclose(read(audio_bytes(np.stack([A, A])))[0][0], A, atol=1e-6)


def test_one_speaker_on_each_channel_is_heard():
    samples, _ = read(audio_bytes(TURNS))
    assert_heard(speech(), samples[0], at=0, within=0)


@pytest.mark.parametrize(("channels", "channel"), [*((6, n) for n in range(6)), (3, 2), (16, 9)])
def test_speech_on_any_one_channel_is_heard_at_its_own_level(channels, channel):
    sound = np.zeros((channels, len(A)))
    sound[channel] = A
    assert_heard(A, read(audio_bytes(sound))[0][0], at=0, within=0)


@pytest.mark.parametrize("signs", [(1, -1), (1, -0.9), (1, 1, -1, -1)])
def test_channels_in_opposite_phase_do_not_cancel(signs):
    assert_heard(A, read(audio_bytes(np.outer(signs, A), "flac", "flac"))[0][0], at=0, within=0)


def test_a_phase_that_flips_halfway_loses_neither_half():
    samples, _ = read(audio_bytes(np.stack([np.r_[A, B], np.r_[A, -B]])))
    assert_heard(speech(), samples[0], at=0, within=0)


def test_channels_are_read_apart():
    assert np.array_equal(read(audio_bytes(TURNS), split_channels=True)[0], TURNS)


def test_split_channels_keep_their_number_when_the_stream_changes():
    samples, _ = read(audio_bytes(TURNS) + audio_bytes(A), split_channels=True)
    assert np.array_equal(samples, np.c_[TURNS, np.stack([A, 0 * A])])


def two_tracks(second_is_default=False):
    tags = {"title": "Com\nmentary", "language": "deu"}
    second = Track(B, "flac", default=second_is_default, tags=tags)
    return mux("matroska", [Track(A, "flac"), second], video=(0, 1))


def test_an_unused_track_is_named_in_a_warning():
    samples, warnings = read(two_tracks())
    assert np.array_equal(samples[0], A)
    assert warnings == [
        r"audio track 1 ('Com\nmentary', 'deu') was not transcribed; choose it with track=1"
    ]


def test_a_track_can_be_chosen():
    samples, warnings = read(two_tracks(), track=1)
    assert np.array_equal(samples[0], B)
    assert warnings == []


def test_the_track_marked_as_default_is_taken():
    samples, warnings = read(two_tracks(second_is_default=True))
    assert np.array_equal(samples[0], B)
    assert "track 0" in warnings[0]


@pytest.mark.parametrize("track", [-1, 2])
def test_a_missing_track_is_refused_with_those_that_exist(track):
    with pytest.raises(SlotstreamError, match=f"no audio track {track}; .* track 0, track 1"):
        read(two_tracks(), track=track)


def test_a_long_recording_is_held_one_block_at_a_time():
    file = io.BytesIO(audio_bytes(silence(305), "flac", "flac"))
    tracemalloc.start()
    try:
        with AudioReader(file, max_seconds=305) as reader:
            sizes = [block.shape[1] for block in reader.blocks()]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert sizes == [BLOCK_SAMPLES] * 30 + [5 * RATE]
    assert peak < 8 * 4 * BLOCK_SAMPLES


def test_every_real_recording_is_read_whole_and_without_a_warning(eval_data):
    folder = eval_data / "formats"
    entries = map(json.loads, (folder / "manifest.jsonl").read_text().splitlines())
    recordings = [entry for entry in entries if entry["kind"] == "audio"]
    assert recordings
    for entry in recordings:
        samples, warnings = read((folder / entry["file"]).read_bytes())
        # The manifest counts samples, and a video's sound may start after its picture.
        assert -0.01 < samples.shape[1] / RATE - entry["seconds"] < 0.5, entry["file"]
        assert warnings == [], entry["file"]
