"""PDFs for tests, and the parts that carry them."""

import base64

from PIL import Image

from harness.chat import Json
from harness.dialects import CHAT, RESPONSES
from harness.pictures import data_url, encode


def typeset(*pages: str, locked: bool = False) -> bytes:
    """A page for each line of text, in a font that the file names and does not hold."""
    kids = " ".join(f"{4 + 2 * index} 0 R" for index in range(len(pages)))
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} /MediaBox [0 0 600 300] >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>",
    ]
    for text in pages:
        drawing, resources = f"BT /F 24 Tf 30 150 Td ({text}) Tj ET", "/Resources << /Font << /F 3 0 R >> >>"
        objects.append(f"<< /Type /Page /Parent 2 0 R {resources} /Contents {len(objects) + 2} 0 R >>")
        objects.append(f"<< /Length {len(drawing)} >>\nstream\n{drawing}\nendstream")
    # These hashes are not those of the empty password, which is all that a reader can find out.
    lock = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'1a' * 32}> /U <{'2b' * 32}> >> /ID [<01> <01>]"
    file, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(file):010} 00000 n \n"
        file += f"{number} 0 obj\n{content}\nendobj\n"
    trailer = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R {lock * locked} >>\nstartxref\n{len(file)}\n%%EOF\n"
    return (file + table + trailer).encode("cp1252")


def scan(first: Image.Image, *more: Image.Image) -> bytes:
    """Pages that are pictures, with no text."""
    return encode(first, "PDF", save_all=True, append_images=more)


def pdf_part(file: bytes, route: str = CHAT) -> Json:
    described = {"file_data": data_url(file, "application/pdf")}
    if route in (CHAT, RESPONSES):
        return {"type": "file", "file": described} if route == CHAT else {"type": "input_file", **described}
    source = {"type": "base64", "media_type": "application/pdf", "data": base64.b64encode(file).decode()}
    return {"type": "document", "source": source}
