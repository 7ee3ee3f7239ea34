"""The routes that make the page's subtitles, JSON and thumbnails."""

import io
import json
from dataclasses import asdict

import httpx
import numpy as np
import pytest
from PIL import Image

from slotstream import Segment, Transcript
from slotstream.gateway.http import conversions
from tests.support.calls import Upload
from tests.support.command import in_process
from tests.support.media import SPEECH, image_bytes, photo


def post(server, route, content, key="", **fields):
    url = f"http://{server.http_address}/page/{route}"
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx.post(url, files={"file": content}, data=fields, headers=headers, timeout=60)


def transcript(**fields):
    segment = Segment(**{"id": 0, "start": 0.0, "end": 1.0, "text": " Hello."} | fields)
    whole = Transcript("Hello.", "en", None, 1.0, [segment], "stop", [], "id", "tiny")
    return json.dumps(asdict(whole)).encode()


@pytest.mark.parametrize("format", ["srt", "vtt", "json"])
def test_an_export_is_what_the_command_writes(
    speech_server, speech_client, monkeypatch, capfd, format
):
    whole = json.dumps(asdict(speech_client.transcribe(SPEECH, word_timestamps=True))).encode()
    exported = post(speech_server, "export", whole, format=format, name=str(SPEECH))
    flags = "--server", speech_server.address, "--word-timestamps", "--format", format
    _, written, _ = in_process(monkeypatch, capfd)("transcribe", SPEECH, *flags)
    read = json.loads if format == "json" else str
    assert read(exported.text) == read(written)


@pytest.mark.parametrize(
    ("content", "status", "cause"),
    [
        (b"", 400, "is not a transcript"),
        (transcript(text=None), 400, "segments.0.text"),
        (transcript(end=float("nan")), 400, "a time that no recording has"),
        (transcript(start=-1), 400, "a time that no recording has"),
        (transcript(text="long " * 200), 413, "larger than 1,000 bytes"),
    ],
    ids=["empty", "no text", "nan", "negative", "long"],
)
def test_what_is_no_transcript_is_refused(speech_server, monkeypatch, content, status, cause):
    monkeypatch.setattr(conversions, "MAX_TRANSCRIPT_BYTES", 1000)
    answer = post(speech_server, "export", content)
    assert answer.status_code == status
    assert cause in answer.json()["error"]["message"]


def test_a_thumbnail_is_upright_and_keeps_its_shape(speech_server):
    upright = photo().resize((1200, 800))
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = image_bytes(upright.transpose(Image.Transpose.ROTATE_90), "TIFF", exif=exif)
    thumbnail = Image.open(io.BytesIO(post(speech_server, "thumbnail", turned).content))
    assert (thumbnail.format, thumbnail.size) == ("JPEG", (600, 400))
    assert np.abs(np.asarray(thumbnail, int) - np.asarray(upright.resize((600, 400)))).mean() < 4
    assert speech_server.gateway.budgets.memory.brief.peak >= 12 * 1200 * 800


def test_a_thumbnail_has_the_limits_of_a_caption(serve):
    server = serve(max_image_pixels=100).server
    for content, cause in (image_bytes(photo()), "max_image_pixels"), (b"%!PS", "cannot read"):
        assert cause in post(server, "thumbnail", content).json()["error"]["message"]


def test_both_need_a_key_and_a_place_in_the_queue(serve):
    contents = {"export": transcript(), "thumbnail": image_bytes(photo())}

    def statuses(server, key=""):
        return [
            post(server, route, content, key).status_code for route, content in contents.items()
        ]

    locked = serve(api_keys=["sesame"]).server
    assert statuses(locked) == [401, 401]
    assert statuses(locked, "sesame") == [200, 200]
    api = serve(max_requests=1)
    Upload(api, request_id="only")
    api.wait_for_state("only", "uploading")
    assert statuses(api.server) == [429, 429]
