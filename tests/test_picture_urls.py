"""Where a picture may come from: data URLs, files under --media-path, and web servers of our own on loopback."""

import base64
import contextlib
import ssl
import subprocess
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import Server, same_result, text_part, user
from harness.pictures import card, encode

PNG = encode(card())
BASE64 = base64.b64encode(PNG).decode()


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.visits.append(self.path)
        _, route, *rest = self.path.split("/")
        hops = int(rest[0]) if route == "hops" else 0
        self.send_response(302 if hops else 404 if route == "missing" else 200)
        self.send_header("Location", f"/hops/{hops - 1}")
        if route not in ("endless", "slow"):
            self.send_header("Content-Length", str(len(PNG)))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            while route == "endless":
                self.wfile.write(bytes(1 << 20))
            while route == "slow" and not self.server.closing.wait(0.5):
                self.wfile.write(b"x")
            self.wfile.write(PNG)


@contextlib.contextmanager
def running_site(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as site:
        if tls:
            site.socket = tls.wrap_socket(site.socket, server_side=True)
        site.visits, site.closing = [], threading.Event()
        threading.Thread(target=site.serve_forever, args=[0.05], daemon=True).start()
        yield site
        site.closing.set()
        site.shutdown()


@pytest.fixture
def site():
    with running_site() as site:
        yield site


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    for path in root / "media/Fotos ü/card.png", root / "media-private/card.png":
        path.parent.mkdir(parents=True)
        path.write_bytes(PNG)
    (root / "media/link.png").symlink_to(root / "media-private/card.png")
    return root / "media"


@pytest.fixture
def server(serve_tiny):
    return serve_tiny()


@pytest.fixture
def permissive(serve_tiny, folder):
    return serve_tiny("--media-path", folder, "--media-allow-private-urls")


def showing(url):
    return [{"role": "user", "content": [text_part("Look"), {"type": "image_url", "image_url": {"url": url}}]}]


def is_the_card(server, url):
    return same_result(server.chat(showing(url)), server.chat([user("Look", PNG)]))


def refusal(server, url):
    response = server.try_chat(showing(url))
    assert response.status_code == 400, response.text
    message = response.json()["error"]["message"]
    assert message.startswith("messages[0].content[1]: ")
    return message


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/jpeg;base64,{BASE64}",
        f"data:image/webp;base64,{BASE64.rstrip('=')}",
        "data:application/octet-stream;base64," + "\r\n".join(textwrap.wrap(BASE64, 76)),
        "data:," + "".join(f"%{byte:02X}" for byte in PNG),
        BASE64,
    ],
    ids=["mislabelled", "unpadded", "wrapped", "percent-encoded", "bare"],
)
def test_every_spelling_of_a_data_url_gives_the_same_result(server, url):
    assert is_the_card(server, url)


@pytest.mark.parametrize("url", ["data:image/png;base64,not*base64", "C:\\Pictures\\card.png"])
def test_text_that_is_not_base64_gets_a_400_that_names_the_part(server, url):
    assert "base64" in refusal(server, url)


def test_more_pictures_than_the_limit_are_refused(server):
    response = server.try_chat([user(*[PNG] * 257)])
    assert response.status_code == 400 and "257 pictures, and the limit is 256" in response.text


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"])
def test_a_local_address_is_never_contacted_unless_allowed(server, site, host):
    assert "--media-allow-private-urls" in refusal(server, f"http://{host}:{site.server_port}/card.png")
    assert site.visits == []


def test_files_need_their_flag(server, folder):
    assert "--media-path" in refusal(server, (folder / "Fotos ü/card.png").as_uri())


def test_a_picture_is_fetched_through_up_to_five_redirects(permissive, site):
    assert is_the_card(permissive, f"http://localhost:{site.server_port}/hops/5")
    assert "redirects more than 5 times" in refusal(permissive, f"http://127.0.0.1:{site.server_port}/hops/6")


def test_https_is_fetched_only_from_a_host_that_a_trusted_certificate_names(small_flags, permissive, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=site -addext subjectAltName=DNS:localhost"
    make += " -addext basicConstraints=critical,CA:FALSE"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    trust = {"SSL_CERT_FILE": str(certificate)}
    with running_site(tls) as site, Server(*small_flags, "--media-allow-private-urls", env=trust) as trusting:
        assert "certificate" in refusal(permissive, f"https://localhost:{site.server_port}/card.png")
        assert "certificate" in refusal(trusting, f"https://127.0.0.1:{site.server_port}/card.png")
        assert site.visits == []
        assert is_the_card(trusting, f"https://localhost:{site.server_port}/hops/1")


@pytest.mark.parametrize(("path", "cause"), [("missing", "404"), ("endless", "32 MiB"), ("slow", "more than 10 s")])
def test_a_fetch_that_goes_wrong_names_the_cause(permissive, site, path, cause):
    assert cause in refusal(permissive, f"http://127.0.0.1:{site.server_port}/{path}")


def test_the_pictures_of_all_prompts_share_one_limit_on_size(permissive, folder):
    (folder / "padded.png").write_bytes(PNG + bytes(30 << 20))
    prompt = {"prompt_string": "<__media__>", "multimodal_data": ["file://padded.png"]}
    assert permissive.post("/completion", {"prompt": [prompt] * 4, "n_predict": 1}).status_code == 200
    response = permissive.post("/completion", {"prompt": [prompt] * 5, "n_predict": 1})
    assert response.status_code == 400 and "more than 128 MiB" in response.text


def test_a_file_in_the_folder_is_read_by_a_relative_or_an_absolute_url(permissive, folder):
    assert is_the_card(permissive, "file://Fotos ü/card.png")
    assert is_the_card(permissive, "file:///Fotos ü/card.png")
    assert is_the_card(permissive, (folder / "Fotos ü/card.png").as_uri())


def test_no_path_leads_out_of_the_folder_or_tells_what_is_outside(permissive, folder):
    outside = (folder.parent / "media-private/card.png").as_uri()
    paths = ["../media-private/card.png", "%2e%2e%2fmedia-private/card.png", "link.png", "Fotos ü", "missing.png"]
    (message,) = {refusal(permissive, url) for url in [outside, *(f"file://{path}" for path in paths)]}
    assert "no such file under --media-path" in message
