"""Sounds: as people send them, and as one more tenant of the arena."""

import io
import re
import struct
import subprocess
import tempfile

import numpy as np
import pytest
import soundfile
from openai import OpenAI

from harness import Server, differs, models, picture_part, pictures, same_result, user
from harness.chat import chat_body
from harness.programs import program
from harness.sounds import RATE, chord, encode, hear, sound_part
from harness.videos import video_part

COLD = {"cache_prompt": False}
SIZES = ("-c", "4096", "-np", "1", "-t", "1", "-fa", "off", "--image-min-tokens", "1", "--image-max-tokens", "64")
DRAFTING = ("--spec-draft-n-min", "3", "--spec-draft-n-max", "3")
NOISE = 0.02


def flags(encoder):
    if encoder == "whisper":
        return ("-m", models.tiny().model, "--mmproj", models.audio(encoder), *SIZES, *DRAFTING)
    gemma = models.family("gemma")
    assistant = ("-md", gemma.folder / "assistant.gguf", "--spec-type", "draft-mtp", *DRAFTING)
    return ("-m", gemma.model, "--mmproj", models.audio(encoder), *SIZES, *assistant)


@pytest.fixture
def listener(serve):
    return serve(*flags("conformer"))


def refusal(server, messages):
    response = server.post("/v1/chat/completions", chat_body(messages))
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


@pytest.mark.parametrize("encoder", ["conformer", "whisper", "frames"])
def test_every_mode_gives_exactly_the_same_reply_and_another_sound_changes_it(encoder):
    files = [encode(chord(1)), encode(chord(2)), encode(chord(3, 0.3)), encode(chord(4, 4))]
    replies = {}
    for mode in "resident", "lease", "stream":
        with Server(*flags(encoder), "--mmproj-mode", mode) as server:
            replies[mode] = [server.chat(hear(file), max_tokens=30) for file in files]
    assert differs(*replies["lease"][:2], noise=NOISE)
    for resident, leased, streamed in zip(*replies.values(), strict=True):
        assert same_result(leased, resident, noise=0) and same_result(streamed, resident, noise=0)
        assert "lease_in_ms" in leased.timings and leased.accepted > 0


def test_vision_and_audio_take_turns_and_each_uploads_only_its_own_weights(serve):
    parts = [sound_part(encode(chord(11))), picture_part(pictures.noise(12)), sound_part(encode(chord(13)))]
    messages = [{"role": "user", "content": parts}]
    with Server(*flags("conformer"), env={"SUBLET_LOG": "info,sublet_encoder=debug"}) as server:
        for part in parts:
            server.chat([{"role": "user", "content": [part]}])
        sound, picture, again = map(int, re.findall(r"uploaded: Bytes\((\d+)\)", server.log))
    assert sound == again != picture
    assert 0.9 < (sound + picture) / models.audio("conformer").stat().st_size < 1.1
    # Here one lease follows another while the decoder waits, so the arena holds the other encoder's weights.
    with Server(*flags("conformer")) as server:
        reference = serve(*flags("conformer"), "--mmproj-mode", "resident").chat(messages, **COLD)
        assert same_result(server.chat(messages), reference, NOISE)


def without_length(wav, placeholder):
    """As a recorder writes it to a pipe."""
    at = wav.index(b"data") + 4
    return wav[:4] + struct.pack("<I", placeholder) + wav[8:at] + struct.pack("<I", placeholder) + wav[at + 4 :]


def tagged(file):
    title = b"TIT2" + struct.pack(">IH", 6, 0) + b"\x03Hello"
    return b"ID3\x04\0\0" + struct.pack(">I", len(title)) + title + file


SOUND = np.round(chord(21) * 32768) / 32768
OTHER = np.round(chord(22) * 32768) / 32768
LOSSLESS = {
    "24 bits": lambda: encode(SOUND, subtype="PCM_24"),
    "doubles": lambda: encode(SOUND, subtype="DOUBLE"),
    "extensible": lambda: encode(SOUND, kind="WAVEX", subtype="FLOAT"),
    "a length of zero": lambda: without_length(encode(SOUND, subtype="FLOAT"), 0),
    "a length of 2 GiB": lambda: without_length(encode(SOUND, subtype="FLOAT"), 2**31 - 1),
    "a length of 4 GiB": lambda: without_length(encode(SOUND, subtype="FLOAT"), 2**32 - 1),
    "FLAC": lambda: encode(SOUND, kind="FLAC", subtype="PCM_24"),
    "tagged FLAC": lambda: tagged(encode(SOUND, kind="FLAC", subtype="PCM_24")),
    "stereo": lambda: encode(np.stack([SOUND + OTHER, SOUND - OTHER], 1), subtype="FLOAT"),
    "six channels": lambda: encode(np.stack([SOUND + OTHER, SOUND - OTHER] * 3, 1), subtype="FLOAT"),
}


