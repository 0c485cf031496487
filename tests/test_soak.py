"""A short soak. `python -m soak` is the long one."""

from harness import differs, models, user
from harness.pictures import noise
from soak import clients, run


def test_sixteen_clients_get_right_replies_through_cancels_kills_and_freezes():
    report = run.soak(leases=500, seconds=0, seed=1)
    print(report)
    assert report.problems == []
    assert report.drafted > 0 and report.requests["left"] > 0
    assert {fault.split()[0] for fault in report.faults if "paused" not in fault} == {"gateway", "decoder", "encoder"}


def test_the_soak_would_notice_a_wrong_picture_or_word_early_in_a_conversation(serve):
    server = serve(*models.tiny().flags, *run.SIZES)

    def reply(seed, word):
        history = [user(noise(seed, (32, 32)), word), {"role": "assistant", "content": "Yes."}]
        return server.chat([*history, user(noise(0, (96, 96)), "and this")])

    assert not differs(reply(1, "why"), reply(1, "why"), clients.NOISE)
    assert differs(reply(1, "why"), reply(2, "why"), clients.NOISE)
    assert differs(reply(1, "why"), reply(1, "not"), clients.NOISE)
