#!/usr/bin/env python3
"""Draw a sample picture, wait for a starting server, and print what it says about the picture."""

import argparse
import base64
import json
import os
import sys
import time
import urllib.request
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

QUESTION = "What word is written below the circle?"
# The server is on this machine, whatever proxy the environment names.
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def draw_sample(path: Path) -> None:
    picture = Image.new("RGB", (512, 512), "white")
    pen = ImageDraw.Draw(picture)
    pen.ellipse((136, 50, 376, 290), "red")
    pen.text((256, 400), "HELLO", "black", ImageFont.load_default(120), anchor="mm")
    picture.save(path)


def wait_until_healthy(url: str, pid: int) -> None:
    while True:
        time.sleep(0.5)
        try:
            os.kill(pid, 0)
            DIRECT.open(f"{url}/health", timeout=10).close()
            return
        except ProcessLookupError:
            sys.exit(1)  # The server has said why.
        except OSError:
            continue


def ask(url: str, picture: Path) -> str:
    address = "data:image/png;base64," + base64.b64encode(picture.read_bytes()).decode()
    content = [{"type": "image_url", "image_url": {"url": address}}, {"type": "text", "text": QUESTION}]
    body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 80}
    headers = {"Content-Type": "application/json"}
    with DIRECT.open(urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)) as reply:
        return str(json.load(reply)["choices"][0]["message"]["content"]).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("pid", type=int, help="the server's process; if it ends, so does the wait")
    parser.add_argument("picture", type=Path, help="where to save the sample")
    args = parser.parse_args()
    draw_sample(args.picture)
    wait_until_healthy(args.url, args.pid)
    print(f"\nPicture:  {args.picture}\nQuestion: {QUESTION}", flush=True)
    print(f"Answer:   {ask(args.url, args.picture)}\n")


if __name__ == "__main__":
    main()