@pytest.mark.parametrize("variant", LOSSLESS)
def test_the_same_samples_in_any_file_give_the_same_reply(listener, variant):
    clean = listener.chat(hear(encode(SOUND, subtype="FLOAT")), **COLD)
    assert same_result(listener.chat(hear(LOSSLESS[variant]()), **COLD), clean, 0.005)


@pytest.mark.parametrize("rate", [22_050, 44_100, 48_000, 96_000])
def test_a_sound_at_another_rate_is_heard_at_the_models(listener, rate):
    clean = listener.chat(hear(encode(chord(21), subtype="FLOAT")), **COLD)
    assert same_result(listener.chat(hear(encode(chord(21, rate=rate), rate, subtype="FLOAT")), **COLD), clean, 0.1)
    assert differs(listener.chat(hear(encode(chord(22, rate=rate), rate, subtype="FLOAT")), **COLD), clean, 0.1)


@pytest.mark.parametrize(("rate", "channels", "wrap"), [(16_000, 1, bytes), (44_100, 2, bytes), (44_100, 1, tagged)])
def test_an_mp3_is_heard_as_another_decoder_hears_it(listener, rate, channels, wrap):
    mp3 = encode(np.stack([chord(21, rate=rate)] * channels, 1), rate, "MP3")
    decoded, _ = soundfile.read(io.BytesIO(mp3))
    reference = listener.chat(hear(encode(decoded, rate, subtype="FLOAT")), **COLD)
    assert same_result(listener.chat(hear(wrap(mp3)), **COLD), reference, NOISE)


def test_joined_mp3s_are_heard_to_their_end(listener):
    first, second = (encode(chord(seed, 2), kind="MP3") for seed in (1, 2))
    one, both = (listener.chat(hear(file)).usage["prompt_tokens"] for file in (first, first + tagged(second)))
    assert 50 <= both - one <= 56


@pytest.mark.parametrize(("rate", "channels"), [(44_100, 1), (8000, 1), (48_000, 2)])
def test_joined_mp3s_of_different_kinds_each_keep_their_length(listener, rate, channels):
    first = encode(chord(1, 2), kind="MP3")
    second = encode(np.stack([chord(2, 2, rate)] * channels, 1), rate, "MP3")
    one, both = (listener.chat(hear(file)).usage["prompt_tokens"] for file in (first, first + second))
    assert 49 <= both - one <= 58


# Whole frames of AAC, with a hiss that hides what a lossy codec adds to silence.
STUDIO_RATE, AAC_FRAME = 48_000, 1024
TAKE = chord(21, 1.024, STUDIO_RATE) + np.random.default_rng(1).normal(0, 0.02, 48 * AAC_FRAME)


def recorded(*options, piped=False):
    """TAKE in two channels, as FFmpeg writes it. To a pipe it writes no lengths or index, like a browser."""
    with tempfile.NamedTemporaryFile() as file:
        command = [program("ffmpeg"), "-v", "error", "-y", "-i", "-", *options, "-" if piped else file.name]
        wav = encode(np.stack([TAKE] * 2, 1), STUDIO_RATE, subtype="FLOAT")
        return subprocess.run(command, input=wav, stdout=subprocess.PIPE, check=True).stdout or file.read()


OPUS, AAC = ("-c:a", "libopus", "-b:a", "256k"), ("-c:a", "aac", "-b:a", "320k")
RECORDINGS = {
    "Ogg Vorbis": lambda: recorded("-c:a", "libvorbis", "-q:a", "10", "-f", "ogg"),
    "Ogg Opus": lambda: recorded(*OPUS, "-f", "ogg"),
    "WebM from a browser": lambda: recorded(*OPUS, "-f", "webm", piped=True),
    "M4A with its index last": lambda: recorded(*AAC, "-f", "ipod"),
    "lossless M4A": lambda: recorded("-c:a", "alac", "-f", "ipod"),
    "MP4 from Safari": lambda: recorded(*AAC, "-movflags", "frag_keyframe+empty_moov", "-f", "mp4", piped=True),
    "AAC": lambda: recorded(*AAC, "-f", "adts"),
    "AIFF": lambda: recorded("-c:a", "pcm_s24be", "-f", "aiff"),
    "CAF": lambda: recorded("-c:a", "pcm_f32le", "-f", "caf"),
    "RF64": lambda: recorded("-c:a", "pcm_f32le", "-rf64", "always", "-f", "wav"),
}


@pytest.mark.parametrize("name", RECORDINGS)
def test_a_recording_is_heard_as_the_samples_that_went_into_it(listener, name):
    def heard(samples):
        return listener.chat(hear(encode(samples, STUDIO_RATE, subtype="FLOAT")), **COLD)

    # These have no way to say that the encoder's first frame is not to be played.
    take = np.pad(TAKE, (AAC_FRAME * (name in ("AAC", "MP4 from Safari")), 0))
    reply = listener.chat(hear(RECORDINGS[name]()), **COLD)
    assert same_result(reply, heard(take)) and differs(reply, heard(take[::-1]))


