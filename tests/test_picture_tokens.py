"""How many tokens a picture becomes. The sizes are those of Transformers' processors for Qwen3.5 and Gemma 4."""

import pytest
from PIL import Image

from harness import models, same_result, user
from harness.pictures import card, noise, plain

SIZES = ("-c", 2048, "-np", 1, "-t", 1)


def counts(server, token_side, *sizes):
    """The tokens of a picture of each size, without the marks around it, on a server that leaves 20 by 20 alone."""

    def count(size):
        body = {"messages": [user(plain("red", size))]}
        return server.post("/v1/chat/completions/input_tokens", body).json()["input_tokens"]

    marks = count((20 * token_side, 20 * token_side)) - 400
    return [count(size) - marks for size in sizes]


def test_a_small_picture_has_at_least_64_tokens_for_qwen(serve):
    server = serve(*models.tiny().flags, *SIZES)
    assert counts(server, 32, (16, 16), (70, 40), (300, 9), (224, 250), (320, 224)) == [64, 77, 94, 72, 70]
    picture = card().resize((70, 40))
    enlarged = picture.resize((352, 224), Image.Resampling.BICUBIC)
    assert same_result(server.chat([user(picture)]), server.chat([user(enlarged)]))


def test_a_small_picture_fills_a_budget_of_280_for_gemma_and_a_large_one_keeps_its_detail(serve):
    server = serve(*models.family("gemma").flags, *SIZES)
    assert counts(server, 48, (16, 16), (640, 480), (70, 100), (1920, 1056)) == [256, 266, 280, 880]


@pytest.mark.parametrize(
    ("model", "token_side"), [(models.tiny, 32), (lambda: models.family("gemma"), 48)], ids=["Qwen", "Gemma"]
)
def test_a_given_minimum_takes_the_place_of_the_models_own(serve, model, token_side):
    server = serve(*model().flags, *SIZES, "--image-min-tokens", 8, "--image-max-tokens", 400)
    assert counts(server, token_side, (16, 16), (70, 40)) == [9, 12]


def test_with_equal_limits_a_picture_fills_them_and_keeps_its_shape(serve):
    server = serve(*models.tiny().flags, *SIZES, "--image-min-tokens", 400, "--image-max-tokens", 400)
    assert counts(server, 32, (70, 40), (300, 9), (2000, 10)) == [26 * 15, 115 * 3, 282]


@pytest.mark.parametrize(
    ("size", "scaled"),
    [((1000, 750), (736, 544)), ((640, 630), (640, 640)), ((630, 640), (640, 640))],
    ids=["both sides", "the height", "the width"],
)
def test_a_picture_that_several_cores_scale_is_as_pillow_makes_it(serve, size, scaled):
    server = serve(*models.tiny().flags, *SIZES, "--image-min-tokens", 8, "--image-max-tokens", 400)
    picture = noise(1, size)
    by_pillow = picture.resize(scaled, Image.Resampling.BICUBIC)
    assert same_result(server.chat([user(picture)]), server.chat([user(by_pillow)]))
