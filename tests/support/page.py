"""What a person does on the page."""

from playwright.sync_api import expect

from tests.support.stack import eventually

# The browsers resolve it to loopback. A page there is not a secure context, as 127.0.0.1 is.
HOST_NAME = "studio.test"


def choose(page, name, content, mime="application/octet-stream"):
    count = page.locator(".result").count()
    page.set_input_files("#files", {"name": name, "mimeType": mime, "buffer": content})
    expect(page.locator(".result")).to_have_count(count + 1)


def finished(page, state="done"):
    """Returns the newest result's card, once its request has ended in this way."""
    card = page.locator(".result").first
    expect(card.locator(".remove")).to_be_visible()
    assert card.get_attribute("data-state") == state, card.inner_text()
    return card


def field(parent, name):
    """One of the options: of a card, or those for new requests."""
    return parent.locator(f"[name={name}]").first


def enter_key(page, key):
    page.fill("#key", key)
    page.press("#key", "Enter")


def saved(card, label):
    """Returns the name and the text of the file that the button saves."""
    button = card.get_by_role("button", name=label, exact=True)
    if folder := getattr(card.page.context.browser, "downloads", None):
        button.click()  # Playwright does not hear of Firefox's downloads.
        (file,) = eventually(lambda: _complete(folder))
        text = file.read_text()
        file.unlink()
        return file.name, text
    with card.page.expect_download() as download:
        button.click()
    return download.value.suggested_filename, download.value.path().read_text()


def _complete(folder):
    return [path for path in folder.iterdir() if path.suffix != ".part" and path.stat().st_size]
