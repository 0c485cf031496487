"""Videos: as transformers makes them, as phones and recorders write them, and files that cannot be read."""

import base64
import json
import re
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import grpc
import openai
import pytest
from PIL import Image

from harness import Server, differs, models, same_result, text_part, user
from harness.pictures import data_url, encode, noise, plain
from harness.programs import program
from harness.rpc import protos
from harness.scripted import refusal, rendered
from harness.videos import LOSSLESS, ffmpeg, film, video_part, watch
from miniature import films
from miniature.check import FLAGS, FOLDER, distances

CASES = json.loads((FOLDER / "videos.json").read_text())
ASK = "Describe it."
PLAINLY = {"chat_template_kwargs": {"enable_thinking": False}}
SCENE = films.frame(8, 192, 128)
H264 = "-c:v libx264 -preset ultrafast -crf 10 -pix_fmt yuv420p"
YES, GO_ON = {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The PATH and the --media-path of `miniature`."""
    return tmp_path_factory.mktemp("videos")


@pytest.fixture(scope="module")
def running(folder):
    flags = ("-c", 32768, "-t", 1, "-np", 1, "--media-path", folder, "--image-cache", 1)
    with Server(*FLAGS, *flags, env={"PATH": str(folder)}) as server:
        yield server


@pytest.fixture
def miniature(running, folder):
    for name in "ffmpeg", "ffprobe":
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(program(name))
    services = running.services()
    yield running
    assert running.services() == services, running.log


def request_of(case):
    return PLAINLY | {name: value for name, value in case.items() if name.startswith("video_")}


def reply_to(server, case):
    messages = watch(film(films.frames(case), case["rate"]), case["question"])
    return server.chat(messages, max_tokens=len(case["logprobs"]), top_logprobs=20, **request_of(case))


def distance(reply, logprobs):
    return fmean(distances({"logprobs": logprobs}, reply.body))


def count(server, messages, **fields):
    response = server.post("/v1/chat/completions/input_tokens", {"messages": messages} | fields)
    assert response.status_code == 200, response.text
    return response.json()["input_tokens"]


def frames_of(count, size=(96, 64), first=0):
    return [films.frame(first + number, *size) for number in range(count)]


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "logprobs" in case])
def test_tokens_positions_and_logprobs_are_those_of_transformers(miniature, name):
    case = CASES[name]
    reply = reply_to(miniature, case)
    gaps = distance(reply, case["logprobs"]), distance(reply, case["without_mrope"])
    assert reply.usage["prompt_tokens"] == case["prompt_tokens"]
    assert gaps[0] < 0.15 and gaps[1] > 0.5


def test_swapping_the_two_frames_of_a_pair_changes_the_logprobs_as_in_transformers(miniature):
    straight, swapped = CASES["whole tokens"], CASES["two frames swapped"]
    for case, other in (straight, swapped), (swapped, straight):
        reply = reply_to(miniature, case)
        assert 2 * distance(reply, case["logprobs"]) < distance(reply, other["logprobs"])


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "logprobs" not in case])
def test_large_and_tiny_videos_have_as_many_tokens_as_in_transformers(miniature, name):
    case = CASES[name]
    source = "color=s={}x{}:r={}".format(*case["size"], case["rate"])
    file = ffmpeg(f"-f lavfi -i {source} -frames:v {case['frames']} {H264}", "a.mp4")
    assert count(miniature, watch(file, case["question"]), **request_of(case)) == case["prompt_tokens"]


def still(options, name, picture=SCENE):
    return film([picture] * 4, 2, options, name)


def turned(degrees):
    """Stored on its side, with a matrix that turns it back. Phones write it so."""
    file = bytearray(still(H264, "a.mov", SCENE.rotate(degrees, expand=True)))
    cosine, sine = {90: (0, 1), 180: (-1, 0), 270: (0, -1)}[degrees]
    matrix = file.rindex(b"tkhd") + 44
    for place, value in (0, cosine), (4, sine), (12, -sine), (16, cosine):
        file[matrix + place : matrix + place + 4] = (value << 16).to_bytes(4, signed=True)
    return bytes(file)


def in_hdr(curve):
    colours = f"zscale=tin=iec61966-2-1:pin=bt709:t={curve}:p=bt2020:m=bt2020nc:npl=203,format=yuv420p10"
    tags = f"-color_trc {curve} -color_primaries bt2020 -colorspace bt2020nc"
    return still(f"-vf format=gbrp,{colours} -c:v libx265 -x265-params log-level=none:crf=10 {tags}", "a.mov")


def resized_midway():
    pieces = [film([picture] * 2, 2, H264, "a.h264") for picture in (SCENE, SCENE.resize((384, 256)))]
    return ffmpeg("-r 2 -f h264 -i given -c copy", "a.mp4", b"".join(pieces))


def trimmed():
    """An edit list hides the frames from the key frame up to the cut."""
    whole = film([plain("black", SCENE.size)] * 2 + [SCENE] * 4, 2, f"{H264} -sc_threshold 0", "a.mp4")
    return ffmpeg("-ss 1 -i given -c copy", "a.mp4", whole)


SPELLINGS = {
    "MP4 with sound": lambda: still(f"-f lavfi -i sine=d=3 {H264}", "a.mp4"),
    "fragmented MP4": lambda: still(f"{H264} -movflags frag_keyframe+empty_moov", "a.mp4"),
    "MP4 with a trailer": lambda: still(H264, "a.mp4") + b"what a phone's gallery adds",
    "WebM without a length": lambda: still("-c:v libvpx-vp9 -crf 10 -pix_fmt yuv420p -live 1", "a.webm"),
    "MKV that starts late": lambda: still(f"{H264} -output_ts_offset 100", "a.mkv"),
    "10 bits": lambda: still(f"{H264}10", "a.mkv"),
    "HLG": lambda: in_hdr("arib-std-b67"),
    "PQ": lambda: in_hdr("smpte2084"),
    "turned by 90": lambda: turned(90),
    "turned by 180": lambda: turned(180),
    "turned by 270": lambda: turned(270),
    "wide pixels": lambda: still(f"-vf scale=96:128,setsar=2 {H264}", "a.mp4"),
    "resized midway": resized_midway,
    "trimmed": trimmed,
    "GIF": lambda: still("-vf split[a][b];[a]palettegen[p];[b][p]paletteuse", "a.gif"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_model_sees_what_a_player_shows(miniature, name):
    def described(file):
        reply = miniature.chat(watch(file, ASK), max_tokens=12, **PLAINLY)
        return reply.text, reply.usage["prompt_tokens"]

    reference = described(still(LOSSLESS, "a.mkv"))
    assert described(SPELLINGS[name]()) == reference
    if name == "turned by 180":
        assert described(still(LOSSLESS, "a.mkv", SCENE.transpose(Image.Transpose.ROTATE_180))) != reference


def test_a_variable_frame_rate_is_sampled_by_time(miniature):
    frames = frames_of(5)
    # A recorder writes frames only when the screen changes: here at 0, 0.1, 0.2, 2 and 4 s.
    recording = film(frames, 10, f"-vf setpts=if(lt(N\\,3)\\,N\\,20*N-40) -fps_mode passthrough {LOSSLESS}")
    shown = film([frames[index] for index in (0, 2, 2, 2, 3, 3, 3, 4)], "7/4")
    assert same_result(miniature.chat(watch(recording)), miniature.chat(watch(shown), video_fps=0), noise=0)


def test_a_second_question_reads_and_encodes_nothing_and_a_missing_ffmpeg_is_named(miniature, folder):
    file = film(frames_of(40, (192, 128), first=100))
    first = miniature.chat(history := watch(file, ASK), **PLAINLY)
    for name in "ffmpeg", "ffprobe":
        (folder / name).unlink()
    second = miniature.chat([*history, first.message, user("Name the edges.")], **PLAINLY)
    assert "encode_ms" in first.timings and "encode_ms" not in second.timings
    assert second.timings["cache_n"] > first.usage["prompt_tokens"] - 20
    assert "encode_ms" not in miniature.chat([user("Hello"), YES, *history]).timings
    assert "install the package ffmpeg" in refusal(miniature, history, video_fps=1)


def test_every_kind_of_part_the_sdk_and_grpc_send_the_same_video(miniature, folder):
    (folder / "a.mkv").write_bytes(file := film(frames_of(6)))
    reference, url = miniature.chat(watch(file), **PLAINLY), data_url(file, "video/x-matroska")
    parts = [
        {"type": "input_video", "input_video": {"data": base64.b64encode(file).decode()}},
        {"type": "input_video", "input_video": {"url": "file://a.mkv"}},
        {"type": "video_url", "video_url": url},
        {"type": "file", "file": {"file_data": base64.b64encode(file).decode()}},
        {"type": "file", "file": {"file_url": "file://a.mkv"}},
        {"type": "image_url", "image_url": {"url": url}},
    ]
    client = openai.OpenAI(base_url=f"{miniature.url}/v1", api_key="none")
    for part in parts:
        messages = [{"role": "user", "content": [part, text_part("?")]}]
        reply = client.chat.completions.create(
            model="any", messages=messages, max_tokens=12, temperature=0, extra_body=PLAINLY
        )
        assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (
            reference.text,
            reference.usage["prompt_tokens"],
        )
    item = {"role": "user", "content": [parts[1], {"type": "input_text", "text": "?"}]}
    response = client.responses.create(model="any", input=[item], max_output_tokens=16, extra_body=PLAINLY)
    assert response.usage.input_tokens == reference.usage["prompt_tokens"]

    api, options = protos(), {"max_tokens": 12, "sampling": {"temperature": 0}}
    chat = api.ChatRequest(
        messages=[{"content": [{"video": file}, {"text": "?"}]}], options=options, reasoning={"enabled": False}
    )
    before, after = rendered(miniature, watch(file), **PLAINLY).split("<__media__>")
    raw = api.CompletionRequest(prompt=[{"text": before}, {"video": file}, {"text": after}], options=options)
    with grpc.insecure_channel(miniature.grpc_address) as channel:
        stub = api.InferenceStub(channel)
        assert stub.Chat(chat).content == stub.Complete(raw).content == reference.text
        chat.options.video_fps, chat.options.video_max_tokens = 1, 8
        fewer = count(miniature, watch(file), video_fps=1, video_max_tokens=8, **PLAINLY)
        assert stub.ApplyTemplate(chat).tokens == fewer < reference.usage["prompt_tokens"]


def test_flags_set_the_rate_and_the_budget_and_a_request_overrides_them(serve_tiny):
    messages = watch(film(frames_of(40, (256, 128)), 10))
    usual, flagged = serve_tiny(), serve_tiny("--video-fps", 5, "--video-max-tokens", 100)
    assert (
        count(flagged, messages) == count(usual, messages, video_fps=5, video_max_tokens=100) != count(usual, messages)
    )
    assert count(flagged, messages, mm_processor_kwargs={"fps": 2}, video_max_tokens=2048) == count(usual, messages)
    assert "video_fps must be from 0" in refusal(usual, messages, video_fps=-1)
    assert "video_max_tokens must be from 1 to 65536" in refusal(usual, messages, video_max_tokens=10**6)


def test_other_models_get_frames_as_pictures_within_the_budget(serve):
    server = serve(*models.family("gemma").flags, "-c", 2048, "-np", 1, "-t", 1, "--image-max-tokens", 70)
    frames = frames_of(4, (480, 336))
    pictures = [user("Video:[0m0.00s]", *frames[:2], "[0m6.00s]", *frames[2:], "?")]
    reply = server.chat(watch(film(frames, "1/3")), cache_prompt=False)
    assert same_result(reply, server.chat(pictures, cache_prompt=False), noise=0.02)
    assert differs(reply, server.chat(watch(film(frames[::-1], "1/3"))), noise=0.02)
    long = watch(film(frames * 10))
    assert 200 < count(server, long, video_max_tokens=300) < 400


def test_clips_that_the_encoder_has_forgotten_are_decoded_again(miniature):
    # Each of its two clips has more embeddings than the cache holds.
    messages = watch(film(frames_of(24, (640, 416))))
    first, again = (miniature.chat(messages, cache_prompt=False, max_tokens=2) for _ in range(2))
    assert "encode_ms" in again.timings and same_result(first, again, noise=0)


def test_a_video_takes_many_leases_beside_a_running_reply_in_every_mode(serve_tiny, small_flags):
    # The largest picture has 64 tokens, so a pair has 32, and a lease of its own.
    messages, story = watch(film(frames_of(24, (256, 128)))), {"max_tokens": 200, "ignore_eos": True}
    resident = serve_tiny("--mmproj-mode", "resident")
    reference, alone = resident.chat(messages, cache_prompt=False), resident.chat("Once", **story)
    for mode in "lease", "stream":
        flags = (*small_flags, *models.tiny().flags, "--mmproj-mode", mode, "-np", 2)
        with Server(*flags, env={"SUBLET_LOG": "info,sublet_encoder=debug"}) as server, ThreadPoolExecutor() as pool:
            beside = pool.submit(server.chat, "Once", **story)
            assert same_result(server.chat(messages), reference) and same_result(beside.result(), alone)
            assert server.log.count("released the arena") == 12


def mp4(*options):
    return film([noise(seed) for seed in range(12)], 2, " ".join([H264, *options]), "a.mp4")


def blanked(file):
    """Its index is whole, and its later frames are zeros."""
    return file[: len(file) // 2].ljust(len(file), b"\0")


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (lambda: b"", "the video is empty"),
        (lambda: b"<html>not found</html>", "no known format; send MP4"),
        (lambda: b"#EXTM3U\n#EXTINF:1,\na.mkv\n", "no known format"),
        (lambda: (file := mp4())[: file.rindex(b"moov") - 4], "moov atom not found"),
        (lambda: mp4()[:100_000], "it is cut short"),
        (lambda: mp4("-g 2 -movflags frag_keyframe+empty_moov+skip_trailer")[:-10], "it is cut short"),
        (lambda: mp4("-movflags faststart")[:100_000], "it is cut short"),
        (lambda: film(frames_of(40))[:-3000], "it is cut short"),
        (lambda: blanked(mp4("-movflags faststart")), "it is damaged"),
        (lambda: ffmpeg("-f lavfi -i sine=d=1", "a.m4a"), "counts as a sound, and .* no audio encoder"),
        (lambda: still(H264, "a.mkv").replace(b"V_MPEG4/ISO/AVC", b"V_MPEG9/ISO/AVC"), "does not know its codec"),
    ],
    ids=["empty", "HTML", "playlist", "no index", "cut", "fragment", "indexed", "MKV", "damaged", "sound", "codec"],
)
def test_one_that_cannot_be_read_is_refused_in_the_newest_message_and_a_note_elsewhere(miniature, file, cause):
    messages = watch(file())
    assert re.search(cause, refusal(miniature, messages))
    assert re.search(rf"\[An attachment is left out here: .*{cause}", rendered(miniature, [*messages, YES, GO_ON]))
    assert miniature.chat(watch(still(LOSSLESS, "a.mkv")), **PLAINLY).text


def test_a_failure_is_not_repeated_for_a_note_and_a_new_message_tries_again(miniature, folder):
    messages = watch(film(frames_of(4, first=200)))
    (folder / "ffmpeg").unlink()
    (folder / "ffmpeg").symlink_to(program("false"))
    note = rendered(miniature, [*messages, YES, GO_ON])
    (folder / "ffmpeg").unlink()
    (folder / "ffmpeg").symlink_to(program("ffmpeg"))
    assert "stopped its reader" in note and rendered(miniature, [*messages, YES, GO_ON]) == note
    assert miniature.chat(messages, **PLAINLY).text
    assert "left out" not in rendered(miniature, [*messages, YES, GO_ON])


def test_a_file_past_the_limit_is_refused_unread(miniature, folder):
    with (folder / "huge.mp4").open("wb") as file:
        file.truncate(129 << 20)
    message = refusal(miniature, [{"role": "user", "content": [{"type": "video_url", "video_url": "file://huge.mp4"}]}])
    assert message == "messages[0].content[0]: the file is larger than the limit of 128 MiB"


def test_a_picture_that_is_sent_as_a_video_is_shown_as_a_picture(miniature):
    assert count(miniature, [{"role": "user", "content": [video_part(encode(SCENE))]}]) == count(
        miniature, [user(SCENE)]
    )
