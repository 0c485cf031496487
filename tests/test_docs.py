"""The manual's links lead somewhere, and the messages that it quotes are the product's."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))]

    def is_right(page, link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert links and [(page.name, link) for page, link in links if not is_right(page, link)] == []


def test_the_messages_under_troubleshooting_are_in_the_source():
    patterns = ("gateway/src/**/*.rs", "services/*/src/**/*.rs", "shared/*/src/**/*.rs", "shared/llama-sys/shim/*.cpp")
    files = [ROOT / "deploy/cuda-toolkit", *(file for pattern in patterns for file in ROOT.glob(pattern))]
    source = re.sub(r"\\\n\s*", "", "".join(file.read_text() for file in files))
    first_cells = re.findall(r"^\| (.*?) \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    quotes = [quote for cell in first_cells for quote in re.findall(r"`(.*?)`", cell)]
    assert quotes and [quote for quote in quotes if not all(part in source for part in quote.split(" … "))] == []
