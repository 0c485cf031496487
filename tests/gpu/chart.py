"""Draws docs/speed.svg from the table of speeds in docs/performance.md."""

import html
import re
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"
ROW = re.compile(r"^\| ([^|]+) \| (tok/s|ms) \| ([\d.]+) \| ([\d.]+) \| [\d.]+ \|$", re.MULTILINE)
LEFT, UNIT, STEP, TOP = 280, 56, 24, 36


def gains(page: str) -> dict[str, float]:
    """How many times faster Sublet is, for each measure on the GPU."""
    table = page.partition("## Speed")[2].partition("###")[0]
    rows = ROW.findall(re.sub(r"(?<=\d),(?=\d)", "", table))
    return {name: (float(ours) / float(theirs)) ** (1 if unit == "tok/s" else -1) for name, unit, ours, theirs in rows}


def draw(bars: dict[str, float]) -> str:
    width, height = round(LEFT + UNIT * max(bars.values()) + 60), TOP + STEP * len(bars) + 8
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif"',
        '  font-size="13"><rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LEFT}" y="20">Times as fast as llama-server, which is the line</text>',
    ]
    for index, (name, gain) in enumerate(bars.items()):
        y, length = TOP + STEP * index, round(UNIT * gain)
        lines += [
            f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{html.escape(name)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{length}" height="17" fill="#4a86c5"/>',
            f'<text x="{LEFT + length + 6}" y="{y + 13}">{gain:.1f}</text>',
        ]
    lines.append(f'<path d="M{LEFT + UNIT} {TOP - 6}V{height - 6}" stroke="black"/></svg>\n')
    return "\n".join(lines)


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text(draw(gains((DOCS / "performance.md").read_text())))
