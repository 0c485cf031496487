"""The page at /, in Chromium."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect

from harness import Server, models, pdfs, videos
from harness.browser import ask, chromium, launch, send
from harness.pictures import encode, noise
from harness.server import wait_until

FLAGS = ("-n", "12", "--temp", "0", "--spec-draft-n-min", "2", "--spec-draft-n-max", "2", "--reasoning", "off")
ENDLESS = {"max_tokens": 4000, "ignore_eos": True}
STORED = """async () => {
    const result = request => new Promise(done => request.onsuccess = () => done(request.result));
    const stores = (await result(indexedDB.open("sublet"))).transaction(["chats", "files"]);
    return Promise.all(["chats", "files"].map(name => result(stores.objectStore(name).count())));
}"""
MARKDOWN = """Some **bold**:

1. one
2. two

| a | b |
|---|--:|
| 1 | 2 |

```c
if (a < b)
  go("<b>");
```

![far](http://127.0.0.1:PORT/far.png) [run](javascript:alert(1))

<script>alert(1)</script>"""


@pytest.fixture
def server(serve_tiny):
    return serve_tiny(*FLAGS)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else faults.append(dialog))
        yield page
        assert faults == []


def test_a_site_that_points_its_name_at_the_server_can_neither_read_nor_run(browser, server):
    port = server.port
    calls = """async () => [await fetch("/props"), await fetch("/tokenize", {method: "POST", body: "{}"})]
        .map(response => response.status)"""
    with launch(browser.browser_type, "--host-resolver-rules=MAP rebound.example 127.0.0.1") as rebinding:
        for name, status in ("rebound.example", 403), ("localhost", 200):
            page = rebinding.new_page()
            page.goto(f"http://{name}:{port}/")
            assert page.evaluate(calls) == [status, status]


def visit(page, server):
    """Opens the page, and gives a list that the bodies of its chat requests are added to."""
    bodies = []
    page.on("request", lambda it: it.url.endswith("/completions") and bodies.append(it.post_data_json))
    page.goto(server.url)
    expect(page.locator("#panels")).to_be_visible()
    return bodies


def add_to_requests(page, **fields):
    page.unroute("**/completions")
    page.route("**/completions", lambda route: route.continue_(post_data=route.request.post_data_json | fields))


def make_the_model_say(page, text):
    add_to_requests(page, grammar=f"root ::= {json.dumps(text)}", max_tokens=len(text) + 1)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def choose_files(page, **contents):
    files = [{"name": name, "mimeType": "image/png", "buffer": content} for name, content in contents.items()]
    page.locator("#files").set_input_files(files)


def said(body):
    """The roles and texts of a request's messages."""
    return [
        (it["role"], it["content"][-1]["text"] if it["role"] == "user" else it["content"]) for it in body["messages"]
    ]


def test_a_pasted_picture_gets_a_reply_with_its_figures_and_moves_the_panels(page, serve_small):
    server, requests = serve_small(*FLAGS), []
    page.on("request", lambda request: requests.append(request))
    page.goto(server.url)
    expect(page.locator("#device")).to_contain_text("CPU")
    ask(page, "What is this?", encode(noise(701)))

    figures = r"12 tokens at [\d.]+/s · first token .* · swap [\d.]+ m?s · encoding .* · \d+ of \d+ drafted accepted"
    expect(page.locator(".assistant .note")).to_have_text(re.compile(figures))
    for tenant in "target", "drafter", "encoder":
        expect(page.locator(f"#timeline .{tenant}").first).to_be_visible()
        expect(page.locator(f"#needs .{tenant}")).to_be_attached()
    activity = server.get("/ui/activity").json()
    expect(page.locator("#drafts")).to_have_text("{accepted} of {tokens} drafted tokens.".format(**activity["drafts"]))
    owners, whole = activity["memory"]["owners"], page.locator("#memory").bounding_box()["width"]
    for owner in "weights", "arena":
        width = page.evaluate(f"document.querySelector('#memory .{owner}').offsetWidth")
        assert width / whole == pytest.approx(owners[owner] / sum(owners.values()), abs=0.02)

    ask(page, "Go on.")
    expect(page.locator(".assistant .note").last).not_to_contain_text("swap")
    assert all(request.url.startswith((server.url + "/", "data:")) for request in requests)


@pytest.mark.parametrize("family", ["qwen", "gemma"])
def test_the_panels_show_the_cache_in_use_shared_prefixes_and_each_lease(page, small_flags, family):
    model = models.tiny() if family == "qwen" else models.family("gemma")
    with Server(*small_flags, *model.flags, *FLAGS, "-np", "2", "--image-min-tokens", "8") as server:
        visit(page, server)
        expect(page.locator("#fill")).to_have_text("0 of 4,096 tokens in use")
        expect(page.locator("#leases li")).to_have_count(0)
        opening = {"role": "system", "content": "Everybody reads this. " * 20}
        with server.try_chat([opening, {"role": "user", "content": "Talk."}], stream=True, **ENDLESS):
            expect(page.locator("#fill")).to_have_text(re.compile(r"^[\d,]{3,} of"))
            expect(page.locator("#shared")).to_have_text("No prefix is shared now.")
            cached = server.chat([opening, {"role": "user", "content": "And you?"}]).timings["cache_n"]
        assert cached > 400
        expect(page.locator("#shared")).to_contain_text("Shared prefixes save")
        assert 0 <= cached - int(re.sub(r"\D", "", page.locator("#shared").inner_text())) < 64

        for number in 1, 2:
            ask(page, "Look.", encode(noise(number)))
            expect(page.locator("#leases li").first).to_have_text(re.compile(rf"^Lease {number}: [\d.]+ m?s"))
        expect(page.locator("#leases li")).to_have_count(2)


def test_chats_pictures_and_unsent_text_outlive_a_reload_and_can_be_deleted(page, server):
    bodies = visit(page, server)
    make_the_model_say(page, "*Noise.*")
    page.get_by_text("System prompt").click()
    page.get_by_label("System prompt").fill("Be brief.")
    ask(page, "What is this?", encode(noise(702)))
    choose_files(page, next=encode(noise(703)))
    expect(page.locator("#attached img")).to_have_count(1)
    page.get_by_label("Message").fill("And this?")
    wait_until(lambda: page.evaluate(STORED) == [1, 2], "the chat is stored")

    page.reload()
    expect(page.locator(".assistant em")).to_have_text("Noise.")
    expect(page.locator(".user img")).to_have_js_property("naturalWidth", 128)
    expect(page.get_by_label("Message")).to_have_value("And this?")
    ask(page, "And this?")
    assert said(bodies[1]) == [*said(bodies[0]), ("assistant", "*Noise.*"), ("user", "And this?")]
    assert bodies[1]["messages"][:2] == bodies[0]["messages"]
    assert said(bodies[0])[0] == ("system", "Be brief.")
    assert bodies[1]["messages"][3]["content"][0]["type"] == "image_url"

    button(page, "New chat").click()
    ask(page, "Another")
    assert said(bodies[2]) == [("system", "Be brief."), ("user", "Another")]
    page.get_by_label("Chats").select_option(label="What is this?")
    expect(page.locator("article")).to_have_count(4)
    button(page, "Delete chat").click()
    expect(page.locator("#chats option")).to_have_text(["Untitled", "Another"])
    assert page.evaluate(STORED) == [1, 0]


def test_two_tabs_on_one_chat_lose_none_of_its_turns(page, server):
    visit(page, server)
    ask(page, "One")
    other = page.context.new_page()
    visit(other, server)
    expect(other.locator(".assistant .note")).to_contain_text("12 tokens")
    ask(other, "Two")
    expect(page.locator(".assistant .note").nth(1)).to_contain_text("12 tokens")
    ask(page, "Three")
    expect(other.locator(".user .content")).to_have_text(["One", "Two", "Three"])


def test_markdown_is_rendered_and_neither_runs_nor_loads_anything(page, server):
    visit(page, server)
    page.context.grant_permissions(["clipboard-read"])
    make_the_model_say(page, MARKDOWN.replace("PORT", str(server.port)))
    ask(page, "<b>**Show** me</b>")
    reply = page.locator(".assistant .content")
    expect(reply.locator("pre code").nth(1)).to_have_text("<script>alert(1)</script>")
    expect(reply.locator("strong, ol li, td")).to_have_text(["bold", "one", "two", "1", "2"])
    expect(reply.locator("td").last).to_have_css("text-align", re.compile("right"))
    expect(reply.locator("a")).to_have_text(["far"])
    expect(page.locator(".user .content")).to_have_text("<b>**Show** me</b>")
    expect(page.locator("#turns :is(img, b, script)")).to_have_count(0)
    expect(page.locator(".ending")).to_be_empty()
    button(page, "Copy").first.click()
    assert page.evaluate("navigator.clipboard.readText()").rstrip() == 'if (a < b)\n  go("<b>");'
    assert server.post("/ui/markdown", {"text": "a" * (2**20 + 1)}).status_code == 400


def test_a_turn_can_be_edited_and_a_reply_regenerated(page, server):
    bodies = visit(page, server)
    make_the_model_say(page, "Old")
    ask(page, "One", encode(noise(704)))
    ask(page, "Two")
    make_the_model_say(page, "New")
    button(page, "Regenerate").last.click()
    expect(page.locator(".content")).to_have_text(["One", "Old", "Two", "New"])
    assert bodies[2] == bodies[1]

    def edit(index, text):
        button(page, "Edit").nth(index).click()
        page.get_by_label("Edited text").fill(text)
        page.keyboard.press("Enter")

    edit(1, "Mine")
    edit(2, "Three")
    expect(page.locator(".content")).to_have_text(["One", "Mine", "Three", "New"])
    assert said(bodies[3]) == [("user", "One"), ("assistant", "Mine"), ("user", "Three")]

    edit(0, "long " * 1000)
    expect(page.get_by_role("alert")).to_contain_text("context")
    expect(page.locator(".content")).to_have_text(["One", "Mine", "Three", "New"])
    page.get_by_label("Edited text").fill("Four")
    button(page, "Save").click()
    expect(page.locator(".content")).to_have_text(["Four", "New"])
    assert bodies[5]["messages"][0]["content"][0] == bodies[0]["messages"][0]["content"][0]


def test_a_refused_turn_shows_why_and_can_be_mended(page, server):
    visit(page, server)
    ask(page, "long " * 1000, encode(noise(705)))
    expect(page.get_by_role("alert")).to_contain_text("context")
    expect(page.get_by_label("Message")).to_have_value("long " * 1000)
    page.get_by_title("Remove").click()
    ask(page, "Short")
    expect(page.locator(".assistant .note")).to_contain_text("12 tokens")
    expect(page.locator("img")).to_have_count(0)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_file_that_is_no_picture_is_refused_at_once_by_name(page, server):
    visit(page, server)
    tiff = encode(noise(706), "TIFF")
    choose_files(page, notes=b"BMW notes", empty=b"", cut=encode(noise(706))[:20], scan=tiff, good=encode(noise(706)))
    expect(page.get_by_role("alert")).to_have_text(
        re.compile(r"notes cannot.*\sempty cannot.*\scut is a damaged image.$")
    )
    expect(page.locator("#attached button")).to_have_text(["scan", ""])


def test_a_pdf_reaches_the_model_and_stays_in_the_chat(page, server):
    bodies = visit(page, server)
    choose_files(page, **{"report.pdf": pdfs.typeset("Quarterly figures")})
    expect(page.locator("#attached")).to_have_text("report.pdf")
    ask(page, "Sum it up.")
    expect(page.locator(".assistant .note")).to_contain_text("swap")
    expect(page.locator(".user .file")).to_have_text("report.pdf")
    assert "Quarterly figures" in server.post("/apply-template", bodies[0]).json()["prompt"]


@pytest.mark.parametrize("name", ["clip.mov", "clip.mkv"])
def test_a_video_reaches_the_model(page, server, name):
    bodies = visit(page, server)
    choose_files(
        page, **{name: videos.film([noise(len(name) + ord(it)) for it in name], options="-c:v mjpeg", name=name)}
    )
    expect(page.locator("#attached")).to_have_text(name)
    ask(page, "What happens?")
    expect(page.locator(".assistant .note")).to_contain_text("swap")
    assert [part["type"] for part in bodies[0]["messages"][0]["content"]] == ["video_url", "text"]


@pytest.mark.parametrize("width", [1280, 360])
def test_a_very_wide_picture_fits(page, server, width):
    page.set_viewport_size({"width": width, "height": 720})
    visit(page, server)
    wide = encode(noise(707, (6000, 40)))
    ask(page, "Look.", wide)
    choose_files(page, wide=wide)
    expect(page.locator("img")).to_have_count(2)
    chat = page.locator("#chat").bounding_box()
    for box in (image.bounding_box() for image in page.locator("img").all()):
        assert 0 < chat["x"] < box["x"] < box["x"] + box["width"] < chat["x"] + chat["width"] < width


def test_a_double_click_sends_once_and_stop_frees_the_slot_and_marks_the_reply(page, serve_small):
    server = serve_small(*FLAGS)
    bodies = visit(page, server)
    add_to_requests(page, **ENDLESS)
    page.get_by_label("Message").fill("Talk.")
    button(page, "Send").dblclick(delay=50)
    expect(page.locator(".assistant .note")).to_have_text(re.compile(r"\d\d tokens"))
    button(page, "Stop").click()
    slot = wait_until(
        lambda: next((s for s in server.get("/slots").json() if not s["is_processing"]), None), "it is idle"
    )
    assert slot["n_prompt_tokens"] < 4000
    assert len(bodies) == 1
    expect(page.locator(".assistant .content")).not_to_be_empty()
    expect(page.get_by_role("alert")).to_be_hidden()
    add_to_requests(page)
    ask(page, "Go on.")
    expect(page.locator(".ending")).to_have_text(["Stopped.", re.compile("^Cut off")])


def test_focus_returns_to_the_text_box(page, serve_small):
    visit(page, serve_small(*FLAGS))
    add_to_requests(page, **ENDLESS)
    page.get_by_label("Message").fill("Talk.")
    for name, turns in ("Send", 2), ("Stop", 2), ("Regenerate", 2), ("New chat", 0), ("Delete chat", 0):
        button(page, name).press("Enter")
        expect(page.get_by_label("Message")).to_be_focused()
        expect(page.locator("article")).to_have_count(turns)


@pytest.mark.parametrize("end", ["terminate", "kill"])
def test_a_server_that_goes_away_leaves_the_partial_reply_and_is_found_again(page, small_flags, end):
    flags = (*small_flags, *FLAGS, "--drain-timeout", "0")
    with Server(*flags) as server:
        bodies = visit(page, server)
        add_to_requests(page, grammar='root ::= "**Bold** " "a"{1500}', max_tokens=2000)
        send(page, "Talk.")
        expect(page.locator(".content strong")).to_have_text("Bold")
        getattr(server.process, end)()
    expect(page.get_by_role("status")).to_contain_text("The server is away")
    expect(page.locator("#panels")).to_be_hidden()
    expect(page.locator(".ending")).to_contain_text("Interrupted")
    button(page, "Retry").click()
    expect(page.get_by_role("alert")).to_have_text("The server is away.")
    expect(page.locator(".content strong")).to_have_text("Bold")

    with Server(*flags, port=server.port):
        expect(page.locator("#panels")).to_be_visible()
        expect(page.get_by_text("The server is away. The page")).to_be_hidden()
        make_the_model_say(page, "Back")
        button(page, "Retry").click()
        expect(page.locator(".content")).to_have_text(["Talk.", "Back"])
        assert bodies[-1] == bodies[0]


def test_with_an_api_key_the_page_asks_for_it_and_says_when_it_is_refused(page, serve_tiny):
    server = serve_tiny(*FLAGS, "--api-key", "sésame", "--cors-origins", "localhost")
    assert server.get("/ui/activity").status_code == server.post("/ui/markdown", {"text": ""}).status_code == 401
    page.goto(server.url)
    for key, alerts in ("wrong", []), ("sésame", ["The key was refused."]):
        page.get_by_label("API key").fill(key)
        expect(page.get_by_role("alert")).to_have_text(alerts)
        expect(page.locator("#panels")).to_be_hidden()
        button(page, "Use key").click()
    expect(page.locator("#panels")).to_be_visible()
    expect(page.get_by_label("API key")).to_be_hidden()
    ask(page, "Hello")
    expect(page.locator(".assistant .note")).to_contain_text("12 tokens")
    assert page.url == server.url + "/"


def test_the_page_names_the_model_and_offers_a_choice_among_several(page, server, serve_tiny):
    visit(page, server)
    expect(page.locator("#name")).to_have_text(server.get("/models").json()["data"][0]["id"])
    expect(page.get_by_label("Model")).to_be_hidden()
    bodies = visit(page, serve_tiny(*FLAGS, "--alias", "base", "--lora", models.adapter("law")))
    ask(page, "Hello")
    page.get_by_label("Model").select_option("law")
    ask(page, "Hello")
    assert [body["model"] for body in bodies] == ["base", "law"]
    expect(page.locator(".assistant .note")).to_have_text([re.compile("^base · "), re.compile("^law · ")])


def test_behind_a_router_a_message_loads_the_chosen_model_and_looking_does_not(page, tmp_path):
    shutil.copytree(models.tiny().folder, tmp_path / "seeing")
    shutil.copy(models.dense().model, tmp_path / "blind.gguf")
    sizes = "-c", 2048, "-t", 1, "--image-max-tokens", 16
    with Server(
        "--models-dir", tmp_path, "--models-max", 1, *sizes, *FLAGS, env={"LLAMA_CACHE": str(tmp_path)}
    ) as server:
        page.goto(server.url)
        expect(page.get_by_role("status")).to_have_text("blind is unloaded. A message loads it.")
        page.get_by_label("Model").select_option("seeing")
        make_the_model_say(page, "*Yes*")
        ask(page, "Look.", encode(noise(708)))
        expect(page.locator("#model option")).to_have_text(["blind (unloaded)", "seeing (loaded)"])
        expect(page.locator("#leases li")).to_have_count(1)

        page.get_by_label("Model").select_option("blind")
        expect(page.locator("#panels")).to_be_hidden()
        ask(page, "And you?")
        expect(page.locator(".assistant .note")).to_have_text([re.compile("^seeing · "), re.compile("^blind · ")])
        expect(page.locator(".assistant em")).to_have_text(["Yes", "Yes"])
        page.reload()
        expect(page.locator("#panels")).to_be_visible()
        expect(page.get_by_label("Model")).to_have_value("blind")
        choose_files(page, photo=encode(noise(708)))
        expect(page.get_by_role("alert")).to_have_text("photo cannot be attached: the model takes PDFs.")


def test_no_webui_takes_the_page_away(serve_small):
    server = serve_small("--no-webui")
    assert [server.get(path).status_code for path in ("/", "/ui/chat.js", "/ui/activity")] == [404] * 3
