"""Takes docs/page.png and docs/jaeger.png from a real run with SmolVLM. Run it with .cache/venv/bin/python."""

from PIL import ImageDraw

from harness import Server, models, pictures
from harness.browser import ask, chromium
from harness.cache import ROOT
from harness.jaeger import jaeger
from harness.server import wait_until


def main() -> None:
    picture = pictures.word("HELLO")
    ImageDraw.Draw(picture).ellipse((186, 30, 326, 170), "red")
    flags = (*models.smolvlm().flags, "-c", 4096, "-np", 1, "-t", 1, "--temp", 0, "-n", 100, "--alias", "SmolVLM-256M")
    with (
        jaeger() as collector,
        Server(*flags, env=collector.env | {"SUBLET_POISON_ARENA": "0"}) as server,
        chromium() as browser,
    ):
        page = browser.new_page(viewport={"width": 1200, "height": 720})
        page.goto(server.url)
        with page.expect_response("**/completions") as response:
            ask(page, "What word is written below the circle?", pictures.encode(picture))
        ask(page, "What color is the circle?")
        page.wait_for_timeout(1000)
        page.screenshot(path=ROOT / "docs/page.png")

        trace = response.value.headers["x-trace-id"]
        wait_until(lambda: ("sublet-decoder", "decode") in collector.spans(trace), "Jaeger has the trace")
        page.set_viewport_size({"width": 1400, "height": 960})
        page.goto(f"{collector.url}/trace/{trace}")
        # Widens the column of names.
        page.locator("[class*=Resizer--dragger]").dispatch_event("mousedown", {"button": 0, "clientX": 350})
        page.mouse.move(540, 400, steps=5)
        page.mouse.up()
        page.get_by_text("lease.swap_in").click()
        page.wait_for_timeout(1000)
        page.screenshot(path=ROOT / "docs/jaeger.png")


if __name__ == "__main__":
    main()
