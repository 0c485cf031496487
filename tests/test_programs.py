"""The programs that read pictures and sounds may be missing or go wrong, and reach nothing but their own file."""

import socket

import pytest

from harness import Server, models, profiles, user
from harness.pictures import card, encode, noise
from harness.sounds import chord, hear
from harness.sounds import encode as encode_sound

KEY = "the-servers-secret"


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The only folder on the server's PATH."""
    return tmp_path_factory.mktemp("programs")


@pytest.fixture(scope="module")
def bare(programs):
    files = ("-m", models.family("gemma").model, "--mmproj", models.audio("conformer"))
    env = {"PATH": str(programs), "SOME_TOKEN": KEY}
    with Server(*files, "-c", 1024, "-np", 1, "-t", 1, "--image-max-tokens", 70, env=env) as server:
        yield server


@pytest.fixture
def server(bare, programs):
    services = bare.services()
    yield bare
    for program in programs.iterdir():
        program.unlink()
    assert bare.chat([user(noise(1), encode(card(), "JPEG"))]).text
    assert bare.services() == services, bare.log


def refusal(server, messages):
    response = server.try_chat(messages)
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def refusal_by(script, server, programs):
    """What a sound gets from a server whose FFmpeg is this script."""
    (programs / "ffmpeg").write_text(f"#!/bin/bash\n{script}\n")
    (programs / "ffmpeg").chmod(0o755)
    return refusal(server, hear(encode_sound(chord(1))))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP"])
def test_the_usual_pictures_need_no_program(server, kind):
    assert server.chat([user(encode(card(), kind, icc_profile=profiles.rgb(profiles.DISPLAY_P3)))]).text


def test_a_jpeg_for_print_needs_no_program(server):
    assert server.chat([user(encode(card().convert("CMYK"), "JPEG", icc_profile=profiles.cmyk()))]).text


def test_a_missing_program_is_named_with_its_package(server):
    assert "install the package imagemagick" in refusal(server, [user(encode(card(), "TIFF"))])
    assert "install the package libvips-tools" in refusal(server, [user(encode(card(), "AVIF", speed=10))])
    assert "install the package ffmpeg" in refusal(server, hear(encode_sound(chord(1))))


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("kill -SEGV $$", "stopped its reader"),
        ("yes 'a bad frame' | head -n 100000 >&2; echo 'the cause' >&2; exit 1", "a bad frame; the cause"),
        ("yes", "longer than the limit"),
    ],
    ids=["crashes", "complains at length", "never ends"],
)
def test_a_program_that_goes_wrong_fails_only_its_file(server, programs, script, words):
    assert words in refusal_by(script, server, programs)


def test_a_program_reaches_no_other_file_or_address_and_sees_no_key(server, programs, tmp_path):
    (tmp_path / "private").write_text(KEY)
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as local:
        port = listener.getsockname()[1]
        local.bind(str(tmp_path / "local"))
        pair = f'use Socket; socketpair(A, B, AF_UNIX, SOCK_DGRAM, 0) or die; $to = sockaddr_un("{tmp_path}/local");'
        attempts = {
            "own": "echo > own && cat own",
            "read": f"cat {tmp_path}/private",
            "write": f"echo > {tmp_path}/new",
            "tcp": f"echo > /dev/tcp/127.0.0.1/{port}",
            "udp": f"echo > /dev/udp/127.0.0.1/{port}",
            "pair": f"perl <<< '{pair}'",
            "sent": f"perl <<< '{pair} send(A, 1, 0, $to) or die'",
            "connected": f"perl <<< '{pair} connect(A, $to) or die'",
            "inherited": "for n in {3..200}; do [[ -e /proc/$$/fd/$n ]] && exit; done",
            "key": "[[ $SOME_TOKEN ]]",
        }
        script = "".join(f"({attempt}) > log 2>&1 && worked+=' {name}'\n" for name, attempt in attempts.items())
        script += 'echo "worked:$worked." >&2; exit 1'
        assert refusal_by(script, server, programs).endswith("worked: own pair.")
