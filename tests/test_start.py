"""A start takes the memory plan of an earlier one, if it would make the same again."""

import shutil

from harness import Server, models, same_result

FLAGS = ("-np", 1, "-t", 1, "--image-max-tokens", 16)


def test_the_plan_is_made_again_only_for_other_settings_or_files_or_after_damage(tmp_path):
    model, cache = shutil.copy(models.tiny().model, tmp_path), tmp_path / "cache"

    def start(*flags, **variables):
        with Server("-m", model, *FLAGS, *flags, env={"SUBLET_CACHE_DIR": str(cache)} | variables) as server:
            reply, context = server.chat("Hello"), server.get("/props").json()["default_generation_settings"]["n_ctx"]
        assert ("made the memory plan" in server.log) != ("found the memory plan" in server.log)
        return "made" if "made the memory plan" in server.log else "found", context, reply

    first, second = start("-c", 512), start("-c", 512, "--alias", "other")
    assert (first[:2], second[:2]) == (("made", 512), ("found", 512)) and same_result(first[2], second[2])
    [kept] = (cache / "plans").iterdir()
    kept.write_bytes(kept.read_bytes().replace(b'"context":512', b'"context":256'))
    assert start("-c", 512)[:2] == ("made", 512)
    assert start("-c", 768)[:2] == ("made", 768)
    assert start("-c", 512, SUBLET_STOCK_RUNNER="1")[:2] == ("made", 512)
    shutil.copy(models.dense().model, model)
    assert start("-c", 512)[:2] == ("made", 512)