def test_a_container_counts_for_its_frames_unless_it_has_none_or_is_sent_as_a_sound(listener):
    def tokens(part):
        body = {"messages": [{"role": "user", "content": [part]}]}
        return listener.post("/v1/chat/completions/input_tokens", body).json()["input_tokens"]

    def attached(file):
        return {"type": "file", "file": {"file_data": pictures.data_url(file, "application/octet-stream")}}

    voice = recorded(*OPUS, "-f", "webm")
    both = recorded("-f", "lavfi", "-i", "color=s=64x64:r=2:d=2", *OPUS, "-c:v", "libvpx", "-f", "webm")
    assert tokens(attached(voice)) == tokens(video_part(voice)) == tokens(sound_part(voice)) == tokens(sound_part(both))
    assert tokens(attached(both)) == tokens(video_part(both)) != tokens(sound_part(both))


def test_a_playlist_is_not_followed(listener, tmp_path):
    (tmp_path / "private.mp3").write_bytes(encode(chord(1), kind="MP3"))
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{tmp_path}/private.mp3\n#EXT-X-ENDLIST\n"
    assert "cannot read the MP3" in refusal(listener, hear(tagged(playlist.encode())))


def test_a_long_sound_takes_a_lease_for_each_piece_and_gives_what_a_resident_encoder_gives(serve):
    messages = hear(encode(chord(51, 65)))
    with Server(*flags("conformer"), env={"SUBLET_LOG": "info,sublet_encoder=debug"}) as server:
        reply = server.chat(messages)
        assert server.log.count("holding the arena") == 3
    assert same_result(reply, serve(*flags("conformer"), "--mmproj-mode", "resident").chat(messages, **COLD), NOISE)


@pytest.mark.parametrize("encoder", ["conformer", "frames"])
@pytest.mark.parametrize("samples", [1, 200, 30 * RATE + 1, 70 * RATE])
def test_a_sound_of_any_length_fits_the_arena(serve, encoder, samples):
    server = serve(*flags(encoder))
    reply = server.chat(hear(encode(np.resize(chord(31), samples + 8000)[8000:])))
    frame = server.chat(hear(encode(chord(31, 0.1)))).usage["prompt_tokens"]
    marks = 2 * len("<|audio><audio|>")
    assert -4 <= reply.usage["prompt_tokens"] - frame - 25 * samples / RATE <= marks + 4


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (lambda: encode(np.zeros(0)), "no samples"),
        (lambda: encode(chord(1))[:30], "cannot read the WAV sound"),
        (lambda: b"fLaC" + bytes(100), "cannot read the FLAC sound"),
        (lambda: encode(np.full(900, np.nan), subtype="FLOAT"), "not numbers"),
        (lambda: encode(chord(1), 1), "longer than the limit of 1800 s"),
        (lambda: encode(chord(1), kind="OGG")[:100], "cannot read the Ogg sound"),
        (lambda: RECORDINGS["M4A with its index last"]()[:-2000], "cannot read the M4A sound"),
        (lambda: b"MThd" + bytes(100), "WAV, MP3, FLAC, Ogg"),
        (lambda: encode(np.zeros(1801 * 8000, np.int16), 8000, "FLAC"), "longer than the limit of 1800 s"),
    ],
)
def test_a_bad_sound_is_refused_by_place_and_cause_and_the_next_request_works(listener, file, cause):
    message = refusal(listener, hear(file()))
    assert "messages[0].content[0]" in message and cause in message
    assert listener.chat(hear(encode(chord(1)))).usage["completion_tokens"] == 12


def test_a_server_says_what_it_takes_and_refuses_the_rest(serve, server, listener):
    deaf, blind = server, serve(*flags("whisper"))
    for each, inputs in (deaf, ["image", "video"]), (blind, ["audio"]), (listener, ["image", "audio", "video"]):
        modalities = each.get("/props").json()["modalities"]
        assert (modalities["vision"], modalities["audio"]) == ("image" in inputs, "audio" in inputs)
        assert modalities["video"] == ("video" in inputs)
        assert each.get("/v1/models").json()["data"][0]["architecture"]["input_modalities"] == ["text", *inputs]
    assert "no audio encoder" in refusal(deaf, hear(encode(chord(1))))
    assert "only sounds" in refusal(blind, [user(pictures.card())])


def test_openais_sdk_sends_a_sound(listener):
    client, messages = OpenAI(base_url=listener.url + "/v1", api_key="none"), hear(encode(chord(41)))
    reply = client.chat.completions.create(model="any", messages=messages, max_tokens=12, temperature=0)
    content = [messages[0]["content"][0], {"type": "input_text", "text": "?"}]
    response = client.responses.create(model="any", input=[{"role": "user", "content": content}], max_output_tokens=16)
    reference = listener.chat(messages)
    assert reply.choices[0].message.content == reference.text
    assert reply.usage.prompt_tokens == response.usage.input_tokens == reference.usage["prompt_tokens"]
