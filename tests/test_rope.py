"""YaRN and the other scalings of positions: Sublet's own runner against llama.cpp's graph, and the plan."""

import json

import gguf
import pytest

from harness import differs, models, pictures, run_sublet, same_result, user
from models.shaped import Writer

STOCK = {"SUBLET_STOCK_RUNNER": "1"}
SIZES = ("-c", 1024, "-t", 1, "-np", 1, "-ub", 96, "--image-min-tokens", 1, "--image-max-tokens", 16)
QUESTION = [user("Positions matter more as they grow. " * 8, pictures.noise(1, (160, 96)), "Do they?")]
YARN = "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 256"
NOISE = 0.02


def reply(serve, flags, runner="own", model=None):
    flags = (*models.tiny().flags, *(("-m", model) if model else ()), *SIZES, *flags.split())
    server = serve(*flags, env=STOCK if runner == "stock" else None)
    assert server.get("/props").json()["runner"] == runner
    return server.chat(QUESTION, cache_prompt=False, max_tokens=16)


@pytest.mark.parametrize(
    ("flags", "control"),
    [
        (YARN, "--rope-scale 4"),
        (f"{YARN} --yarn-ext-factor 0.5 --yarn-beta-fast 4 --yarn-beta-slow 0.1", YARN),
        ("--rope-freq-scale 0.25 --rope-freq-base 5000 --yarn-attn-factor 1.5", "--rope-scale 4"),
    ],
)
def test_both_runners_scale_alike(serve, flags, control):
    ours = reply(serve, flags)
    assert same_result(ours, reply(serve, flags, "stock"), NOISE) and differs(ours, reply(serve, control))


def test_a_file_s_own_scaling_is_followed_unless_it_is_switched_off(serve, tmp_path):
    reader, out = gguf.GGUFReader(models.tiny().model), Writer(tmp_path / "yarn.gguf", "qwen35moe")
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.")):
            out.file.add_key_value(name, field.contents(), *field.types)
    out.file.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    out.file.add_rope_scaling_factor(4)
    out.file.add_rope_scaling_orig_ctx_len(256)
    for tensor in reader.tensors:
        out.put(tensor.name, tensor.data)
    out.close()
    for flags, same in [("", YARN), ("--rope-scaling none", "")]:
        assert same_result(reply(serve, flags, model=tmp_path / "yarn.gguf"), reply(serve, same), NOISE)


@pytest.mark.parametrize("env", [{}, STOCK], ids=["own", "stock"])
def test_the_plan_takes_the_context_that_the_scaling_is_meant_for(env):
    flags = ("--rope-scaling", "yarn", "--rope-scale", "4", "--yarn-orig-ctx", "2048")
    done = run_sublet("plan", "--json", "-m", str(models.tiny().model), *flags, env=env)
    plan = json.loads(done.stdout)
    assert plan["sizes"]["context"] == plan["trained_context"] == 8192 and "trained for" not in done.stderr
