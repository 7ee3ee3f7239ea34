"""axe-core's rules, on a page that shows every kind of thing that it can."""

import subprocess

import pytest
from playwright.sync_api import expect

from tests.support.calls import Upload, clip
from tests.support.command import program
from tests.support.media import audio_bytes, clip_a, image_bytes, photo
from tests.support.page import choose, enter_key, finished

AXE = "axe-core@4.14.1"
FINDINGS = """async () => (await axe.run()).violations.flatMap(({ id, impact, nodes }) =>
    nodes.map((node) => `${impact} ${id}: ${node.target} ${node.failureSummary}`))"""


@pytest.fixture(scope="module")
def axe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("axe")
    install = [program("npm"), "install", "--no-audit", "--no-fund", "--prefix", folder, AXE]
    subprocess.run(install, check=True)
    return (folder / "node_modules/axe-core/axe.min.js").read_text()


def test_a_checker_finds_nothing_in_light_or_dark(visit, serve, axe):
    api = serve()
    page = visit(api.server)
    choose(page, "cup.png", image_bytes(photo()), "image/png")  # It fails: no model captions.
    choose(page, "train.aiff", audio_bytes(clip_a(), "aiff", "pcm_s16be"))
    finished(page)
    choose(page, "train.wav", clip()[:-9000])  # It gets a warning.
    finished(page).get_by_role("button", name="Run again").click()
    Upload(api, live=True, request_id="live").send(bytes(3200))
    expect(page.get_by_role("button", name="Evict live")).to_be_visible()
    page.evaluate(axe)

    found = {}
    for scheme, width in ("light", 1280), ("dark", 1280), ("light", 360):
        page.evaluate("scheme => document.documentElement.style.colorScheme = scheme", scheme)
        page.set_viewport_size({"width": width, "height": 800})
        found[scheme, width] = page.evaluate(FINDINGS)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    enter_key(page, "“")
    expect(page.locator("#advice")).to_be_visible()
    found["with advice"] = page.evaluate(FINDINGS)
    assert {name: findings for name, findings in found.items() if findings} == {}

    page.evaluate("document.getElementById('status').style.color = 'var(--line)'")
    assert "serious color-contrast" in page.evaluate(FINDINGS)[0], "a planted fault is missed"
