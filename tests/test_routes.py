"""llama-server's own routes, raw completions and the status routes."""

import base64

import pytest

from harness import Server, user, wait_until
from harness.chat import events
from harness.pictures import card, encode

GREEDY = {"temperature": 0, "n_predict": 8, "cache_prompt": False}


def ok(server, path, **body):
    response = server.post(path, body)
    assert response.status_code == 200, response.text
    return response.json()


def scored(result):
    return [(entry["id"], entry["logprob"]) for entry in result["completion_probabilities"]]


def test_tokens_and_their_pieces_spell_the_text(server):
    text = "Grüße 🦩<|im_end|>"
    tokens = ok(server, "/tokenize", content=text)["tokens"]
    assert ok(server, "/detokenize", tokens=tokens) == {"content": text}
    entries = ok(server, "/tokenize", content=text, with_pieces=True)["tokens"]
    assert [entry["id"] for entry in entries] == tokens
    pieces = [entry["piece"] for entry in entries]
    assert b"".join(p.encode() if isinstance(p, str) else bytes(p) for p in pieces).decode() == text
    assert pieces[-1] == "<|im_end|>"
    assert len(ok(server, "/tokenize", content=text, parse_special=False)["tokens"]) == len(text.encode())


@pytest.mark.parametrize("token", [-1, 10**9, "a"])
def test_a_token_that_does_not_exist_gets_a_400(server, token):
    assert server.post("/detokenize", {"tokens": [token]}).status_code == 400
    assert server.post("/completion", {"prompt": [5, token if token != "a" else True]}).status_code == 400


def test_a_completion_has_llama_server_s_fields(server):
    result = ok(server, "/completion", prompt="Once", return_tokens=True, n_probs=2, top_k=7, **GREEDY)
    expected = {"stop": True, "stop_type": "limit", "truncated": False, "tokens_predicted": 8, "tokens_evaluated": 4}
    assert result.items() >= (expected | {"prompt": "Once", "id_slot": 0}).items()
    assert result["generation_settings"].items() >= {"top_k": 7, "n_predict": 8, "n_probs": 2}.items()
    assert ok(server, "/detokenize", tokens=result["tokens"])["content"] == result["content"]
    assert [len(entry["top_logprobs"]) for entry in result["completion_probabilities"]] == [2] * 8

    chosen = ok(server, "/completion", prompt="Once", response_fields=["content", "timings/predicted_n"], **GREEDY)
    assert chosen == {"content": result["content"], "timings/predicted_n": 8}


def test_a_streamed_completion_equals_the_whole_one(server):
    body = {"prompt": "Once", "n_probs": 1, "return_tokens": True} | GREEDY
    whole = ok(server, "/completion", **body)
    *chunks, last = events(server.post("/completion", body | {"stream": True}))
    assert "".join(chunk["content"] for chunk in chunks) == whole["content"]
    assert [token for chunk in chunks for token in chunk["tokens"]] == whole["tokens"]
    assert {chunk["stop"] for chunk in chunks} == {False}
    assert (last["stop"], last["content"], last["timings"]["predicted_n"]) == (True, "", 8)


def test_every_form_of_a_prompt_gives_the_same_result(server):
    tokens = ok(server, "/tokenize", content="Once upon")["tokens"]
    forms = ["Once upon", tokens, [*tokens[:4], " upon"], {"prompt_string": "Once upon"}]
    results = [scored(ok(server, "/completion", prompt=form, n_probs=1, **GREEDY)) for form in forms]
    assert results == [results[0]] * 4
    *listed, other = ok(server, "/completion", prompt=[*forms, "Twice now"], n_probs=1, **GREEDY)
    assert [scored(result) for result in listed] == results
    assert other["index"] == 4 and scored(other) != results[0]


def test_a_rendered_prompt_with_its_picture_continues_as_its_chat_does(server):
    messages = [user("What is", card(), "here?")]
    text = ok(server, "/apply-template", messages=messages)["prompt"]
    assert text.count(server.get("/props").json()["media_marker"]) == 1
    prompt = {"prompt_string": text, "multimodal_data": [base64.b64encode(encode(card())).decode()]}
    chat = server.chat(messages, max_tokens=8, cache_prompt=False, verbose=True)
    assert scored(ok(server, "/completion", prompt=prompt, n_probs=3, **GREEDY)) == scored(chat.body["__verbose"])
    assert chat.body["__verbose"]["prompt"] == text

    response = server.post("/completion", {"prompt": prompt | {"multimodal_data": []}})
    assert response.status_code == 400 and "prompt.multimodal_data has 0 pictures" in response.text


