"""Headless Chromium."""

import base64
import contextlib
from collections.abc import Iterator

from playwright.sync_api import Browser, BrowserType, Page, expect, sync_playwright

from harness.programs import find
from harness.server import PATIENCE

expect.set_options(timeout=PATIENCE * 250)

PASTE = """encoded => {
    const clipboardData = new DataTransfer();
    const bytes = Uint8Array.from(atob(encoded), letter => letter.charCodeAt(0));
    clipboardData.items.add(new File([bytes], "image.png", {type: "image/png"}));
    document.getElementById("text").dispatchEvent(new ClipboardEvent("paste", {clipboardData, bubbles: true}));
}"""


def launch(kind: BrowserType, *flags: str) -> Browser:
    """The system's if there is one, and otherwise Playwright's own."""
    return kind.launch(executable_path=find("chromium"), args=["--disable-gpu", "--disable-quic", *flags])


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield launch(playwright.chromium)


def send(page: Page, text: str, picture: bytes | None = None) -> None:
    """Pastes and types into Sublet's page, and presses Enter."""
    if picture:
        page.evaluate(PASTE, base64.b64encode(picture).decode())
        expect(page.locator("#attached img")).to_have_count(1)
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def ask(page: Page, text: str, picture: bytes | None = None) -> None:
    """Sends, and waits for the end of the reply."""
    send(page, text, picture)
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