def test_samplers_and_biases_are_taken_in_each_spelling(server):
    def settings(**fields):
        return ok(server, "/completion", prompt="a", n_predict=1, **fields)["generation_settings"]

    assert settings(samplers="kpt")["samplers"] == ["top_k", "top_p", "temperature"]
    assert settings(samplers=["top-k", "nucleus", "tfs_z", "temp"])["samplers"] == ["top_k", "top_p", "temperature"]
    (token,) = ok(server, "/tokenize", content="Q")["tokens"]
    for bias in {str(token): 1000}, {"Q": 1000}, [[token, 1000]], [["Q", 1000]]:
        assert ok(server, "/completion", prompt="a", logit_bias=bias, **GREEDY)["content"] == "Q" * 8
    best = ok(server, "/completion", prompt="a", return_tokens=True, **GREEDY)["tokens"][0]
    assert (
        best
        not in ok(server, "/completion", prompt="a", logit_bias=[[best, False]], return_tokens=True, **GREEDY)["tokens"]
    )


def test_props_describe_the_server(server, small):
    props = server.get("/props").json()
    assert (props["total_slots"], props["model_path"]) == (1, str(small.model))
    assert props["default_generation_settings"]["n_ctx"] == 4096
    assert props["default_generation_settings"]["params"]["top_k"] == 40
    assert props["modalities"]["vision"] and "<|im_start|>" in props["chat_template"]


def test_slots_show_a_running_reply(server):
    def slots():
        return server.get("/slots", params={"fail_on_no_slot": 1})

    with server.try_chat("Go on", max_tokens=4000, stream=True) as response:
        stream = events(response)
        next(stream)
        (slot,) = server.get("/slots").json()
        assert slot.items() >= {"id": 0, "n_ctx": 4096, "speculative": True, "is_processing": True}.items()
        assert slots().status_code == 503
    wait_until(lambda: slots().status_code == 200, "the slot is free")


def test_a_reply_past_its_time_limit_ends_with_its_next_line_break(server):
    lines = {"prompt": "Go", "grammar": 'root ::= "x"{40} "\\n" "y"{10}', "temperature": 0}
    hurried = server.post("/completion", lines | {"t_max_predict_ms": 1}).json()
    assert (hurried["content"], hurried["stop_type"]) == ("x" * 40 + "\n", "limit")
    calm = server.post("/completion", lines | {"t_max_predict_ms": 600_000}).json()
    assert (calm["content"], calm["stop_type"]) == ("x" * 40 + "\n" + "y" * 10, "eos")


def test_the_flags_give_several_hosts_and_stop_strings_that_a_request_can_replace(small_flags):
    with Server(*small_flags, "--host", "127.0.0.1,127.0.0.2", "-r", "two", "-r", "four") as server:
        count = {"prompt": "Go", "grammar": 'root ::= "one two three four"'}
        assert server.post("/completion", count).json()["content"] == "one "
        server.url = f"http://127.0.0.2:{server.port}"
        assert server.post("/completion", count | {"stop": ["three"]}).json()["content"] == "one two "


def test_the_timings_of_a_completion_s_progress_grow_with_it(server):
    asked = {"prompt": "Go on", "n_predict": 1, "cache_prompt": False, "stream": True}
    with server.post("/completion", asked | {"return_progress": True, "timings_per_token": True}) as response:
        first, last = [chunk["timings"] for chunk in events(response) if "prompt_progress" in chunk]
    assert (first["prompt_n"], first["prompt_ms"], last["prompt_n"]) == (0, 0, 5) and last["prompt_ms"] > 0


def test_a_user_s_message_without_content_is_refused_in_anthropic_s_dialect_too(server):
    response = server.post("/v1/messages", {"max_tokens": 1, "messages": [{"role": "user", "contents": "Hi"}]})
    assert response.status_code == 400 and "messages[0].content" in response.text
